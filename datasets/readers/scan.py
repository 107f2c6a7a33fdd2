"""The interface that the reader of every format implements."""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.validation import check_size, wrap_decode_errors
from normsweep.utils.errors import DataError

Affine = NDArray[np.float64]
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # DICOM and ITK point x and y the other way to NIfTI
_MM_PER_UNIT = {
    r"nm|nanomet(er|re)s?": 1e-6,
    r"[uμ]m|microns?|micromet(er|re)s?": 1e-3,
    r"mm|millimet(er|re)s?": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"in|inch(es)?": 25.4,
    r"m|met(er|re)s?": 1000.0,
}


class SlicerSegment(NamedTuple):
    """A structure that a 3D Slicer segmentation declares."""

    name: str
    layer: int  # the channel that holds it
    value: int


@dataclass(frozen=True)
class ScanHeader:
    """A scan's grid. Its axes are (z, y, x): x varies fastest in the file, and is drawn across."""

    shape: tuple[int, ...]
    channels: int = 1
    spacing: tuple[float | None, ...] = (None, None, None)  # mm
    affine: Affine | None = None  # from (x, y, z) indices to RAS mm, as in NIfTI; None if unknown
    # The order in which the format's users count its axes. None if it can only be sliced along z.
    axes: Literal["xyz", "zyx"] | None = None
    positions: tuple[float, ...] = ()  # mm along z, where each slice has its own
    is_regular: bool = True  # its slices are evenly spaced neighbours
    orientation: int = 1  # EXIF or TIFF tag: 1 is as stored, over 4 swaps height and width
    orientation_applied: bool = True  # the pixels are read upright; a TIFF's are read as stored
    mm_per_unit: float = 1.0  # the file's length unit, already applied to `spacing` and `affine`
    time_point_count: int = 1  # volumes in the file; except in TIFF, they may be its channels
    time_axis: int | None = None  # of (z, y, x), if the scan is a series of 2D frames
    is_planar_array: bool = False  # a (3 or 4, y, x) array, which tifffile saves as RGB by default
    segments: tuple[SlicerSegment, ...] = ()

    @property
    def is_2d(self) -> bool:
        return self.shape[0] == 1 or (self.axes is not None and 1 in self.shape)

    def get_array_axis(self, slice_axis: int | None) -> int:
        """Which of (z, y, x) to slice along, given the axis as the format's users count it."""
        if self.is_2d:
            return self.shape.index(1)
        if self.axes is None or slice_axis is None:
            return 0
        return slice_axis if self.axes == "zyx" else 2 - slice_axis

    def format_shape(self) -> str:
        if self.axes is None and not self.is_2d:
            return f"{self.shape[0]} slices of {self.shape[1]}x{self.shape[2]}"
        shape = self.shape[::-1] if self.axes == "xyz" else self.shape[self.shape[0] == 1 :]
        return "x".join(map(str, shape))


@dataclass(eq=False)
class Scan(ABC):
    """A 2D image, volume or series, read lazily."""

    path: Path  # for messages
    name: str  # relative to SOURCE
    # The expected number of channels, if it is known. It decides whether alpha is one.
    channel_count: int | None = field(default=None, init=False)

    @property
    @abstractmethod
    def format_name(self) -> str: ...

    @abstractmethod
    def _read_header(self) -> ScanHeader: ...

    @abstractmethod
    def _read_pixels(self) -> NDArray[Any]: ...

    @property
    def source_names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def is_annotation(self) -> bool:
        """Whether its format makes it a mask, regardless of its path."""
        return False

    @property
    def uids(self) -> frozenset[str]:
        """The DICOM UIDs by which an annotation can refer to this image."""
        return frozenset()

    @property
    def referenced_uids(self) -> tuple[str, ...]:
        """Those of an annotation's image. The first one that any image has decides."""
        return ()

    @property
    def referenced_path(self) -> str | None:
        """The path of an annotation's image, as the annotation spells it."""
        return None

    def bind_image(self, image: "Scan") -> "Scan":
        """This mask, given the image that it was paired with. May raise DataError."""
        return self

    @cached_property
    def header(self) -> ScanHeader:
        with wrap_decode_errors(self.path):
            header = self._read_header()
        check_size(self.path, (*header.shape, header.channels))
        return header

    def load_pixels(self) -> NDArray[Any]:
        """(channels, z, y, x), in the stored dtype."""
        shape = self.header.shape
        with wrap_decode_errors(self.path):
            pixels = self._read_pixels().reshape(-1, *shape)
        if pixels.dtype.kind not in "buif" or pixels.itemsize > 8:
            raise DataError(f"{self.path} holds {pixels.dtype} values. Save it as real numbers.")
        native = np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("=")
        return pixels.astype(native, copy=False)


def build_volume_header(
    size: tuple[int, ...],
    spacing: tuple[float, ...],
    affine: Affine | None,
    components: int = 1,
    **header_fields: Any,
) -> ScanHeader:
    """From a size and spacing in (x, y, z, ...) order. Axes after the third are channels."""
    known = [float(mm) if 0 < mm < math.inf else None for mm in spacing[: min(3, len(size))]]
    if affine is not None and not (np.isfinite(affine).all() and np.linalg.det(affine)):
        affine = None
    return ScanHeader(
        shape=(*size, 1, 1)[2::-1],
        channels=math.prod(size[3:]) * components,
        spacing=(*known, None, None)[2::-1],
        affine=affine,
        axes="xyz",
        **header_fields,
    )


def get_mm_per_unit(unit: str) -> float:
    """NaN if `unit` is no known length, such as "pixel": a spacing in that unit is unknown."""
    unit = unit.replace(r"\u00B5", "u")  # ImageJ writes this escape sequence
    unit = unicodedata.normalize("NFKC", unit).strip().lower()  # the micro sign becomes Greek mu
    return next((mm for names, mm in _MM_PER_UNIT.items() if re.fullmatch(names, unit)), math.nan)
