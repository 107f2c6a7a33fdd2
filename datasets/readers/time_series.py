"""Single time points of a 4D file, as scans of their own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any

from numpy.typing import NDArray

from normsweep.datasets.readers.nifti import NiftiScan
from normsweep.datasets.readers.raster import RasterScan
from normsweep.datasets.readers.scan import Scan, ScanHeader


@dataclass
class TimeSeries:
    """Decodes a file once for all of `indices`, since a compressed one has no random access."""

    scan: Scan
    indices: Sequence[int]
    _unread: dict[int, NDArray[Any]] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def read_volume(self, index: int) -> NDArray[Any]:
        with self._lock:
            if index not in self._unread:
                pixels = self.scan.load_pixels()
                self._unread = {each: pixels[each].copy() for each in self.indices}
            return self._unread.pop(index)

    def select_time_point(self, index: int, name: str) -> Scan:
        if isinstance(self.scan, RasterScan):
            part = RasterScan(self.scan.path, name, index)
            part.header = self.scan.header  # parsing it again would walk all pages
            return part
        scan_class = _NiftiTimePoint if isinstance(self.scan, NiftiScan) else TimePointScan
        return scan_class(self.scan.path, name, self, index)


@dataclass(eq=False)
class TimePointScan(Scan):
    series: TimeSeries
    index: int

    @property
    def format_name(self) -> str:
        return self.series.scan.format_name

    def _read_header(self) -> ScanHeader:
        return replace(self.series.scan.header, channels=1, time_point_count=1)

    def _read_pixels(self) -> NDArray[Any]:
        return self.series.read_volume(self.index)


class _NiftiTimePoint(TimePointScan, NiftiScan):
    """Keeps the file's qform and quantization step."""

    def _read_header(self) -> ScanHeader:
        assert isinstance(self.series.scan, NiftiScan)
        self._fields = self.series.scan._fields
        return super()._read_header()
