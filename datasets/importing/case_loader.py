"""Reading, validating and packing one labelled case, in a worker thread."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import Case, SourceGrid
from normsweep.datasets.geometry import Window
from normsweep.datasets.importing.alignment import list_candidates
from normsweep.datasets.importing.cases import CaseFiles
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.extents import fit_mask
from normsweep.datasets.importing.frames import find_unlabelled_frames, remove_frames
from normsweep.datasets.importing.image_loader import read_image, stack_image_slices, stack_slices
from normsweep.datasets.importing.label_checks import MaskStats
from normsweep.datasets.importing.mask_axes import align_mask
from normsweep.datasets.importing.masks import read_mask
from normsweep.datasets.importing.options import PackSettings
from normsweep.datasets.importing.overlaps import find_bounding_box
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.slice_axis import get_directions
from normsweep.datasets.intensity_scale import IntensityRange, measure_intensity_range
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.store_writer import PackedCase, compute_source_digests, pack_case

_PADDING_LABEL = -(2**31)  # no mask holds this label


@dataclass
class CaseStats:
    """The statistics of a case that the data-set-wide checks need."""

    files: CaseFiles
    diagnostics: ImportDiagnostics = field(default_factory=ImportDiagnostics)
    masks: list[MaskStats] = field(default_factory=list)
    digests: dict[str, ScanPair] = field(default_factory=dict)  # in file and in store orientation
    image_digests: dict[str, None] = field(default_factory=dict)  # in file orientation, ordered
    channels: dict[int, ScanPair] = field(default_factory=dict)
    foreground_box: Window | None = None
    skipped_frames: tuple[int, ...] = ()
    stored: Case | None = None  # unless it has errors
    min_intensity: float = 0.0
    has_air: bool = False  # in Hounsfield units
    intensity_range: IntensityRange | None = None  # after preprocessing

    @property
    def is_unlabelled(self) -> bool:
        return len(self.skipped_frames) == self.files.shape[0]


def load_case(files: CaseFiles, settings: PackSettings) -> tuple[PackedCase | None, CaseStats]:
    stats, images, masks = CaseStats(files), [], []
    for pair in files.pairs:
        assert pair.mask
        image = None
        with stats.diagnostics.collect_errors():
            images.append(image := read_image(pair, settings.channels))
            digests = compute_source_digests(image)
            stats.image_digests |= dict.fromkeys(digests)
            if pair.axis_map and pair.axis_map != AxisMap():  # a reoriented copy is a duplicate too
                digests += compute_source_digests(pair.axis_map.transform_array(image))
            stats.digests |= dict.fromkeys(digests, pair)
            stats.channels[len(image)] = pair
        with stats.diagnostics.collect_errors():
            pair.mask = fit_mask(pair)
            labels, mask_stats = read_mask(pair.mask, settings)
            stats.masks.append(mask_stats)
            if image is None:
                list_candidates(pair.image, pair.mask)  # still reports a shape mismatch
            else:
                masks.append(align_mask(pair, image, labels, settings.options)[None])
    if not stats.diagnostics.errors and len(stats.channels) == 1:
        with stats.diagnostics.collect_errors():
            stats.skipped_frames = find_unlabelled_frames(files, images[0], settings)
            if stats.is_unlabelled:
                return None, stats
            packed = _pack_slices(stats, images, masks, settings)
            stats.stored = packed.case
            if 1 in stats.channels or settings.options.hounsfield:  # it is only compared in CT
                stats.intensity_range = measure_intensity_range(packed.image)
            return packed, stats
    return None, stats


def _pack_slices(
    stats: CaseStats, images: list[NDArray[Any]], masks: list[NDArray[Any]], settings: PackSettings
) -> PackedCase:
    files, ignore_label = stats.files, settings.options.ignore_label
    if files.origin.source_shapes and ignore_label is None:
        ignore_label = _PADDING_LABEL
    image = stack_image_slices(files, images)
    values = stack_slices(files, masks, np.int32(ignore_label or 0))[:, 0]
    origin = files.origin
    if skipped := stats.skipped_frames:
        origin = remove_frames(origin, len(image), skipped)
        image, values = np.delete(image, skipped, axis=0), np.delete(values, skipped, axis=0)
    stats.foreground_box = _find_bounding_box(values, ignore_label)
    stats.min_intensity, stats.has_air = _measure_intensities(image)
    first = files.pairs[0]
    if directions := get_directions(first.image):
        directions = first.get_axis_map(files.slice_axis).map_directions(directions)
    origin = origin.model_copy(
        update={
            "image_digests": tuple(stats.image_digests),
            "directions": directions,
            "source_grids": _list_source_grids(files),
        }
    )
    expected_labels = settings.options.kept_labels or settings.named_labels
    return pack_case(origin, image, values, settings.preprocessing, ignore_label, expected_labels)


def _list_source_grids(files: CaseFiles) -> tuple[SourceGrid, ...]:
    if not any(pair.axis_map or pair.image.header.affine is not None for pair in files.pairs):
        return ()
    return tuple(
        SourceGrid(
            affine=None if affine is None else affine.round(6).tolist(),
            axis_map=pair.get_axis_map(files.slice_axis),
        )
        for pair in files.pairs
        for affine in [pair.image.header.affine]
    )


def _find_bounding_box(values: NDArray[Any], ignore_label: int | None) -> Window | None:
    labelled = values if ignore_label is None else (values != 0) & (values != ignore_label)
    if not (box := find_bounding_box(labelled)):
        return None
    _, rows, columns = box
    return Window(rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)


def _measure_intensities(image: NDArray[Any]) -> tuple[float, bool]:
    """A sample's minimum, if it can be negative, and whether over 2% of them are air in CT."""
    if image.dtype.kind == "u":
        return 0.0, False
    pixels = image[:, :, ::4, ::4]
    if (lowest := float(np.fmin.reduce(pixels, axis=None))) > -900:
        return lowest, False
    air, mirrored = (np.mean(np.abs(pixels - np.float32(centre)) < 100) for centre in (-1000, 1000))
    return lowest, bool(air > max(0.02, 3 * mirrored))  # phase images are symmetric about 0
