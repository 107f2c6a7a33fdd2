"""The pixels that a network learns from."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from normsweep.models.errors import ModelError
from normsweep.models.kohonen.features import RADIUS, WINDOW_SIZE, Pixels, check_pixels

MAX_PIXELS = 100_000  # a larger region is sampled


class Region(NamedTuple):
    """A rectangle of pixels. x and y count from 0 at the top left."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return ",".join(map(str, self))


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Pixels with their neighbourhoods, unprocessed, so that any features can be extracted."""

    patches: Pixels  # (colour, WINDOW_SIZE, WINDOW_SIZE, pixels)

    def __post_init__(self) -> None:
        shape = self.patches.shape
        if shape[1:-1] != (WINDOW_SIZE, WINDOW_SIZE) or not 0 < shape[-1] <= MAX_PIXELS:
            raise ModelError(f"patches must have shape (colours, 3, 3, pixels), got {shape}.")
        check_pixels(self.patches)

    @classmethod
    def from_image(
        cls,
        image: Pixels,
        region: Region | None = None,
        seed: int = 0,
        transparent: NDArray[np.bool_] | None = None,
    ) -> Self:
        """From a (colour, height, width) image, by default all of it that is not `transparent`."""
        _, height, width = image.shape
        x, y, column_count, row_count = region = region or Region(0, 0, width, height)
        if not (0 <= x < x + column_count <= width and 0 <= y < y + row_count <= height):
            raise ModelError(
                f"the region {region} is empty or outside the {width}x{height} image. "
                "Pass X,Y,W,H, counting from 0,0 at the top left."
            )
        if (pixel_count := column_count * row_count) > MAX_PIXELS:
            indices = np.random.default_rng(seed).choice(pixel_count, MAX_PIXELS, replace=False)
        else:
            indices = np.arange(pixel_count)
        rows, columns = np.divmod(np.sort(indices), column_count)
        if transparent is not None:  # as one flat colour, they would take a neuron from a stain
            is_opaque = ~transparent[y + rows, x + columns]
            if not is_opaque.any():
                raise ModelError(f"the region {region} is transparent. Train on a scanned part.")
            rows, columns = rows[is_opaque], columns[is_opaque]
        offsets = np.arange(-RADIUS, RADIUS + 1)[:, None]
        rows = np.clip(y + rows + offsets, 0, height - 1)
        columns = np.clip(x + columns + offsets, 0, width - 1)
        return cls(np.ascontiguousarray(image[:, rows[:, None], columns[None]]))

    @property
    def centre_pixels(self) -> Pixels:
        """(colour, pixels)"""
        return self.patches[:, RADIUS, RADIUS]

    def count_colours(self, limit: int) -> int:
        unseen = np.ones(self.centre_pixels.shape[1], bool)
        for count in range(limit):
            if not unseen.any():
                return count
            unseen &= (self.centre_pixels != self.centre_pixels[:, [unseen.argmax()]]).any(axis=0)
        return limit
