"""How a scan's pixel grid maps to the grid that the network sees."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, PositiveFloat, PositiveInt

Shape = tuple[int, int]


class Window(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def from_centre(cls, inner_shape: Shape, outer_shape: Shape) -> "Window":
        top, left = (outer_shape[0] - inner_shape[0]) // 2, (outer_shape[1] - inner_shape[1]) // 2
        return cls(top, left, *inner_shape)

    def crop_array(self, array: Any) -> Any:
        """The view of this rectangle in the last two axes of an array or tensor."""
        return array[..., self.top : self.top + self.height, self.left : self.left + self.width]

    def intersect(self, other: "Window") -> "Window":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom = min(self.top + self.height, other.top + other.height)
        right = min(self.left + self.width, other.left + other.width)
        return Window(top, left, bottom - top, right - left)


class Preprocessing(BaseModel, frozen=True):
    """Resample to `spacing` mm, centre-crop to `crop` pixels, then resize that square to `size`.

    With `crop`, every case is scaled by the same factor. Without it, each case's longest side
    becomes `size`. Nothing is padded here: padding follows intensity scaling, when a batch is made.
    """

    spacing: PositiveFloat | None = None
    crop: PositiveInt | None = None
    size: PositiveInt | None = None

    @property
    def resizes_each(self) -> bool:
        return bool(self.size and not self.crop)

    @property
    def resize(self) -> Literal["common", "each"] | None:
        """As the import option; None without `size`."""
        if not self.size:
            return None
        return "each" if self.resizes_each else "common"

    def compute_window(
        self, shape: Shape, pixel_mm: tuple[float, float] | None
    ) -> tuple[Window, Shape]:
        """The part of an original slice that is kept, and the shape that it is resized to."""
        zooms = (1.0, 1.0)
        if self.spacing:
            assert pixel_mm, "resampling needs the scan's spacing"
            zooms = (pixel_mm[0] / self.spacing, pixel_mm[1] / self.spacing)
        return self.compute_zoomed_window(shape, zooms)

    def compute_zoomed_window(
        self, shape: Shape, zooms: tuple[float, float], *, apply_crop: bool = True
    ) -> tuple[Window, Shape]:
        """`compute_window` for explicit `zooms`. Without `apply_crop`, `crop` only sets a scale."""
        if self.size and not self.crop:
            factor = self.size / max(shape[0] * zooms[0], shape[1] * zooms[1])
            zooms = zooms[0] * factor, zooms[1] * factor
        (height, rows), (width, columns) = (
            self._compute_axis_lengths(length, zoom, apply_crop)
            for length, zoom in zip(shape, zooms, strict=True)
        )
        return Window.from_centre((height, width), shape), (rows, columns)

    def _compute_axis_lengths(self, length: int, zoom: float, apply_crop: bool) -> tuple[int, int]:
        if not self.crop:
            return length, max(1, round(length * zoom))
        side = self.size or self.crop
        kept = min(length, max(1, round(self.crop / zoom)))
        if kept < length and not apply_crop:
            return length, max(1, round(length * zoom * side / self.crop))
        return kept, min(side, max(1, round(kept * zoom * side / self.crop)))


def resize_image(
    image: NDArray[Any], shape: Shape, box: tuple[float, float, float, float] | None = None
) -> NDArray[Any]:
    """Resize the last two axes bilinearly, with antialiasing. Resized images are float32.

    NaN is padding: it is mixed into no pixel, and stays where it covers most of a new one.
    `box` is the (left, top, right, bottom) to resize, if not the whole image.
    """
    if image.shape[-2:] == shape and not box:
        return image
    planes = image.reshape(-1, *image.shape[-2:])
    resized = np.empty((len(planes), *shape), np.float32)
    for plane, target in zip(planes, resized, strict=True):
        if plane.dtype.kind == "f" and not (is_valid := ~np.isnan(plane)).all():
            total, coverage = resize_image(
                np.stack([np.where(is_valid, plane, 0), is_valid]), shape, box
            )
            target[:] = total / np.where(coverage >= 0.5, coverage, np.nan)
        else:
            source = Image.fromarray(plane.astype(np.float32))
            target[:] = np.asarray(source.resize(shape[::-1], Image.Resampling.BILINEAR, box))
    return resized.reshape(*image.shape[:-2], *shape)


def resize_mask(mask: NDArray[np.uint8], shape: Shape) -> NDArray[np.uint8]:
    """Give each new pixel the value that covers most of it; nearest-neighbour would shift edges."""
    if mask.shape[-2:] == shape:
        return mask
    resized = np.zeros((*mask.shape[:-2], *shape), np.uint8)
    max_coverage = np.zeros(resized.shape, np.float32)
    for value in np.flatnonzero(np.bincount(mask.ravel())):
        coverage = resize_image(mask == value, shape)
        resized[coverage > max_coverage] = value
        np.maximum(max_coverage, coverage, out=max_coverage)
    return resized
