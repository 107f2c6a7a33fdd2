"""Choosing the map from a mask's axes to its image's, by headers, options and pixels."""

import math
import shlex
from itertools import compress, permutations, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.alignment import POSITION_ERROR, list_candidates
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.orientation import AxisMap

_AMBIGUITY_ERROR = (
    "The headers allow two orientations of these masks. Check each in a viewer, then pass the "
    "--mask-axes that is right ('*' as the case, for all), or export the mask on its image's grid."
)
_EDGE_MISMATCH_ERROR = (
    "The headers do not confirm the position of these masks, and they follow the image's edges "
    "better when flipped or transposed. Check each in a viewer, then pass the --mask-axes that is "
    "right ('*' as the case, for all), or export the mask on its image's grid."
)
_SHAPE_ERROR = (
    "--mask-axes does not give these masks the shape of their image. Correct the axis order."
)
_MAX_PAIRS_PER_AXIS = 20_000
# Differences between two scores. On 1,649 public MR and CT masks, a wrong map beat the right one
# by a significant margin twice, and never by a conclusive one.
_SIGNIFICANT_MARGIN, _CONCLUSIVE_MARGIN = 0.25, 0.55
_MIN_STANDARD_ERRORS = 6  # a score over n pairs of noise has an error of 1 / sqrt(n)
_SHARP_SCORE, _MIN_SHARP_PAIRS = 0.93, 30


class EdgeAgreement:
    """Scores are from 0 to 1: the consistency of the intensity step across each boundary."""

    def __init__(self, image: NDArray[Any], labels: NDArray[Any], ignore_label: int | None) -> None:
        """`image` is (channels, z, y, x). `labels` is (z, y, x), in the mask file's axis order."""
        self._image = image
        firsts, seconds = [], []
        for axis, step in enumerate(np.eye(3, dtype=np.intp)):
            is_boundary = np.diff(labels, axis=axis) != 0
            indices = np.flatnonzero(is_boundary)
            indices = indices[:: indices.size // _MAX_PAIRS_PER_AXIS + 1]
            firsts.append(np.array(np.unravel_index(indices, is_boundary.shape)))
            seconds.append(firsts[-1] + step[:, None])
        # (z, y, x), the two sides of a boundary, pairs
        points = np.stack([np.hstack(firsts), np.hstack(seconds)], axis=1)
        sides = labels[tuple(points)]
        is_labelled = ~np.isin(sides, [] if ignore_label is None else [ignore_label]).any(axis=0)
        self._points, sides = points[..., is_labelled], sides[:, is_labelled]
        self._signs = np.where(sides[0] < sides[1], 1, -1)
        self._boundary_ids = np.unique(np.sort(sides, axis=0), axis=1, return_inverse=True)[1]

    def compute_score(self, axis_map: AxisMap) -> float:
        if not self._signs.size:
            return 0.0
        values = axis_map.invert().transform_array(self._image)[:, *self._points].astype(np.float64)
        pair_counts = np.bincount(self._boundary_ids)
        fractions = [
            (np.bincount(self._boundary_ids, steps) ** 2 / pair_counts).sum()
            / np.square(steps).sum()
            for steps in (values[:, 1] - values[:, 0]) * self._signs
            if steps.any()
        ]
        return math.sqrt(max(fractions, default=0))

    def is_significant(self, score: float, other_score: float) -> bool:
        """Whether `score` exceeds `other_score` by enough to ask the user."""
        standard_error = 1 / math.sqrt(max(self._signs.size, 1))
        margin = max(_SIGNIFICANT_MARGIN, _MIN_STANDARD_ERRORS * standard_error)
        return score - other_score > margin or self._is_exact(score, other_score)

    def is_conclusive(self, score: float, other_score: float) -> bool:
        """Whether it does so by enough to choose between two maps that the headers allow."""
        if self._is_exact(score, other_score):
            return True
        return self.is_significant(score, other_score) and score - other_score > _CONCLUSIVE_MARGIN

    def _is_exact(self, score: float, other_score: float) -> bool:
        """Whether only `score` shows a sharp edge all along the boundary, even a short one."""
        is_sharp = score > _SHARP_SCORE and self._signs.size >= _MIN_SHARP_PAIRS
        return is_sharp and 1 - other_score**2 > 4 * (1 - score**2)


def align_mask(
    pair: ScanPair, image: NDArray[Any], labels: NDArray[Any], options: ImportOptions
) -> NDArray[Any]:
    """`labels`, (z, y, x), on the grid of `image`, (channels, z, y, x). Raises InputError."""
    assert pair.mask
    files = f"case {pair.case}: {pair.image.path}, {pair.mask.path}"
    requested, names = options.axis_maps, (pair.case, pair.subject, "*")
    if axis_map := next((requested[name] for name in names if name in requested), None):
        if (shape := axis_map.permute_axes(labels.shape)) != image.shape[1:]:
            raise InputError(
                _SHAPE_ERROR, f"{files}: expected (z, y, x) {image.shape[1:]}, got {shape}"
            )
        return axis_map.transform_array(labels)
    candidates = list_candidates(pair.image, pair.mask)
    axis_map, *others = candidates.sources
    aligned = axis_map.transform_array(labels)
    others = [m for m in others if not np.array_equal(m.transform_array(labels), aligned)]
    if others or candidates.is_inferred:
        edges = EdgeAgreement(image, labels, options.ignore_label)
        scores = {
            each: edges.compute_score(each) for each in list_maps(labels.shape, image.shape[1:])
        }

        def describe_choices(sources: dict[AxisMap, str]) -> str:
            choices = (
                f"--mask-axes {format_axes_option(pair.case, each)} "
                f"({source}, edge score {scores[each]:.2f})"
                for each, source in sources.items()
            )
            return f"{files}: {' or '.join(choices)}"

        axis_map, *others = sorted([axis_map, *others], key=scores.__getitem__, reverse=True)
        best_map = max(scores, key=scores.__getitem__)
        if others and not edges.is_conclusive(scores[axis_map], scores[others[0]]):
            if not (pair.is_trusted and candidates.trusted_map):
                raise InputError(_AMBIGUITY_ERROR, describe_choices(candidates.sources))
            axis_map = candidates.trusted_map
        if edges.is_significant(scores[best_map], scores[axis_map]):
            sources = {best_map: "by the edges", axis_map: candidates.sources[axis_map]}
            raise InputError(_EDGE_MISMATCH_ERROR, describe_choices(sources))
        # Last, so that --trust-grid is recommended only if it would be accepted.
        if (error := candidates.untrusted_error) and not pair.is_trusted:
            if error != POSITION_ERROR:  # faint edges hide a flip, so the user must state the axes
                sources = {axis_map: candidates.sources[axis_map]}
                if alternatives := [each for each in scores if each != axis_map]:
                    sources[max(alternatives, key=scores.__getitem__)] = "the best alternative"
                files = describe_choices(sources)
            raise InputError(error, files)
    return axis_map.transform_array(labels)


def list_maps(shape: tuple[int, ...], image_shape: tuple[int, ...]) -> list[AxisMap]:
    """Every transposition and flip that turns `shape` into `image_shape`."""
    return [
        AxisMap(order, tuple(compress(range(3), flips)))
        for order in permutations(range(3))
        if AxisMap(order).permute_axes(shape) == image_shape
        for flips in product(*((False, True)[:length] for length in image_shape))
    ]


def format_axes_option(case: str | None, axis_map: AxisMap) -> str:
    axes = (
        ("-" if axis in axis_map.flipped else "") + "zyx"[source]
        for axis, source in enumerate(axis_map.order)
    )
    return shlex.quote(f"{case}={','.join(axes)}")
