"""Choosing the plane in which a store is sliced, and orienting every scan to it."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.orientation import (
    AxisMap,
    Directions,
    find_thick_axis,
    get_axis_codes,
    is_near_plane,
    match_directions,
    normalize_directions,
    orient_volume,
)
from normsweep.datasets.readers.contours import ContourScan
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.scan import LPS_TO_RAS, Scan, ScanHeader
from normsweep.utils.text import format_count, format_list


def select_orientation(
    pairs: Sequence[ScanPair], axis: int | None, diagnostics: ImportDiagnostics
) -> tuple[int | None, tuple[Directions, ...]]:
    """Choose the most common plane, and set each pair's `axis_map`. `axis` is --axis.

    Returns `Catalog.slice_axis`, which applies to volumes without a position, and `Catalog.planes`.
    Scans that already agree are left as stored, so that their content hash does not change.
    """
    # The published study used Sunnybrook's slices as stored, though some series are rotated.
    orientable = [pair for pair in pairs if not isinstance(pair.mask, ContourScan)]
    planes = _select_planes(orientable, axis)
    orient_pairs(orientable, planes)
    reason = "as --axis says"
    if axis is None:
        axis, reason = select_slice_axis(pairs, diagnostics)
    if axis is not None:
        diagnostics.notes.append(f"Volumes are sliced along axis {axis}: {reason}.")
    if reoriented := [
        pair.image.name
        for pair in pairs
        if pair.get_axis_map(axis)
        != AxisMap.from_slice_axis(pair.image.header.get_array_axis(axis))
    ]:
        codes = " or ".join(map(get_axis_codes, planes))
        diagnostics.notes.append(
            f"Reoriented {format_count(len(reoriented), 'scan')} so that columns, rows and slices "
            f"run towards {codes}: {format_list(reoriented)}."
        )
    return axis, planes


def orient_pairs(
    pairs: Sequence[ScanPair], planes: Sequence[Directions], axis: int | None = None
) -> None:
    """Set the `axis_map` of each pair that has directions. `axis` overrides the planes' normal."""
    # Cached, because thousands of files usually share a few geometries.
    match_slices = cache(partial(match_directions, planes=planes))
    match_volume = cache(partial(orient_volume, planes=planes))
    for pair in pairs:
        if not planes or not (directions := get_directions(pair.image)):
            continue
        header = pair.image.header
        if not _is_resliceable(header) or (axis is not None and header.axes):
            pair.axis_map = match_slices(directions, slice_axis=header.get_array_axis(axis))
        else:
            pair.axis_map = match_volume(directions, header.spacing)
        if header.affine is None and 0 in pair.axis_map.flipped:  # a cine keeps its frame order
            pair.axis_map = AxisMap(pair.axis_map.order, pair.axis_map.flipped[1:])


def get_directions(scan: Scan) -> Directions | None:
    """The directions of a scan's (z, y, x) axes, if its header gives them."""
    if (affine := scan.header.affine) is not None:
        return _normalize_columns(affine[:3, 2::-1].astype(np.float64, copy=False).tobytes())
    # A cine has no affine, but all its frames lie in one plane.
    cosines = {frame.orientation for frame in scan.frames} if isinstance(scan, DicomScan) else ()
    if len(cosines) != 1 or len(values := next(iter(cosines)) or ()) != 6:
        return None
    across, down = np.reshape(values, (2, 3))
    vectors = np.array([np.cross(across, down), down, across]) @ LPS_TO_RAS[:3, :3]
    return normalize_directions(vectors) if abs(np.linalg.det(vectors)) > 0 else None


@lru_cache(maxsize=256)  # thousands of files usually share a few geometries
def _normalize_columns(matrix: bytes) -> Directions:
    return normalize_directions(np.frombuffer(matrix).reshape(3, 3).T)


def select_slice_axis(
    pairs: Sequence[ScanPair], diagnostics: ImportDiagnostics
) -> tuple[int | None, str]:
    """The axis that most volumes are best sliced along, and why."""
    votes = {
        p: _infer_slice_axis(p.image.header) for p in pairs if p.image.header.axes and not p.is_2d
    }
    if not votes:
        return None, ""
    # An oriented volume counts for the axis that it is sliced along.
    vote_counts = Counter(2 - p.axis_map.order[0] if p.axis_map else v[0] for p, v in votes.items())
    axis = max(vote_counts, key=lambda candidate: (vote_counts[candidate], candidate))
    if others := [
        pair.image.name
        for pair, (preferred, reason) in votes.items()
        if preferred != axis and reason and not pair.axis_map
    ]:
        diagnostics.notes.append(
            f"{format_count(len(others), 'volume')} would be better sliced along another axis, "
            f"but a store has a single slice axis: {format_list(others)}."
        )
    reasons = [reason for preferred, reason in votes.values() if preferred == axis]
    return axis, max(reasons, default="the most common plane") or "the last axis"


def _select_planes(pairs: Sequence[ScanPair], axis: int | None) -> tuple[Directions, ...]:
    """The most common plane, then one for each other plane whose slices cannot be resliced."""
    requested: list[Directions] = []
    preferred: list[Directions] = []
    fixed: list[Directions] = []
    for pair in pairs:
        if not (directions := get_directions(pair.image)):
            continue
        header = pair.image.header
        array_axis = header.get_array_axis(_infer_slice_axis(header)[0] if axis is None else axis)
        preferred.append(plane := AxisMap.from_slice_axis(array_axis).permute_axes(directions))
        if axis is not None and header.axes and not header.is_2d:
            requested.append(plane)
        if not _is_resliceable(header) or find_thick_axis(header.spacing) == array_axis:
            fixed.append(plane)
    planes, candidates = [], requested or preferred
    while candidates:
        group = _find_largest_group(candidates)
        planes.append(normalize_directions(np.mean(group, axis=0)))
        members = set(group)
        fixed = [p for p in fixed if p not in members and not is_near_plane(p[0], planes)]
        candidates = fixed
    return tuple(planes)


def _find_largest_group(planes: Sequence[Directions]) -> list[Directions]:
    """The planes with the most common normal and, among those, the most common axis codes."""
    codes_by_plane = {plane: get_axis_codes(plane) for plane in set(planes)}
    groups = group_values((codes_by_plane[plane], plane) for plane in sorted(planes))

    def rank_codes(codes: str) -> tuple[int, bool, int, str]:
        normal = next(pair for pair in ("RL", "AP", "SI") if codes[2] in pair)
        parallel_count = sum(len(group) for key, group in groups.items() if key[2] in normal)
        return parallel_count, normal == "SI", len(groups[codes]), codes

    return groups[max(groups, key=rank_codes)]


def _is_resliceable(header: ScanHeader) -> bool:
    return header.is_regular and not header.is_2d


def _infer_slice_axis(header: ScanHeader) -> tuple[int, str]:
    if header.axes == "xyz":
        if header.spacing.count(None) == 1:
            return header.spacing[::-1].index(None), "the only axis without a spacing"
        spacing = [mm or 0 for mm in header.spacing[::-1]]
        if max(spacing) > 1.05 * sorted(spacing)[1]:
            return spacing.index(max(spacing)), "the coarsest spacing"
        return 2, ""
    # Arrays have no spacing, so the axis is inferred from the shape.
    shape = header.shape
    if 2 * min(shape) <= sorted(shape)[1]:
        return shape.index(min(shape)), "by far the shortest"
    if shape[0] != shape[1] == shape[2]:
        return 0, "it leaves square slices"
    return 2, ""
