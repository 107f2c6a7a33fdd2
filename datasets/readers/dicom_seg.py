"""DICOM Segmentation objects: binary, fractional and label map."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.dicom_annotation import (
    MAX_SLICE_ERROR,
    DicomAnnotation,
    SliceGrid,
    iterate_items,
)
from normsweep.datasets.readers.dicom_elements import get_frame_items, get_numbers
from normsweep.datasets.readers.dicom_pixels import decode_stored_values
from normsweep.datasets.readers.segmented import Segment, SegmentRegion
from normsweep.datasets.readers.validation import check_size, wrap_decode_errors
from normsweep.utils.errors import DataError

_MAX_ERRORS = np.array([MAX_SLICE_ERROR, 0.45, 0.45])  # in (z, y, x), in voxels
_MAX_STEP_ERROR = 0.05
_MAX_PADDING = 16  # the area of a frame, in largest planes of its image
_FRAME_GROUPS = "PerFrameFunctionalGroupsSequence"


class _Box(NamedTuple):
    """The foreground of one segment in one frame."""

    frame_index: int
    name: str
    pixels: NDArray[np.bool_]
    corner: tuple[int, int]  # its first row and column


class SegScan(DicomAnnotation):
    format_name = "DICOM SEG"

    def _read_listed_series(self) -> tuple[Iterable[tuple[Any, str]], Iterable[Any]]:
        items = iterate_items(self._read_dataset(_FRAME_GROUPS), "ReferencedSeriesSequence")
        return [(item, "ReferencedInstanceSequence") for item in items], ()

    def _iterate_sources(self) -> Iterator[Any]:
        # A frame may be stored although it is empty.
        dataset = self._read_dataset()
        for box in self._read_boxes(dataset, _get_segment_names(dataset).values()):
            yield from _iterate_frame_sources(dataset, box.frame_index)

    def _list_segments(self) -> Iterator[Segment]:
        return map(Segment, _get_segment_names(self._read_dataset(_FRAME_GROUPS)).values())

    def read_regions(self, names: Collection[str]) -> Iterator[SegmentRegion]:
        with wrap_decode_errors(self.path):
            dataset, image = self._read_dataset(), self.get_image()
            if dataset.Rows * dataset.Columns > _MAX_PADDING * max(self.header.shape) ** 2:
                raise self._build_grid_error()
            boxes = list(self._read_boxes(dataset, names))
            positions = self.header.positions
            is_cine = len(set(positions)) == 1 < len(positions)
            if boxes and _get_plane(dataset, 0) and image.frames[0].corner and not is_cine:
                yield from self._locate_boxes(dataset, boxes, SliceGrid(image))
                return
            sources = {(frame.uid, frame.index + 1): z for z, frame in enumerate(image.frames)}
            for box in boxes:
                z = self._find_source(dataset, box.frame_index, sources)
                yield SegmentRegion(box.name, box.pixels[None], (z, *box.corner))

    def _read_boxes(self, dataset: Any, names: Collection[str]) -> Iterator[_Box]:
        check_size(self.path, (dataset.Rows, dataset.Columns))
        if len(dataset.get(_FRAME_GROUPS) or ()) != (count := _get_frame_count(dataset)):
            raise ValueError(f"its {_FRAME_GROUPS} does not have {count} items")
        indices = [
            n for n in range(count) if not self._is_foreign(_iterate_frame_sources(dataset, n))
        ]
        voxel_count = 0
        for frame in _iterate_masks(dataset, indices, names):
            if box := _crop_frame(*frame):
                self._check_voxel_count(voxel_count := voxel_count + box.pixels.size)
                yield box

    def _locate_boxes(
        self, dataset: Any, boxes: Sequence[_Box], grid: SliceGrid
    ) -> Iterator[SegmentRegion]:
        """Flip and transpose each, in any of the three planes, onto the image."""
        planes = np.array([_get_plane(dataset, box.frame_index) for box in boxes], float)
        # (boxes, from one row and from one column to the next, patient coordinates)
        vectors = planes[:, [[6, 7, 8], [3, 4, 5]]] * planes[:, 9:, None]
        # (boxes, three corners, row and column)
        spans = np.array([box.pixels.shape for box in boxes])[:, None] - 1
        spans = spans * np.array([[0, 0], [1, 0], [0, 1]])
        corners = np.array([box.corner for box in boxes])[:, None] + spans
        points = planes[:, None, :3] + corners @ vectors
        located = grid.locate_points(points.reshape(-1, 3)).reshape(points.shape)
        steps = grid.to_index_steps(vectors)
        indices, units = np.rint(located).astype(int), np.rint(steps).astype(int)
        if (
            np.abs(steps - units).max() > _MAX_STEP_ERROR
            or (units @ units.mT != np.eye(2)).any()
            or (indices - indices[:, :1] != spans @ units).any()
            or (np.abs(located - indices) > _MAX_ERRORS).any()
            or ((indices < 0) | (indices >= self.header.shape)).any()
        ):
            raise self._build_grid_error()
        signs, axes, offsets = units.sum(axis=2), np.abs(units).argmax(axis=2), indices.min(axis=1)
        # Frames with a coarser spacing would label only every second slice, for example.
        items = get_frame_items(dataset, 0, "PixelMeasuresSequence")
        (spacing,) = get_numbers(items, "SpacingBetweenSlices") or (0,)
        step = np.abs(grid.to_index_steps(spacing * np.cross(planes[0, 3:6], planes[0, 6:9])))
        gaps = np.diff(np.unique(offsets[:, step.argmax()]))
        if step.max() > 1.5 and gaps.size and gaps.min() > 1:
            raise self._build_grid_error()
        layouts = zip(boxes, signs.tolist(), axes.tolist(), offsets.tolist(), strict=True)
        for box, (row_sign, column_sign), box_axes, offset in layouts:
            order = [box_axes.index(axis) if axis in box_axes else 2 for axis in range(3)]
            voxels = box.pixels[::row_sign, ::column_sign, None].transpose(order)
            yield SegmentRegion(box.name, voxels, tuple(offset))

    def _find_source(self, dataset: Any, index: int, sources: dict[tuple[str, int], int]) -> int:
        """The slice that a frame refers to, where positions do not distinguish the slices."""
        keys = (
            (source.get("ReferencedSOPInstanceUID"), int(source.get("ReferencedFrameNumber") or 1))
            for source in _iterate_frame_sources(dataset, index)
        )
        z = next((sources[key] for key in keys if key in sources), None)
        if z is None or (dataset.Rows, dataset.Columns) != self.header.shape[1:]:
            raise self._build_grid_error()
        return z

    def _build_grid_error(self) -> DataError:
        return DataError(
            f"{self.path} has segment voxels that are not voxels of {self.get_image().path}. Put "
            "all slices of the series in one directory, or export the SEG on the series' grid."
        )


def _get_frame_count(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _iterate_frame_sources(dataset: Any, index: int) -> Iterator[Any]:
    """`get_frame_items` ends with the dataset, whose sources are those of all frames."""
    *items, top = get_frame_items(dataset, index, "DerivationImageSequence")
    if not items and len(top.get("SourceImageSequence") or ()) == 1:
        items = [top]
    for item in items:
        yield from iterate_items(item, "SourceImageSequence")


def _crop_frame(index: int, name: str, pixels: NDArray[np.bool_], top: int) -> _Box | None:
    if not (rows := np.flatnonzero(pixels.any(axis=1))).size:
        return None
    pixels = pixels[rows[0] : rows[-1] + 1]
    columns = np.flatnonzero(pixels.any(axis=0))
    corner = top + int(rows[0]), int(columns[0])
    return _Box(index, name, pixels[:, columns[0] : columns[-1] + 1].copy(), corner)


def _get_plane(dataset: Any, index: int) -> tuple[float, ...] | None:
    """A frame's three coordinates, six direction cosines and two pixel spacings."""
    corner, cosines, spacing = (
        get_numbers(get_frame_items(dataset, index, sequence), keyword)
        for sequence, keyword in (
            ("PlanePositionSequence", "ImagePositionPatient"),
            ("PlaneOrientationSequence", "ImageOrientationPatient"),
            ("PixelMeasuresSequence", "PixelSpacing"),
        )
    )
    return (*corner, *cosines, *spacing) if corner and cosines and spacing else None


def _get_segment_names(dataset: Any) -> dict[int, str]:
    """By segment number, without the background of a label map."""
    segments = {int(item.SegmentNumber): item for item in dataset.SegmentSequence}
    if dataset.SegmentationType == "LABELMAP":
        segments.pop(dataset.get("PixelPaddingValue") or 0, None)
    labels = {n: str(item.get("SegmentLabel") or f"Segment_{n}") for n, item in segments.items()}
    counts = Counter(labels.values())
    # dcmqi's default label is the segment's type, such as "Lung" for both lungs.
    return {
        number: str((counts[label] > 1 and segments[number].get("SegmentDescription")) or label)
        for number, label in labels.items()
    }


def _iterate_masks(
    dataset: Any, indices: Sequence[int], selected: Collection[str]
) -> Iterator[tuple[int, str, NDArray[np.bool_], int]]:
    """The frame index, name, rows and first row of each selected segment in each frame."""
    names = _get_segment_names(dataset)
    if dataset.SegmentationType == "LABELMAP":
        background = {0, dataset.get("PixelPaddingValue") or 0} - names.keys()
        for index in indices:
            values = decode_stored_values(dataset, index)
            run_starts = values[:, 1:][values[:, 1:] != values[:, :-1]]
            for number in {*run_starts.tolist(), *values[:, 0].tolist()} - background:
                if number not in names:
                    raise ValueError(f"no segment has the number {number}")
                if names[number] in selected:
                    yield index, names[number], values == number, 0
        return
    is_packed, threshold = dataset.BitsAllocated == 1 and _is_native(dataset), 1
    # Some writers store a binary mask as 0 and 1, yet declare a maximum of 255.
    if dataset.SegmentationType == "FRACTIONAL" and any(
        decode_stored_values(dataset, index).max() > 1 for index in indices
    ):
        threshold = (int(dataset.MaximumFractionalValue) + 1) // 2
    for index in indices:
        item = get_frame_items(dataset, index, "SegmentIdentificationSequence")[0]
        if (name := names[int(item.ReferencedSegmentNumber)]) in selected:
            if is_packed:
                yield index, name, *_unpack_rows(dataset, index)
            else:
                yield index, name, decode_stored_values(dataset, index) >= threshold, 0


def _is_native(dataset: Any) -> bool:
    syntax = dataset.file_meta.TransferSyntaxUID
    return bool(syntax.is_little_endian and not syntax.is_encapsulated)


def _unpack_rows(dataset: Any, index: int) -> tuple[NDArray[np.bool_], int]:
    """The rows of a 1-bit frame that may have foreground, and the index of the first."""
    height, width = dataset.Rows, dataset.Columns
    start, skipped = divmod(index * height * width, 8)  # frames are not padded to whole bytes
    packed = np.frombuffer(dataset.PixelData, np.uint8, (skipped + height * width + 7) // 8, start)
    if not (nonzero := np.flatnonzero(packed != 0)).size:
        return np.zeros((0, width), bool), 0
    top = max(0, (8 * int(nonzero[0]) - skipped) // width)
    bottom = min(height, (8 * int(nonzero[-1]) + 7 - skipped) // width + 1)
    first, last = skipped + top * width, skipped + bottom * width
    bits = np.unpackbits(packed[first // 8 : (last + 7) // 8], bitorder="little")
    return bits[first % 8 :][: last - first].reshape(-1, width).view(bool), top
