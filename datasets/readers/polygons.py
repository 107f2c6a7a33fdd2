"""Filling the contours of one structure in one slice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_CENTRE_ERROR = 0.05  # pixels, from the rounding of coordinates in mm
_MAX_CROSSINGS = 2**24


def fill_polygons(
    rings: Sequence[NDArray[Any]], shape: tuple[int, ...]
) -> tuple[NDArray[np.bool_], tuple[int, int]]:
    """The pixels whose centre is inside an odd number of `rings`, as a box and its (top, left).

    Each ring is (points, 2), as (x, y) with pixel centres at integers. If all vertices are pixel
    centres, the rings were traced through a mask's border pixels, so these are included.
    """
    starts = np.concatenate(rings)
    if is_traced := are_pixel_centres(starts):
        starts = np.rint(starts)
    following, stops = np.arange(1, len(starts) + 1), np.cumsum([len(ring) for ring in rings])
    following[stops - 1] = [0, *stops[:-1]]
    left, top = np.clip(np.ceil([v.min() for v in starts.T]), 0, shape[::-1]).astype(int)
    right, bottom = np.clip(np.floor([v.max() for v in starts.T]) + 1, 0, shape[::-1]).astype(int)
    height, width = bottom - top, right - left
    if min(height, width) < 1:
        return np.zeros((0, 0), bool), (0, 0)
    x0, y0 = starts[:, 0] - left, starts[:, 1] - top
    x1, y1 = x0[following], y0[following]
    # An edge crosses the rows from its lower end up to, but not including, its upper end.
    edges, rows = _expand_ranges(np.minimum(y0, y1), np.maximum(y0, y1), height)
    crossings = x0[edges] + (rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    toggles = np.sort(rows * width + np.clip(np.ceil(crossings), 0, width).astype(np.intp))
    lengths = np.diff(toggles, prepend=0, append=height * width)
    mask = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)
    if is_traced:
        flat = np.flatnonzero(y0 == y1)
        runs, columns = _expand_ranges(np.minimum(x0, x1)[flat], np.maximum(x0, x1)[flat], width)
        x, y = np.concatenate([x0, crossings, columns]), np.concatenate([y0, rows, y0[flat][runs]])
        is_centre = (x == np.rint(x)) & (x >= 0) & (x < width) & (y >= 0) & (y < height)
        mask[y[is_centre].astype(np.intp), x[is_centre].astype(np.intp)] = True
    return mask, (int(top), int(left))


def are_pixel_centres(points: NDArray[Any]) -> bool:
    return bool(np.abs(points - np.rint(points)).max(initial=0) < _MAX_CENTRE_ERROR)


def _expand_ranges(
    starts: NDArray[Any], stops: NDArray[Any], limit: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The integers in [start, stop) and in [0, limit), each with the index of its range."""
    firsts, ends = (np.ceil(bounds).clip(0, limit).astype(np.intp) for bounds in (starts, stops))
    counts = ends - firsts
    if (total := counts.sum()) > _MAX_CROSSINGS:
        raise ValueError(f"the contours of one slice are over {_MAX_CROSSINGS:,} pixels long")
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(total) + (ends - counts.cumsum())[indices]
