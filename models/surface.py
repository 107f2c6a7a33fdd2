"""HD95 and surface Dice: distances between the predicted and true boundaries."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt
from scipy.spatial import KDTree

from normsweep.models.metrics import IGNORED

SURFACE_TOLERANCE = 2.0  # of surface Dice: in mm where spacing is known, else in pixels
HD_PERCENTILE = 95
_EPSILON = 1e-6  # headers hold float32, so two steps of 1 mm can slightly exceed 2
_PIXELS_PER_QUERY = 16  # a tree query costs about as much as transforming this many pixels

Mask = NDArray[np.bool_]


def compute_surface_scores(
    prediction: NDArray[np.uint8],
    truth: NDArray[np.uint8],
    label: int,
    *,
    pixel_mm: tuple[float, float] | None,
    slice_mm: float | None,
    is_volume: bool,
) -> tuple[float, float]:
    """HD95 and surface Dice of one case, (slices, height, width), for a class in its truth.

    Distances are 3D in a volume of two or more slices. Otherwise each slice's are pooled.
    They are in mm if every spacing that they need is known, else in pixels. The distance to an
    empty boundary is the image diagonal, so both scores are always finite.
    """
    is_volume = is_volume and len(truth) > 1
    spacing_mm = get_spacing_mm(pixel_mm, slice_mm, is_volume)
    spacing = np.array(spacing_mm or [1] * (3 if is_volume else 2), float)
    diagonal = math.hypot(*(spacing * truth.shape[-len(spacing) :]))

    true, predicted = truth == label, prediction == label
    assert true.any(), "the class must be in the truth"
    box = _find_bounding_box(true | predicted)
    ignored = truth[box] == IGNORED
    true, predicted = true[box], predicted[box] & ~ignored
    true_edge, predicted_edge = (_find_boundary(m, ignored, is_volume) for m in (true, predicted))
    if not (true_edge.any() and predicted_edge.any()):  # ignored pixels can hide a whole edge
        return (0.0, 1.0) if np.array_equal(true, predicted) else (diagonal, 0.0)

    directed = [
        _compute_distances(predicted_edge, true_edge, spacing, diagonal),
        _compute_distances(true_edge, predicted_edge, spacing, diagonal),
    ]
    pooled = np.concatenate(directed)
    close = (pooled <= SURFACE_TOLERANCE + _EPSILON) & (pooled < diagonal)
    return max(float(np.percentile(d, HD_PERCENTILE)) for d in directed), float(close.mean())


def get_spacing_mm(
    pixel_mm: tuple[float, float] | None, slice_mm: float | None, in_3d: bool
) -> tuple[float, ...] | None:
    """The spacing of each distance axis, or None if one is unknown."""
    if not in_3d:
        return pixel_mm
    return (slice_mm, *pixel_mm) if pixel_mm and slice_mm else None


def _find_bounding_box(mask: Mask) -> tuple[slice, ...]:
    """The bounding box, with a margin of one so that every pixel keeps its neighbours."""
    plane = np.asarray(mask.any(axis=0))
    profiles = mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)
    return tuple(slice(max(i[0] - 1, 0), i[-1] + 2) for i in map(np.flatnonzero, profiles))


def _find_boundary(mask: Mask, ignored: Mask, is_volume: bool) -> Mask:
    """The pixels of the mask that share a side with another class or with the image's border."""
    solid = mask | ignored
    inner = mask.copy()  # by shifted views: scipy's binary_erosion is many times slower
    for axis in range(0 if is_volume else 1, 3):
        interior, neighbours = inner.swapaxes(0, axis), solid.swapaxes(0, axis)
        interior[1:] &= neighbours[:-1]
        interior[:-1] &= neighbours[1:]
        interior[0] = interior[-1] = False
    return mask ^ inner


def _compute_distances(
    source: Mask, target: Mask, spacing: NDArray[np.float64], diagonal: float
) -> NDArray[np.float64]:
    """From each source pixel to the nearest target pixel, in no particular order."""
    shared = np.zeros(np.count_nonzero(source & target))
    source = source & ~target
    if np.count_nonzero(source | target) * _PIXELS_PER_QUERY > max(source.size, 2**18):
        return np.concatenate([shared, _compute_edt_distances(source, target, spacing, diagonal)])
    # Unrelated slices are set a diagonal apart, so that one tree serves them all.
    steps = spacing if len(spacing) == 3 else np.array([diagonal, *spacing])
    tree = KDTree(_get_coordinates(target) * steps, balanced_tree=False, compact_nodes=False)
    distances, _ = tree.query(_get_coordinates(source) * steps, distance_upper_bound=diagonal)
    return np.concatenate([shared, np.minimum(distances, diagonal)])


def _get_coordinates(mask: Mask) -> NDArray[np.intp]:
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def _compute_edt_distances(
    source: Mask, target: Mask, spacing: NDArray[np.float64], diagonal: float
) -> NDArray[np.float64]:
    """The same distances at a fixed cost per pixel, for noise that is nearly all edge."""
    if source.ndim > len(spacing):
        slices = zip(source, target, strict=True)
        return np.concatenate([_compute_edt_distances(*pair, spacing, diagonal) for pair in slices])
    if not target.any():
        return np.full(np.count_nonzero(source), diagonal)
    return distance_transform_edt(~target, sampling=spacing)[source]
