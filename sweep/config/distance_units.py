"""The unit of HD95 and of the tolerance of surface Dice, which depends on each case's spacing."""

from collections import defaultdict
from collections.abc import Collection

from normsweep.config.spec import DistanceUnit, Sweep
from normsweep.datasets.catalog import Case, Catalog
from normsweep.utils.text import escape_text, format_count, format_list

OVERLAP_METRICS = ("dsc", "iou")
DISTANCE_METRICS = ("hd95", "surface_dice")


def get_distance_unit(case: Case) -> DistanceUnit:
    from normsweep.models.surface import get_spacing_mm  # imports scipy.ndimage, which is slow

    in_3d = case.volume and case.slices > 1
    return "mm" if get_spacing_mm(case.pixel_mm, case.slice_mm, in_3d) else "pixels"


def group_by_distance_unit(
    catalog: Catalog, subjects: Collection[str]
) -> dict[DistanceUnit, tuple[str, ...]]:
    """For each unit, the `subjects` with a case in it. Cases without foreground have no unit."""
    groups, included = defaultdict(set), set(subjects)
    for case in catalog.cases:
        if case.subject in included and case.foreground_pixels:
            groups[get_distance_unit(case)].add(case.subject)
    return {unit: tuple(sorted(groups[unit])) for unit in sorted(groups)}


def get_common_unit(sweep: Sweep) -> DistanceUnit | None:
    """None if the units are mixed or unknown."""
    units = list(sweep.distance_units or ())
    return units[0] if len(units) == 1 else None


def get_averageable_metrics(sweep: Sweep) -> list[str]:
    is_mixed = len(sweep.distance_units or ()) > 1
    return list(OVERLAP_METRICS if is_mixed else OVERLAP_METRICS + DISTANCE_METRICS)


def describe_unit_conflict(sweep: Sweep) -> str | None:
    """Why the distance metrics cannot be ranked, if they cannot."""
    store = sweep.settings.store
    if get_common_unit(sweep):
        return None
    if not sweep.distance_units:
        return (
            "The units of hd95 and surface_dice are unknown and may be mixed: this sweep does not "
            f"record them. Restore its store at {store} to rank by them."
        )
    groups = " and ".join(
        f"in {unit} for {format_count(len(subjects), 'subject')} "
        f"({escape_text(format_list(subjects))})"
        for unit, subjects in sweep.distance_units.items()
    )
    return (
        f"hd95 and surface_dice cannot be averaged over {store}: distances are {groups}. "
        "Provide each case's spacing with `import --manifest`, or rank with --by dsc or --by iou."
    )
