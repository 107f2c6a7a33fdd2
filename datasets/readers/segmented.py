"""The interface of masks that consist of named, possibly overlapping segments."""

from abc import abstractmethod
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.validation import wrap_decode_errors

VOID_SEGMENT = "__ignore__"  # LabelMe's name for unlabelled pixels


class Segment(NamedTuple):
    name: str
    value: int | None = None  # None if the file's number for it has no meaning in other files


class SegmentRegion(NamedTuple):
    """Part of a segment. A segment is the union of its regions."""

    name: str
    voxels: NDArray[np.bool_]  # (z, y, x), a box within the scan's grid
    offset: tuple[int, ...] = (0, 0, 0)  # of that box


class SegmentedScan(Scan):
    omits_empty_segments = False  # if so, an undeclared segment is absent, not unlabelled

    @abstractmethod
    def _list_segments(self) -> Iterable[Segment]: ...

    @abstractmethod
    def read_regions(self, names: Collection[str]) -> Iterable[SegmentRegion]:
        """The regions of only these segments, as `segments` spells them."""

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        with wrap_decode_errors(self.path):
            return tuple(self._list_segments())

    def _read_pixels(self) -> NDArray[Any]:
        raise TypeError("segments can overlap, so they are read with read_regions")
