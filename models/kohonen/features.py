"""A pixel's features: its colour, and its neighbourhood's mean and standard deviation."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from normsweep.models.errors import ModelError

WINDOW_SIZE = 3  # the side of a neighbourhood. Saved files depend on it
RADIUS = WINDOW_SIZE // 2
FULL_HUE_CHROMA = 0.1  # closer to grey than this, hue is mostly noise and fades out

ColourSpace = Literal["rgb", "hsi"]
FloatArray = NDArray[np.float32]
Pixels = NDArray[Any]  # colour first; uint8, uint16, or floats from 0 to 1


def check_pixels(pixels: Pixels) -> None:
    if len(pixels) not in (1, 3):
        raise ModelError(f"expected 1 or 3 channels, got {len(pixels)}. Save it as RGB.")
    is_unit_float = pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1
    if not is_unit_float and pixels.dtype.str[1:] not in ("u1", "u2"):
        raise ModelError(
            f"the {pixels.dtype} values range from {pixels.min()} to {pixels.max()}. "
            "Save it with 8 or 16 bits a channel, or as floats from 0 to 1."
        )


def to_unit_rgb(pixels: Pixels) -> FloatArray:
    """Three channels from 0 to 1, so that one network serves every bit depth."""
    rgb = np.empty((3, *pixels.shape[1:]), np.float32)
    rgb[:] = pixels
    if pixels.dtype.kind == "u":
        rgb /= np.iinfo(pixels.dtype).max
    return rgb


def to_hsi(rgb: FloatArray) -> FloatArray:
    """The cosine and sine of hue, then saturation and intensity. As a point, hue wraps around."""
    red, green, blue = rgb
    x, y = red - (green + blue) / 2, (green - blue) * np.float32(3**0.5 / 2)
    chroma = np.maximum(np.sqrt(x * x + y * y), FULL_HUE_CHROMA)
    intensity = (red + green + blue) / 3
    saturation = (intensity - rgb.min(axis=0)) / np.maximum(intensity, 1e-6)
    return np.stack([x / chroma, y / chroma, saturation, intensity])


@dataclass(frozen=True)
class FeatureExtractor:
    count: int = 3
    space: ColourSpace = "rgb"

    def __post_init__(self) -> None:
        if self.count not in (3, 6, 9):
            raise ModelError(f"features must be 3, 6 or 9, got {self.count!r}.")
        if self.space not in ("rgb", "hsi"):
            raise ModelError(f"space must be rgb or hsi, got {self.space!r}.")

    @property
    def hue_columns(self) -> list[slice]:
        """Hue and its mean are points in a plane, so each takes two columns."""
        return [slice(0, 2), slice(4, 6)][: self.count // 3] if self.space == "hsi" else []

    @property
    def column_count(self) -> int:
        return self.count + len(self.hue_columns)

    def check_colour(self, pixels: Pixels) -> None:
        if self.space == "hsi" and all(np.array_equal(pixels[0], other) for other in pixels[1:]):
            raise ModelError("the image is grey, so space=hsi has no hue. Train with --space rgb.")

    def extract_features(self, block: Pixels) -> FloatArray:
        """(columns, pixels) for a (colour, height, width, ...) block with a margin of RADIUS."""
        channels = to_unit_rgb(block)
        if self.space == "hsi":
            channels = to_hsi(channels)
        parts = [channels[:, RADIUS:-RADIUS, RADIUS:-RADIUS]]
        if self.count >= 6:
            parts.append(_compute_window_mean(channels))
        if self.count == 9:
            variance = np.maximum(_compute_window_mean(channels**2) - parts[1] ** 2, 0)
            if self.space == "hsi":
                variance[1] += variance[0]
                variance = variance[1:]
            parts.append(np.sqrt(variance))
        return np.concatenate(parts).reshape(self.column_count, -1)


def _compute_window_mean(channels: FloatArray) -> FloatArray:
    """By shifted views: a running sum would round differently from one tile to the next."""
    height, width = (side - 2 * RADIUS for side in channels.shape[1:3])
    rows = channels[:, :height].copy()
    for shift in range(1, WINDOW_SIZE):
        rows += channels[:, shift : shift + height]
    total = rows[:, :, :width].copy()
    for shift in range(1, WINDOW_SIZE):
        total += rows[:, :, shift : shift + width]
    total /= WINDOW_SIZE**2
    return total


@dataclass(frozen=True, eq=False)
class FeatureScaler:
    """Puts the training pixels' features within -1..1, and a constant one at 0."""

    centre: FloatArray
    factor: FloatArray

    @classmethod
    def from_values(cls, values: FloatArray, features: FeatureExtractor) -> Self:
        low, high = values.min(axis=1), values.max(axis=1)
        extent = high - low
        for pair in features.hue_columns:
            extent[pair] = extent[pair].max()  # one factor, so that the hue circle stays round
        if features.count == 9:
            # A deviation keeps its channel's scale. Scaled to fill -1..1, it outweighs the colours,
            # and a neuron learns the edges instead of a stain.
            channels = extent[1:4] if features.space == "hsi" else extent[:3]
            extent[-3:] = np.maximum(extent[-3:], channels)
        factor = np.divide(2, extent, out=np.zeros_like(extent), where=extent > 1e-6)
        return cls((low + high) / 2, factor)

    def scale_values(self, values: FloatArray) -> FloatArray:
        return (values - self.centre[:, None]) * self.factor[:, None]
