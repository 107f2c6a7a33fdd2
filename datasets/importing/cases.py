"""From pairs to cases: their ids, order and spacing."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched

from normsweep.datasets.catalog import CaseMetadata
from normsweep.datasets.geometry import Preprocessing
from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.anonymization import PatientIndex, Pseudonymizer
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.names import natural_sort_key
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.subjects import BY_MANIFEST, BY_PATIENT_ID
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.dicom import DicomScan, get_frame_key
from normsweep.datasets.readers.scan import Scan, ScanHeader
from normsweep.utils.errors import DataError
from normsweep.utils.text import find_closest, format_list


@dataclass(frozen=True)
class CaseFiles:
    """The unread files of a case: one volume, or 2D files in order."""

    origin: CaseMetadata
    pairs: tuple[ScanPair, ...]
    slice_axis: int | None
    shape: tuple[int, int, int]  # slices, and the largest height and width
    name: str  # its id before any pseudonym, for messages

    def compute_slice_shape(self, preprocessing: Preprocessing) -> tuple[int, int]:
        return preprocessing.compute_window(self.shape[1:], self.origin.pixel_mm)[1]

    @property
    def value_count(self) -> int:
        first = self.pairs[0]
        return math.prod(self.shape) * len(first.images) * first.image.header.channels


def compute_longest_side(cases: Iterable[CaseFiles], spacing: float | None) -> int:
    """Of any slice after resampling to `spacing`. 0 if `cases` is empty."""
    resampling = Preprocessing(spacing=spacing)
    return max((max(case.compute_slice_shape(resampling)) for case in cases), default=0)


def split_by_shape(cases: Iterable[CaseFiles]) -> list[CaseFiles]:
    """A case is resized as a whole, so 2D files of several shapes form one case for each."""
    parts = []
    for case in cases:
        groups = group_values((shape, n) for n, shape in enumerate(case.origin.source_shapes))
        parts += [_select_slices(case, *group) for group in groups.items()] or [case]
    return parts


def _select_slices(case: CaseFiles, shape: tuple[int, int], indices: list[int]) -> CaseFiles:
    origin, suffix = case.origin, f"_{shape[0]}x{shape[1]}"
    sources = list(batched(origin.sources, len(origin.sources) // len(case.pairs)))
    changes = {
        "id": origin.id + suffix,
        "sources": tuple(name for n in indices for name in sources[n]),
        "positions": origin.positions and tuple(origin.positions[n] for n in indices),
        "source_shapes": (),
    }
    return replace(
        case,
        origin=origin.model_copy(update=changes),
        pairs=tuple(case.pairs[n] for n in indices),
        shape=(len(indices), *shape),
        name=case.name + suffix,
    )


def assign_cases(pairs: Sequence[ScanPair]) -> list[ScanPair]:
    """A volume is a case, and so are the 2D files of a subject. Ids are short but unique.

    Slices of several spacings are split. Each part keeps its subject.
    """
    for pair in pairs:
        pair.case = pair.case or (pair.subject if pair.is_2d else None)
    unnamed = [pair for pair in pairs if not pair.case]
    last = Counter(pair.name.parts[-1:] for pair in unnamed)
    whole = Counter((pair.subject, pair.name.parts) for pair in unnamed)
    for pair in unnamed:
        parts = pair.name.parts
        pair.case = "/".join(parts[-1:] if last[parts[-1:]] == 1 else parts) or pair.subject
        if whole[pair.subject, parts] > 1:
            pair.case = pair.image.name
    for pair in _find_mixed_cases({pair: pair.subject for pair in pairs}):
        pair.case = f"{pair.subject}/{pair.case}"
    # Only a case that is named after its subject: the user has defined any other.
    suffixes = {p: _format_spacing(p) for p in pairs if p.is_2d and p.case and p.case == p.subject}
    for pair in _find_mixed_cases(suffixes):
        pair.case = f"{pair.case}_{suffixes[pair]}"
    return list(pairs)


def check_ids(
    option: str, ids: Iterable[str], pairs: Sequence[ScanPair], diagnostics: ImportDiagnostics
) -> None:
    """Report each of the `ids` given to `option` that names no subject or case."""
    known = {name for pair in pairs for name in (pair.subject, pair.case) if name}
    for name in sorted(set(ids) - known):
        hint = f" The nearest is {find_closest(name, sorted(known))}." if known else ""
        diagnostics.add_exception(f"{option} {name}: there is no such subject or case.{hint}")


def group_cases(
    pairs: Sequence[ScanPair],
    slice_axis: int | None,
    diagnostics: ImportDiagnostics,
    *,
    keep_names: bool,
    all_images: Sequence[Scan] = (),
) -> list[CaseFiles]:
    """The headers of `all_images`, even of those not in `pairs`, determine what is private."""
    index = PatientIndex(() if keep_names else all_images)
    cases, renamed = [], []
    for subject, subject_pairs in group_values((str(p.subject), p) for p in pairs).items():
        first = subject_pairs[0]
        pseudonyms = Pseudonymizer(() if keep_names else (p.image for p in subject_pairs), index)
        alias = pseudonyms.anonymize_path(subject)
        if first.subject_source == BY_MANIFEST:
            alias = pseudonyms.replace_person_name(subject)
        elif first.subject_source == BY_PATIENT_ID and not keep_names:
            alias = pseudonyms.make_pseudonym(subject)
        renamed += [f"{subject} is {alias}"] if alias != subject else []
        for case, members in group_values((str(p.case), p) for p in subject_pairs).items():
            case_alias = alias if case == subject else pseudonyms.anonymize_path(case)
            with diagnostics.collect_errors():
                cases.append(_build_case(case_alias, alias, members, slice_axis, pseudonyms))
    for case, count in Counter(case.origin.id for case in cases).items():
        if count > 1:
            diagnostics.add_error("These case ids are not unique. Rename one in a manifest.", case)
    if renamed:
        diagnostics.notes.append(
            "Subjects named as in their DICOM headers have pseudonyms in the store (--keep-names "
            f"if those names are anonymous): {', '.join(renamed)}."
        )
    return sorted(cases, key=lambda case: (case.origin.subject, case.origin.id))


def _build_case(
    case: str,
    subject: str,
    pairs: list[ScanPair],
    slice_axis: int | None,
    pseudonymizer: Pseudonymizer,
) -> CaseFiles:
    pairs = sorted(pairs, key=lambda pair: _get_sort_key(pair.image))
    first, names = pairs[0], format_list([str(pair.image.path) for pair in pairs])
    if len(pairs) > 1 and not all(pair.is_2d for pair in pairs):
        raise DataError(f"Case {first.case} has several volumes ({names}). Give each its own case.")
    axis_maps = {pair: pair.get_axis_map(slice_axis) for pair in pairs}
    spacings = [_get_spacing(pair, axis_maps[pair]) for pair in pairs]
    if len({pixel_mm for pixel_mm, _ in spacings}) > 1:
        raise DataError(
            f"The slices of case {first.case} differ in spacing ({names}). Split them into cases "
            "with a manifest's columns file and case."
        )
    sliced = [axis_maps[pair].permute_axes(pair.image.header.shape) for pair in pairs]
    shapes = [shape[1:] for shape in sliced]
    slices = sum(shape[0] for shape in sliced)
    positions = [
        mm for pair in pairs for mm in _compute_positions(pair.image.header, axis_maps[pair])
    ]
    steps = {pair: -1 if 0 in axis_maps[pair].flipped else 1 for pair in pairs}
    sources = (name for p in pairs for scan in p.images for name in scan.source_names[:: steps[p]])
    metadata = CaseMetadata(
        id=case,
        subject=subject,
        volume=not first.is_2d and first.image.header.is_regular,
        pixel_mm=spacings[0][0],
        slice_mm=spacings[0][1],
        fold=first.fold,
        stratum=first.stratum,
        holdout=first.holdout,
        sources=tuple(map(pseudonymizer.anonymize_path, sources)),
        positions=tuple(round(mm, 3) for mm in positions) if len(positions) == slices else (),
        source_shapes=tuple(shapes) if len(set(shapes)) > 1 else (),
    )
    height, width = map(max, zip(*shapes, strict=True))
    return CaseFiles(metadata, tuple(pairs), slice_axis, (slices, height, width), str(first.case))


def _get_sort_key(scan: Scan) -> tuple[list[int | str], tuple[float, ...], list[int | str]]:
    directory, _, file_name = scan.name.rpartition("/")
    position = get_frame_key(scan.frames[0]) if isinstance(scan, DicomScan) else ()
    return natural_sort_key(directory), position, natural_sort_key(file_name)


def _get_spacing(
    pair: ScanPair, axis_map: AxisMap
) -> tuple[tuple[float, float] | None, float | None]:
    slice_mm, rows, columns = axis_map.permute_axes(pair.image.header.spacing)
    if pair.pixel_mm:  # in the file's axis order
        is_transposed = axis_map.order[1] > axis_map.order[2]
        rows, columns = pair.pixel_mm[::-1] if is_transposed else pair.pixel_mm
    slice_mm = None if pair.is_2d else pair.slice_mm or slice_mm
    pixel_mm = (_round_spacing(rows), _round_spacing(columns)) if rows and columns else None
    return pixel_mm, _round_spacing(slice_mm) if slice_mm else None


def _round_spacing(mm: float) -> float:
    """To within 0.1%, so that the rounding in a header does not reach the content hash."""
    decimals = 3 - math.floor(math.log10(2.1 * mm))
    # Offset, because spacings such as 1.5625 lie exactly on a rounding tie.
    return round(mm + 0.04 * 10.0**-decimals, decimals)


def _compute_positions(header: ScanHeader, axis_map: AxisMap) -> Sequence[float]:
    """In mm along the slice axis if the file has a position; otherwise a volume's indices."""
    axis = axis_map.order[0]
    if header.affine is None:
        return header.positions or (() if header.is_2d else range(header.shape[axis]))
    step = header.affine[:3, 2 - axis]
    length = math.hypot(*step)
    start = float(header.affine[:3, 3] @ step) / length
    positions = [start + length * index for index in range(header.shape[axis])]
    if header.positions and axis == 0:
        positions = list(header.positions)
    return [-mm for mm in reversed(positions)] if 0 in axis_map.flipped else positions


def _find_mixed_cases(values: Mapping[ScanPair, str | None]) -> list[ScanPair]:
    """The pairs of each case that has several distinct values."""
    counts = Counter(case for case, _ in {(pair.case, value) for pair, value in values.items()})
    return [pair for pair in values if counts[pair.case] > 1]


def _format_spacing(pair: ScanPair) -> str:
    spacing = pair.pixel_mm or pair.get_axis_map(None).permute_axes(pair.image.header.spacing)[1:]
    return "{:.3g}x{:.3g}mm".format(*spacing) if all(spacing) else "uncalibrated"
