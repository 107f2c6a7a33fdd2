"""DICOM RT Structure Sets: each ROI with closed contours is a segment."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.grouping import group_values
from normsweep.datasets.readers.dicom_annotation import (
    MAX_SLICE_ERROR,
    DicomAnnotation,
    SliceGrid,
    iterate_items,
)
from normsweep.datasets.readers.dicom_elements import get_numbers
from normsweep.datasets.readers.polygons import are_pixel_centres, fill_polygons
from normsweep.datasets.readers.segmented import Segment, SegmentRegion
from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.utils.errors import DataError

_CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_FRAMES, _IMAGES = "ReferencedFrameOfReferenceSequence", "ContourImageSequence"


class RtstructScan(DicomAnnotation):
    format_name = "RTSTRUCT"

    def _read_listed_series(self) -> tuple[Iterable[tuple[Any, str]], Iterable[Any]]:
        dataset = self._read_dataset("StructureSetROISequence")
        path = (_FRAMES, "RTReferencedStudySequence", "RTReferencedSeriesSequence")
        series = [(item, _IMAGES) for item in iterate_items(dataset, *path)]
        return series, iterate_items(dataset, _FRAMES)

    def _iterate_sources(self) -> Iterator[Any]:
        for _, contours in self._iterate_rois(self._read_dataset()):
            yield from (image for each in contours for image in iterate_items(each, _IMAGES))

    def has_contours(self) -> bool:
        with wrap_decode_errors(self.path):  # searching is quicker than parsing
            return b"CLOSED_PLANAR" in self.path.read_bytes() or bool(self.segments)

    def _list_segments(self) -> Iterator[Segment]:
        return (Segment(name) for name, _ in self._iterate_rois(self._read_dataset()))

    def read_regions(self, names: Collection[str]) -> Iterator[SegmentRegion]:
        with wrap_decode_errors(self.path):
            dataset, grid, voxel_count = self._read_dataset(), SliceGrid(self.get_image()), 0
            for name, contours in self._iterate_rois(dataset):
                if name not in names:
                    continue
                points = [
                    np.reshape(get_numbers([c], "ContourData") or (), (-1, 3)) for c in contours
                ]
                rings = list(map(grid.locate_points, points))
                if dataset.get("ManufacturerModelName") == "rt-utils":
                    self._correct_rt_utils(contours, rings)
                for z, group in group_values(self._assign_slices(name, rings)).items():
                    distinct = {ring.tobytes(): ring for ring in group}  # a copy would cancel it
                    voxels, offset = fill_polygons(list(distinct.values()), self.header.shape[1:])
                    self._check_voxel_count(voxel_count := voxel_count + voxels.size)
                    if voxels.size:
                        yield SegmentRegion(name, voxels[None], (z, *offset))

    def _iterate_rois(self, dataset: Any) -> Iterator[tuple[str, list[Any]]]:
        """Those with closed contours on its image. A template's undrawn ROI is not empty."""
        rois = {int(roi.ROINumber): roi for roi in dataset.StructureSetROISequence}
        other_frames: frozenset[str] = frozenset()
        if self.image and self.image.tags.frame_of_reference in self.frames_of_reference:
            other_frames = self.frames_of_reference - {self.image.tags.frame_of_reference}
        for item in dataset.ROIContourSequence:
            contours = [
                contour
                for contour in iterate_items(item, "ContourSequence")
                if contour.get("ContourGeometricType") in _CLOSED_TYPES
                and not self._is_foreign(iterate_items(contour, _IMAGES))
            ]
            if not contours:
                continue
            roi = rois[int(item.ReferencedROINumber)]
            if roi.get("ReferencedFrameOfReferenceUID") not in other_frames:
                yield str(roi.get("ROIName") or f"Segment_{roi.ROINumber}"), contours

    def _assign_slices(
        self, name: str, rings: Sequence[NDArray[Any]]
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """From (z, y, x) points to a slice index and (x, y) points."""
        for ring in rings:
            if np.abs(ring[:, 0] - (z := round(ring[0, 0]))).max() > MAX_SLICE_ERROR:
                raise DataError(
                    f"{self.path}: ROI {name!r} has a contour that is in no slice, near "
                    f"{self.get_image().frames[z].path}. Put all slices of the series in one "
                    "directory, or leave out the ROI with --segment NAME=0."
                )
            yield z, ring[:, :0:-1]

    def _correct_rt_utils(self, contours: Sequence[Any], rings: Sequence[NDArray[Any]]) -> None:
        """rt-utils 1.2 assumes even gaps, and swaps the two pixel spacings."""
        frames = self.get_image().frames
        indices = {frame.uid: z for z, frame in enumerate(frames)}
        for contour, ring in zip(contours, rings, strict=True):
            for image in iterate_items(contour, _IMAGES):
                if len(indices) == len(frames):  # else a UID does not identify a slice
                    ring[:, 0] = indices.get(image.get("ReferencedSOPInstanceUID"), ring[0, 0])
        row_mm, column_mm = frames[0].pixel_mm or (1, 1)
        scale, points = (row_mm / column_mm, column_mm / row_mm), np.concatenate(rings)[:, 1:]
        if not are_pixel_centres(points) and are_pixel_centres(points * scale):
            for ring in rings:
                ring[:, 1:] *= scale
