"""What DICOM SEG and RTSTRUCT share: references to a series, and locating points on its grid."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.dicom import DicomScan, SeriesTags, is_stack
from normsweep.datasets.readers.dicom_elements import read_dataset
from normsweep.datasets.readers.scan import Scan, ScanHeader
from normsweep.datasets.readers.segmented import SegmentedScan
from normsweep.datasets.readers.validation import MAX_VALUES, wrap_decode_errors
from normsweep.utils.errors import DataError

MAX_SLICE_ERROR = 0.25  # of the gap between slices
_SINGLE_SLICE_GAP_MM = 2.0
_MAX_REGION_VOXELS = 2 * MAX_VALUES
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(eq=False)
class DicomAnnotation(SegmentedScan):
    """Named segments on the grid of the series that the file refers to."""

    tags: SeriesTags
    references: tuple[str, ...] = ()  # the UIDs that decide its image, best evidence first
    listed_series: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # with their images
    frames_of_reference: frozenset[str] = frozenset()
    has_source: bool = False  # an image that it refers to is in SOURCE
    foreign_uids: frozenset[str] = frozenset()  # labelled images of another series or phase
    is_prediction: bool = False
    image: DicomScan | None = None  # set by `bind_image`

    @abstractmethod
    def _read_listed_series(self) -> tuple[Iterable[tuple[Any, str]], Iterable[Any]]:
        """Each series' item with the keyword of its images, and items with a frame of reference."""

    @abstractmethod
    def _iterate_sources(self) -> Iterator[Any]:
        """The items that refer to the images of its frames or contours."""

    def read_references(self) -> Self:
        with wrap_decode_errors(self.path):
            items, frames = self._read_listed_series()
            series = {
                str(item.get("SeriesInstanceUID") or ""): get_uids(iterate_items(item, keyword))
                for item, keyword in items
            }
            own = (self.tags.frame_of_reference, *get_uids(frames, "FrameOfReferenceUID"))
        uids = [uid for images in series.values() for uid in images] + list(filter(None, series))
        frame_uids = frozenset(filter(None, own))
        references = tuple(uids) or (*self.read_labelled_uids(), *sorted(frame_uids))
        return replace(
            self, references=references, listed_series=series, frames_of_reference=frame_uids
        )

    def read_labelled_uids(self) -> tuple[str, ...]:
        with wrap_decode_errors(self.path):
            return get_uids(self._iterate_sources())

    @property
    def is_annotation(self) -> bool:
        return True

    @property
    def referenced_uids(self) -> tuple[str, ...]:
        return self.references

    def bind_image(self, image: Scan) -> Self:
        if not isinstance(image, DicomScan):
            raise DataError(
                f"{self.path} is paired with {image.path}, which is not DICOM. Pair it with the "
                "series that it was drawn on."
            )
        if not self.references:
            self.read_references()  # raises the error of an unreadable header
        # A patient's other series have other coordinates, unless they share the frame of reference.
        is_anonymized = not self.has_source and self.tags.patient_id == image.tags.patient_id
        uids = {*self.references, *self.frames_of_reference}
        if image.uids.isdisjoint(uids) and not is_anonymized:
            raise DataError(
                f"{self.path} was drawn on another series than {image.path}, and their "
                "FrameOfReferenceUIDs differ. Pair it with the series that it was drawn on."
            )
        return replace(self, image=image)

    def get_image(self) -> DicomScan:
        if self.image is None:
            raise DataError(f"{self.path} has no grid without its DICOM series.")
        return self.image

    def _read_header(self) -> ScanHeader:
        return self.get_image().header

    def _is_foreign(self, sources: Iterable[Any]) -> bool:
        """Whether a frame or contour with these source images belongs to another scan."""
        uids = get_uids(sources) if self.foreign_uids else ()
        return bool(uids) and self.foreign_uids.issuperset(uids)

    def _check_voxel_count(self, count: int) -> None:
        """A few bytes can describe a whole slice, and all regions are held until merged."""
        if count > _MAX_REGION_VOXELS:
            raise DataError(
                f"{self.path} has segments that span over {_MAX_REGION_VOXELS:,} voxels in all. "
                "Select fewer with --segment NAME."
            )

    def _read_dataset(self, *stop_keywords: str) -> Any:
        with wrap_decode_errors(self.path), self.path.open("rb") as stream:
            dataset = read_dataset(stream, stop_keywords)
            # pydicom accepts an element that the end of the file cuts short.
            for element in (each for each in dataset.values() if each.is_raw):
                if len(element.value or b"") < element.length < _UNDEFINED_LENGTH:
                    raise ValueError(f"element {element.tag} is incomplete")
            return dataset


class SliceGrid:
    """Uses each slice's own position, so gaps may be uneven and the gantry tilted."""

    def __init__(self, image: DicomScan) -> None:
        first = image.frames[0]
        if not (is_stack(image.frames) and first.pixel_mm and first.orientation):
            files = image.describe_irregular_files() or "no position or pixel spacing"
            remedy = "Move the files that are not slices of the labelled volume out of SOURCE."
            if len({frame.path for frame in image.frames}) == 1:
                remedy = "Export one file for each slice, or the mask as a volume."
            raise DataError(
                f"{image.path} is not a stack with one slice at each position ({files}). {remedy}"
            )
        x_axis, y_axis = np.reshape(first.orientation, (2, 3))
        axes = [np.cross(x_axis, y_axis), y_axis * first.pixel_mm[0], x_axis * first.pixel_mm[1]]
        self._from_patient = np.linalg.inv(axes)  # to (mm along the normal, row, column)
        self._corners = np.array([frame.corner for frame in image.frames]) @ self._from_patient
        positions = self._corners[:, 0]
        gaps = np.diff(positions)
        self._boundaries = positions[:-1] + gaps / 2
        self.slice_mm = float(np.median(gaps)) if gaps.size else _SINGLE_SLICE_GAP_MM
        padded = np.pad(gaps, 1, constant_values=self.slice_mm)
        self._gaps = np.minimum(padded[:-1], padded[1:]).clip(max=self.slice_mm)  # of each slice

    def to_index_steps(self, vector: NDArray[Any]) -> NDArray[np.float64]:
        """From a displacement in patient coordinates to one in (z, y, x) indices."""
        return np.asarray(vector @ self._from_patient / (self.slice_mm, 1, 1))

    def locate_points(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """From (points, 3) in patient coordinates to fractional (z, y, x) indices."""
        if not np.isfinite(points).all():
            raise ValueError("a coordinate is not finite")
        located = points @ self._from_patient
        nearest = self._boundaries.searchsorted(located[:, 0])
        located -= self._corners.take(nearest, axis=0)
        # Clipped, so that a point in a missing slice does not round to one that is present.
        located[:, 0] = nearest + (located[:, 0] / self._gaps[nearest]).clip(-0.49, 0.49)
        return np.asarray(located)


def get_uids(items: Iterable[Any], keyword: str = "ReferencedSOPInstanceUID") -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(uid) for item in items if (uid := item.get(keyword))))


def iterate_items(dataset: Any, *sequences: str) -> Iterator[Any]:
    """The items at the end of a path of nested sequences, any of which may be absent."""
    if not sequences:
        yield dataset
        return
    for item in dataset.get(sequences[0]) or ():
        yield from iterate_items(item, *sequences[1:])
