"""Finding and reading images without masks, the way that a store's images were read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from normsweep.datasets.catalog import ReaderSettings
from normsweep.datasets.importing import pairing, pattern_pairing
from normsweep.datasets.importing.cases import CaseFiles, assign_cases, group_cases
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.discovery import read_headers
from normsweep.datasets.importing.image_loader import (
    check_case_size,
    read_image,
    stack_image_slices,
)
from normsweep.datasets.importing.listing import FileListing, list_files, open_source
from normsweep.datasets.importing.manifest import Manifest
from normsweep.datasets.importing.manifest_pairing import pair_by_manifest
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.path_pattern import PathPattern
from normsweep.datasets.importing.slice_axis import orient_pairs, select_slice_axis
from normsweep.datasets.importing.sources import locate_image_pattern
from normsweep.datasets.importing.subjects import assign_prediction_groups
from normsweep.datasets.importing.time_points import split_time_points
from normsweep.datasets.importing.unpaired_labels import find_masks
from normsweep.datasets.orientation import Directions
from normsweep.datasets.readers.arrays import ArrayScan
from normsweep.datasets.readers.labelme import open_embedded_images
from normsweep.utils.errors import DataError


@contextmanager
def find_images(
    source: Path,
    reader_settings: ReaderSettings,
    slice_axis: int | None,
    diagnostics: ImportDiagnostics,
    temporary_root: Path | None = None,
    manifest: Path | None = None,
    *,
    planes: Sequence[Directions] = (),
    requested_axis: int | None = None,
) -> Iterator[list[CaseFiles]]:
    """Yield the cases in a file, directory or archive, which can be read until the block ends.

    Masks are listed in `diagnostics.skipped`. A 2D file with an unknown subject is one case, with
    no `subject_source`. Without `slice_axis`, the axis is selected as in an import.
    Scans with directions are oriented to `planes`, and sliced along `requested_axis` if it is set.
    """
    keywords = reader_settings.model_dump(include={"images", "subject", "image_key"})
    options = ImportOptions.from_keywords(**keywords)
    with open_source(source, temporary_root) as root:
        listing = list_files(root, diagnostics)
        listing.scans += open_embedded_images(listing.scans)
        table = Manifest(manifest, diagnostics) if manifest else None
        if root.path.is_file():  # --images does not apply to an explicit file
            options = options.model_copy(update={"images": None})
        if table and table.has_pairs:
            names = reader_settings.channel_names
            inventory = pair_by_manifest(table, (root, listing), None, options, diagnostics, names)
        else:
            options = locate_image_pattern(options, root)
            inventory = _find_by_paths(listing, options, reader_settings, diagnostics)
        pairing.report_unselected(inventory, diagnostics)
        cines = [pair for pair in inventory.images if pair.name.stem.lower().endswith("_4d")]
        cines = [] if reader_settings.time_axis else cines
        diagnostics.skipped["4D cine"] += [pair.image.name for pair in cines]
        pairs = [pair for pair in inventory.images if pair not in cines]
        for pair in pairs:
            if isinstance(pair.image, ArrayScan):
                pair.image.channel_axis = reader_settings.channel_axis
            read_headers(pair)
        diagnostics.add_exception(*(error for _, error in inventory.unmatched))
        diagnostics.add_exception(*(pair.error for pair in pairs))
        diagnostics.raise_errors()
        if not pairs:
            raise DataError(f"{source} has no images in a supported format.")
        assign_prediction_groups(pairs, options.subject)
        if table:
            table.apply_rows(pairs)
        for pair in pairs:
            diagnostics.add_exception(pair.error)
            if not pair.subject:
                pair.subject, pair.subject_source = pair.image.name, ""
        has_time_axis = reader_settings.time_axis
        pairs = split_time_points(assign_cases(pairs), diagnostics, has_time_axis=has_time_axis)
        orient_pairs(pairs, planes, requested_axis)
        if slice_axis is None:
            slice_axis, _ = select_slice_axis(pairs, diagnostics)
        grouped = group_cases(pairs, slice_axis, diagnostics, keep_names=True)
        diagnostics.raise_errors()
        yield grouped


def _find_by_paths(
    listing: FileListing,
    options: ImportOptions,
    reader_settings: ReaderSettings,
    diagnostics: ImportDiagnostics,
) -> pairing.ScanInventory:
    names, pattern = reader_settings.channel_names, None
    if isinstance(options.images, PathPattern):
        pattern = _fit_pattern(options.images, listing, names)
        options = options.model_copy(update={"images": pattern})
    if len(names) > 1 and not (pattern and "channel" in pattern.fields):
        raise DataError(
            f"The model reads its channels {', '.join(names)} from separate files. Pass their "
            f"directory with a path pattern, as in --images '{{subject}}/{{channel}}.nii.gz', or "
            f"a --manifest with the columns {', '.join(f'image_{name}' for name in names)}."
        )
    inventory = pairing.classify_scans(listing, options, diagnostics, needs_masks=False)
    diagnostics.skipped["mask"] += [mask.name for mask, _ in inventory.masks]
    diagnostics.skipped["mask"] += pairing.remove_json_errors(inventory)
    if reader_settings.unnamed_masks and not pattern:
        masks = find_masks(inventory.images, may_be_empty=False)
        if len(masks) < len(inventory.images):
            diagnostics.skipped["mask"] += [p.image.name for p in inventory.images if p in masks]
            inventory.images = [pair for pair in inventory.images if pair not in masks]
    if pattern:
        pattern_pairing.join_pattern_channels(inventory, pattern)
        pattern_pairing.assign_pattern_ids(pattern_pairing.match_images(inventory.images, pattern))
    elif reader_settings.channel_files:
        pairing.join_channels(inventory, is_filtered=bool(reader_settings.images))
    return inventory


def _fit_pattern(pattern: PathPattern, listing: FileListing, names: Sequence[str]) -> PathPattern:
    """With the model's channels, and without the leading directories that are above SOURCE."""
    pattern = pattern_pairing.bind_pattern(pattern.restrict_channels(names), listing)
    parts = pattern.pattern.split("/")
    shortened = (PathPattern("/".join(parts[start:])) for start in range(1, len(parts)))
    for candidate in (pattern, *(each.restrict_channels(names) for each in shortened)):
        has_channels = ("channel" in candidate.fields) == ("channel" in pattern.fields)
        if has_channels and any(map(candidate.search, listing.names)):
            return candidate
    error = pattern_pairing.build_no_match_error("--images", pattern, listing.names)
    raise DataError(f"{error} Pass the --images of this layout, or --images '' for all images.")


def read_case(case: CaseFiles, channels: int) -> NDArray[Any]:
    """Original intensities, (slices, channels, height, width). See `unstack_masks`."""
    check_case_size(case, case.shape[1:])
    images = [read_image(pair, channels) for pair in case.pairs]
    for pair, image in zip(case.pairs, images, strict=True):
        if len(image) != channels:
            raise DataError(f"{pair.image.path} has {len(image)} channels, expected {channels}.")
    return stack_image_slices(case, images)
