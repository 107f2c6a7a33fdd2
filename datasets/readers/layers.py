"""The samples of a raster image file, with the metadata that interprets them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class RasterLayers(NamedTuple):
    """A raster image as stored in its file."""

    samples: NDArray[Any]  # (frames, channels, height, width); indices if there is a palette
    palette: NDArray[np.uint8] | None = None  # (entries, 3)
    alpha: NDArray[Any] | None = None  # (frames, height, width)
    is_jpeg: bool = False
    white: int | None = None  # the highest value, where that is black and 0 is white

    def render_colours(self) -> NDArray[Any]:
        """The displayed colours, with grey as one channel."""
        pixels = self._apply_lookup_table()
        samples = (pixels[:, :, ::16], pixels)  # a few rows rule out most colour images
        grey = pixels.shape[1] == 3 and all((each[:, 1:] == each[:, :1]).all() for each in samples)
        return pixels[:, :1] if grey else pixels

    def select_channels(self, channel_count: int | None) -> NDArray[Any]:
        """The colours, then alpha if `channel_count` includes it or, by default, if it is data."""
        if self.alpha is not None:
            pixels = self._apply_lookup_table()
            if is_alpha_a_channel(self.alpha, pixels.shape[1], channel_count):
                return np.concatenate([pixels, self.alpha[:, None]], axis=1)
        return self.render_colours()

    def _apply_lookup_table(self) -> NDArray[Any]:
        pixels = self.samples.astype(np.uint8) if self.samples.dtype == bool else self.samples
        if self.palette is not None:
            pixels = np.moveaxis(self.palette[pixels[:, 0]], -1, 1)
        return pixels if self.white is None else self.white - pixels


def is_alpha_a_channel(alpha: NDArray[Any], colour_count: int, channel_count: int | None) -> bool:
    """Writers tag any fourth channel as alpha. True alpha is mostly opaque or fully transparent."""
    if channel_count:
        return channel_count == colour_count + 1
    opaque_value = np.iinfo(alpha.dtype).max if alpha.dtype.kind in "iu" else 1
    opaque_count = np.count_nonzero(alpha == opaque_value)
    partial_count = np.count_nonzero(alpha) - opaque_count
    if alpha.itemsize == 1:
        return bool(partial_count > opaque_count and alpha.min() < alpha.max())
    return bool(partial_count >= opaque_count)  # includes a blank channel
