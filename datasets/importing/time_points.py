"""Splitting 4D scans into one pair for each labelled time point."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.extents import is_slicer_segmentation
from normsweep.datasets.importing.mask_group import MaskGroup, list_members
from normsweep.datasets.importing.masks import compute_one_hot_coverage
from normsweep.datasets.importing.names import get_stem
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.parallel import map_parallel
from normsweep.datasets.readers.raster import RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.time_series import TimeSeries
from normsweep.utils.errors import DataError

MAX_CHANNELS = 16  # a longer fourth axis can only be time
_MAX_REGION_PLANES = 4  # as in BraTS, whose regions overlap


def split_time_points(
    pairs: Sequence[ScanPair],
    diagnostics: ImportDiagnostics,
    *,
    has_time_axis: bool = False,
    keep_empty: bool = False,
) -> list[ScanPair]:
    """Each part is a case. A mask with only one value at a time point leaves that unlabelled.

    With `has_time_axis`, the fourth axis of an image without a mask is time, not channels.
    """
    series = [pair for pair in pairs if not pair.error and _may_be_series(pair)]
    find = partial(_find_time_points, has_time_axis=has_time_axis)
    selected = dict(zip(series, map_parallel(find, series, _count_values), strict=True))
    parts = []
    for pair in pairs:
        if (indices := selected.get(pair)) is None:
            parts.append(pair)
            continue
        all_indices = range(pair.image.header.time_point_count)
        indices = all_indices if keep_empty else indices
        parts += _split_pair(pair, indices)
        skipped = sorted(set(all_indices) - set(indices))
        diagnostics.skipped["time point without labels"] += (
            _format_name(pair.image, index) for index in skipped
        )
    if pairs and not parts:
        raise DataError(f"No time point is labelled in {pairs[0].image.path} or any other scan.")
    return parts


def _list_masks(pair: ScanPair) -> list[Scan]:
    return [member.scan for member in list_members(pair.mask)] if pair.mask else []


def _may_be_series(pair: ScanPair) -> bool:
    """Reads no header of a mask that is not a TIFF file, since workers do that in parallel."""
    has_tiff_mask = any(mask.format_name == "TIFF" for mask in _list_masks(pair))
    return has_tiff_mask or pair.image.header.time_point_count > 1


def _count_values(pair: ScanPair) -> int:
    return int(np.prod(pair.image.header.shape)) * pair.image.header.time_point_count


def _find_time_points(pair: ScanPair, has_time_axis: bool) -> Sequence[int] | None:
    """None if the pair is no time series, or has an error."""
    masks = _list_masks(pair)
    scans = [*pair.images, *masks]
    try:
        counts = [scan.header.time_point_count for scan in scans]
        count = max(counts)
        is_declared = any(
            isinstance(s, RasterScan) and s.header.time_point_count > 1 for s in scans
        )
        is_time = is_declared or count > MAX_CHANNELS or has_time_axis
        if min(counts) < count and is_time:
            raise InputError(
                "These files differ in their number of time points. Save a mask with every time "
                "point, empty where it is not labelled, or each labelled one in a file of its own.",
                ", ".join(f"{scan.path} has {n}" for scan, n in zip(scans, counts, strict=True)),
            )
        if min(counts) == 1 or min(counts) < count or any(map(is_slicer_segmentation, masks)):
            return None
        if not masks:
            return range(count) if is_time else None
        is_labelled = np.zeros(count, bool)
        for mask in masks:
            if isinstance(mask, RasterScan):
                parts = (TimeSeries(mask, ()).select_time_point(n, mask.name) for n in range(count))
                is_labelled |= [_has_labels(part.load_pixels()) for part in parts]
                continue
            volumes = mask.load_pixels()
            if not is_time and _are_class_planes(volumes):
                return None
            is_labelled |= list(map(_has_labels, volumes))
        return np.flatnonzero(is_labelled).tolist()
    except DataError as error:
        pair.error = error
        return None


def _has_labels(voxels: NDArray[Any]) -> bool:
    return bool(np.fmin.reduce(voxels, axis=None) < np.fmax.reduce(voxels, axis=None))


def _are_class_planes(volumes: NDArray[Any]) -> bool:
    """Whether a mask's fourth axis may hold classes, and so its image's may hold channels."""
    filled_count = sum(volume.any() for volume in volumes)
    coverage = compute_one_hot_coverage(volumes)
    if coverage == 1 or (coverage and filled_count > 1):
        return True
    is_binary = np.count_nonzero(volumes) == np.count_nonzero(volumes == volumes.max())
    is_short = filled_count == len(volumes) <= _MAX_REGION_PLANES
    return is_short and bool(is_binary or (volumes == volumes[:1]).all())


def _split_pair(pair: ScanPair, indices: Sequence[int]) -> list[ScanPair]:
    series = {scan: TimeSeries(scan, indices) for scan in (*pair.images, *_list_masks(pair))}

    def select_scan(scan: Scan, index: int) -> Scan:
        if isinstance(scan, MaskGroup):
            members = tuple(m._replace(scan=select_scan(m.scan, index)) for m in scan.members)
            return replace(scan, members=members)
        return series[scan].select_time_point(index, _format_name(scan, index))

    digit_count = len(str(pair.image.header.time_point_count - 1))
    return [
        replace(
            pair,
            images=[select_scan(scan, index) for scan in pair.images],
            mask=pair.mask and select_scan(pair.mask, index),
            case=f"{pair.case}_t{index:0{digit_count}}",
        )
        for index in indices
    ]


def _format_name(scan: Scan, index: int) -> str:
    stem = get_stem(scan.name)
    return f"{stem}_t{index}{scan.name.removeprefix(stem)}"
