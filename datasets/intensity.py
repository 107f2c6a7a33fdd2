"""Intensity scaling, which comes before padding."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# A rule by name, or a fixed (low, high) window.
Intensity = Literal["slice", "percentile", "zscore"] | tuple[float, float]
PERCENTILES = 0.5, 99.5
_STATISTICS: tuple[Any, ...] = (np.mean, np.std, np.percentile)
_NAN_STATISTICS = (np.nanmean, np.nanstd, np.nanpercentile)


@dataclass(frozen=True)
class IntensityScaler:
    """(x - offset) / span for one case, each of shape (slices, channels, 1, 1)."""

    offset: NDArray[np.float64]
    span: NDArray[np.float64]  # infinite for a constant image, which becomes 0
    clip: bool
    is_padded: bool = False  # with NaN, between 2D files of different sizes; it becomes 0

    @classmethod
    def from_image(cls, image: NDArray[Any], intensity: Intensity) -> "IntensityScaler":
        """Each channel of `image` (slices, channels, H, W) is scaled on its own."""
        axes = (2, 3) if intensity == "slice" else (0, 2, 3)
        is_padded = image.dtype.kind == "f" and bool(np.isnan(image.min()))
        mean, std, percentile = _NAN_STATISTICS if is_padded else _STATISTICS
        if isinstance(intensity, tuple):
            low, high = np.array(intensity[0]), np.array(intensity[1])
        else:
            low = np.fmin.reduce(image, axes, keepdims=True).astype(np.float64)
            high = np.fmax.reduce(image, axes, keepdims=True).astype(np.float64)
        span = high - low
        if intensity == "zscore":
            low = mean(image, axes, np.float64, keepdims=True)
            span = np.where(span > 0, std(image, axes, np.float64, keepdims=True), 0)
        elif intensity == "percentile":
            lower, upper = percentile(image.astype(np.float32), PERCENTILES, axes, keepdims=True)
            # The percentiles of a sparse image coincide; its whole range keeps it visible.
            is_distinct = upper > lower
            low = np.where(is_distinct, lower, low)
            span = np.where(is_distinct, upper - lower, span)
        shape = (*image.shape[:2], 1, 1)
        span = np.where(span > 0, span, np.inf)
        low, span = np.broadcast_to(low, shape), np.broadcast_to(span, shape)
        return cls(low, span, intensity != "zscore", is_padded)

    def measure_means(self, image: NDArray[Any]) -> NDArray[np.float32]:
        """The mean of each scaled channel."""
        means = [self.scale_image(image, index).mean((1, 2)) for index in range(len(image))]
        return np.asarray(np.mean(means, axis=0))

    def scale_image(self, image: NDArray[Any], index: int | slice) -> NDArray[np.float32]:
        """The scaled `image[index]`."""
        return self.scale_slices(image[index], index)

    def scale_slices(self, slices: NDArray[Any], index: int | slice) -> NDArray[np.float32]:
        """As `scale_image`, for a caller that has read only `slices = image[index]`."""
        scaled = np.subtract(slices, self.offset[index], dtype=np.float32)
        np.divide(scaled, self.span[index], out=scaled, dtype=np.float32)
        if self.is_padded:
            scaled[np.isnan(scaled)] = 0
        result: NDArray[np.float32] = scaled.clip(0, 1, out=scaled) if self.clip else scaled
        return result
