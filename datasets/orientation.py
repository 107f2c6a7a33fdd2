"""Transposing and flipping a volume so that its axes point in given anatomical directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = tuple[float, float, float]
# The unit vector, in RAS, along which the index of each array axis increases.
Directions = tuple[Vector, Vector, Vector]

_THICK_SLICE_RATIO = 2  # of the coarsest spacing to the next
_PARALLEL_COSINE = 0.5  # 60 degrees: oblique series of one protocol differ by more than 45
_POSITIVE_CODES, _NEGATIVE_CODES = "RAS", "LPI"


@dataclass(frozen=True)
class AxisMap:
    """A transposition of the last three axes of an array, followed by flips."""

    order: tuple[int, ...] = (0, 1, 2)  # the input axis of each output axis
    flipped: tuple[int, ...] = ()  # output axes

    @classmethod
    def from_slice_axis(cls, axis: int) -> "AxisMap":
        return cls((axis, *(other for other in range(3) if other != axis)))

    def transform_array(self, array: NDArray[Any]) -> NDArray[Any]:
        array = array.transpose(*range(array.ndim - 3), *(axis - 3 for axis in self.order))
        return np.flip(array, tuple(axis - 3 for axis in self.flipped))

    def invert(self) -> "AxisMap":
        order = tuple(self.order.index(axis) for axis in range(3))
        return AxisMap(order, tuple(sorted(self.order[axis] for axis in self.flipped)))

    def permute_axes[T](self, values: Sequence[T]) -> tuple[T, T, T]:
        """Reorder one value per axis, such as a shape or a spacing."""
        first, second, third = (values[axis] for axis in self.order)
        return first, second, third

    def map_directions(self, directions: Directions) -> Directions:
        signs = [[-1 if axis in self.flipped else 1] for axis in range(3)]
        return normalize_directions(np.multiply(self.permute_axes(directions), signs))


def normalize_directions(vectors: NDArray[Any]) -> Directions:
    """Scale three row vectors to unit length, rounded so that header noise does not count."""
    unit = np.round(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 4) + 0.0  # no -0.0
    first, second, third = map(tuple, unit.tolist())
    return first, second, third


def match_directions(
    directions: Directions, planes: Sequence[Directions], slice_axis: int | None = None
) -> AxisMap:
    """The map that best aligns `directions` with the (slice, row, column) directions of a plane.

    With `slice_axis`, that axis is sliced and the best of `planes` is used; otherwise the first.
    Ties are broken by direction, so that the result does not depend on the input's axis order.
    """
    candidates = []
    for plane in planes[:1] if slice_axis is None else planes:
        cosines = np.inner(plane, directions).tolist()
        for order in permutations(range(3)):
            if slice_axis in (None, order[0]):
                selected = [cosines[axis][source] for axis, source in enumerate(order)]
                flipped = tuple(axis for axis in range(3) if selected[axis] < 0)
                candidates.append((round(sum(map(abs, selected)), 3), AxisMap(order, flipped)))
    best_score = max(score for score, _ in candidates)
    ties = [axis_map for score, axis_map in candidates if score == best_score]
    return max(ties, key=lambda axis_map: axis_map.map_directions(directions))


def orient_volume(
    directions: Directions, spacing: Sequence[float | None], planes: Sequence[Directions]
) -> AxisMap:
    """Like `match_directions`, but thick slices near one of `planes` are not resliced."""
    axis = find_thick_axis(spacing)
    if axis is not None and not is_near_plane(directions[axis], planes):
        axis = None
    return match_directions(directions, planes, axis)


def find_thick_axis(spacing: Sequence[float | None]) -> int | None:
    known = [mm for mm in spacing if mm]
    if len(known) == 3 and max(known) >= _THICK_SLICE_RATIO * sorted(known)[1]:
        return known.index(max(known))
    return None


def is_near_plane(normal: Vector, planes: Sequence[Directions]) -> bool:
    return any(abs(np.dot(normal, plane[0])) > _PARALLEL_COSINE for plane in planes)


def get_axis_codes(directions: Directions) -> str:
    """The nearest code, such as LPS, in nibabel's order: the last array axis comes first."""
    axis_map = match_directions(parse_axis_codes("RAS"), [directions])
    return "".join(
        (_NEGATIVE_CODES if axis in axis_map.flipped else _POSITIVE_CODES)[2 - axis_map.order[axis]]
        for axis in (2, 1, 0)
    )


def parse_axis_codes(codes: str) -> Directions:
    """The inverse of `get_axis_codes`. Raises ValueError unless `codes` names three axes."""
    indices = [(_POSITIVE_CODES + _NEGATIVE_CODES).find(code) for code in codes.upper()[::-1]]
    if -1 in indices or sorted(index % 3 for index in indices) != [0, 1, 2]:
        raise ValueError("expected one of R/L, one of A/P and one of S/I, such as LPS")
    return normalize_directions(np.vstack([np.eye(3), -np.eye(3)])[indices])
