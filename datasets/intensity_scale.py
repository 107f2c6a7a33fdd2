"""Finding scans whose intensities are in other units than the rest, which one window cannot fit."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import Case
from normsweep.datasets.store import Store
from normsweep.utils.errors import DataError
from normsweep.utils.text import escape_text, format_list

_MAX_SAMPLE_COUNT = 2**17
_MAX_SPAN_RATIO = 10  # in unknown units; 12-bit and 8-bit data differ by 16
# In Hounsfield units. Anatomy and field of view move any single percentile by hundreds.
_BELOW_AIR_HU = -1100  # scanners pad their field of view with a constant such as -2000 or -3024
_FAT_HU = -50  # a scan of a body has values below this
_MIN_OFFSET = 500  # half of the usual rescale intercept
_SOFT_TISSUE_HU = 20  # and values above this
_MAX_CT_SPAN = 6000  # 12 bits, with a margin for padding
_AIR_HU = -900  # air is below this
_GAP_LOW_HU, _GAP_HIGH_HU = -650, -300  # between lung and fat
_MAX_MODE_WIDTH = 30  # from the minimum to the 5th percentile
# Ratios of two scans' spans, above which one is on another scale.
_NORMALIZED_RATIO, _AMPLIFIED_RATIO, _ATTENUATED_RATIO = 2, 4, 5


class IntensityRange(NamedTuple):
    minimum: float
    lower: float  # the 5th percentile: air, or else fat
    upper: float  # the 90th percentile: soft tissue
    top: float  # the 99.5th percentile
    maximum: float

    @property
    def span(self) -> float:
        return self.top - self.lower

    def __str__(self) -> str:
        return f"{self.lower:.5g} to {self.top:.5g}"


@lru_cache(8)
def _draw_sample_indices(pixel_count: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(0).integers(pixel_count, size=_MAX_SAMPLE_COUNT))


def measure_intensity_range(image: NDArray[Any]) -> IntensityRange | None:
    """Of the first channel of `image` (slices, channels, H, W). None for a blank image."""
    pixels = image[:, 0].reshape(-1)
    if len(pixels) > _MAX_SAMPLE_COUNT:  # at random, because a stride can coincide with the width
        pixels = pixels.take(_draw_sample_indices(len(pixels)))
    # A vectorized sort is several times faster than `np.percentile`'s partitioning.
    values = pixels.astype(np.result_type(pixels.dtype, np.float32))
    values.sort()
    values = values[: values.searchsorted(values.dtype.type("nan"))]
    if values.size and values[0] < _BELOW_AIR_HU:
        values = values[values.searchsorted(values[0], "right") :]
    if not values.size:
        return None
    percentiles = []
    for percentile in (0, 5, 90, 99.5, 100):
        position = (values.size - 1) * percentile / 100
        low, high = float(values[math.floor(position)]), float(values[math.ceil(position)])
        percentiles.append(low + (high - low) * (position % 1))
    intensity_range = IntensityRange(*percentiles)
    return intensity_range if intensity_range.span else None


def describe_scale_outliers(
    ranges: Mapping[str, IntensityRange | None], *, hounsfield: bool
) -> list[str]:
    """A line for each named scan whose range conflicts with the median of all ranges."""
    known = {name: scan_range for name, scan_range in ranges.items() if scan_range}
    if not known:
        return []
    median = IntensityRange(*map(median_low, zip(*known.values(), strict=True)))
    is_rescaled = _is_rescaled_ct if hounsfield else _is_amplified
    return [
        f"{name} has values from {scan_range}, against a median of {median}"
        for name, scan_range in known.items()
        if is_rescaled(scan_range, median) or is_rescaled(median, scan_range)
    ]


def check_intensity_scales(store: Store, cases: Sequence[Case]) -> None:
    """Raise DataError if one intensity window cannot apply to all of `cases`."""
    hounsfield = store.catalog.hounsfield
    ranges = {
        f"case {case.id} (subject {case.subject})": measure_intensity_range(store.image(case))
        for case in cases
        if hounsfield or case.foreground_pixels  # in unknown units, an empty scan may be dark
    }
    if outliers := describe_scale_outliers(ranges, hounsfield=hounsfield):
        raise DataError(
            f"One intensity window cannot apply to all scans of {store.path}: "
            f"{escape_text(format_list(outliers, 5))}. Import them again on one scale or with "
            "--exclude, or set `intensity: percentile` under `train` to scale each case separately."
        )


def _is_amplified(scan: IntensityRange, reference: IntensityRange) -> bool:
    """Either span alone can mislead: by one hot pixel, or by objects too sparse for `top`."""
    full_span_ratio = (scan.maximum - scan.minimum) / (reference.maximum - reference.minimum)
    return min(scan.span / reference.span, full_span_ratio) > _MAX_SPAN_RATIO


def _is_rescaled_ct(scan: IntensityRange, reference: IntensityRange) -> bool:
    """Whether `scan` is on another scale, given that `reference` is in Hounsfield units."""
    offsets = scan.lower - reference.lower, scan.upper - reference.upper
    # A crop of the heart among crops of lung is offset too, but has fat and no dense tissue.
    is_implausible = scan.minimum > _FAT_HU or (scan.lower > _FAT_HU and scan.upper > _MIN_OFFSET)
    lacks_intercept = min(offsets) > _MIN_OFFSET and is_implausible
    has_second_intercept = max(offsets) < -_MIN_OFFSET and scan.lower < _BELOW_AIR_HU
    span_ratio = reference.span / scan.span if scan.span else math.inf
    # To 0..1, 0..255 or z-scores.
    is_normalized = reference.lower < _FAT_HU < scan.minimum and span_ratio > _NORMALIZED_RATIO
    is_amplified = scan.span > max(_MAX_CT_SPAN, _AMPLIFIED_RATIO * reference.span)
    is_attenuated = scan.top < _SOFT_TISSUE_HU < reference.top and span_ratio > _ATTENUATED_RATIO
    # No tissue forms a narrow lowest mode between lung and fat.
    is_narrow = scan.lower - scan.minimum < _MAX_MODE_WIDTH
    is_in_gap = _GAP_LOW_HU < scan.lower < _GAP_HIGH_HU
    is_attenuated |= is_narrow and is_in_gap and reference.lower < _AIR_HU
    # To a display window, which turns air into a constant far above its own value.
    is_clipped = scan.lower == scan.minimum > reference.lower + _MIN_OFFSET
    is_offset = lacks_intercept or has_second_intercept
    return is_offset or is_normalized or is_amplified or is_attenuated or is_clipped
