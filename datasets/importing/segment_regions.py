"""Reading the segments of one file as regions with the data set's values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.options import PackSettings
from normsweep.datasets.importing.overlaps import ClassRegion, find_bounding_box
from normsweep.datasets.importing.segments import normalize_name
from normsweep.datasets.importing.sparse_contours import mark_skipped_slices
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.rtstruct import RtstructScan
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.segmented import VOID_SEGMENT, SegmentedScan
from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.datasets.run_length import RunLengthArray


def read_segment_regions(
    mask: Scan, settings: PackSettings, class_value: int | None = None
) -> Iterator[ClassRegion]:
    """Of a SegmentedScan or a 3D Slicer file. With `class_value`, every segment is that class."""
    options = settings.options

    def get_value(segment: str | int) -> int:
        if class_value:
            return class_value
        is_named = isinstance(segment, str)
        value = settings.segment_values[normalize_name(str(segment))] if is_named else int(segment)
        if options.threshold and value != options.ignore_label and segment != VOID_SEGMENT:
            return int(value >= options.threshold)
        return value

    if not isinstance(mask, SegmentedScan):
        yield from _read_layers(mask, get_value)
        return
    values = {segment.name: get_value(segment.name) for segment in mask.segments}
    with wrap_decode_errors(mask.path):
        regions = mask.read_regions({name for name in values if values[name]})
        if isinstance(mask, RtstructScan) and not mask.is_prediction:
            yield from mark_skipped_slices(mask, regions := list(regions), options.ignore_label)
        yield from (ClassRegion(values[name], voxels, offset) for name, voxels, offset in regions)


def split_classes(labels: NDArray[Any], values: Mapping[int, int]) -> Iterator[ClassRegion]:
    """A region for each key of `values` in `labels`, (z, y, x)."""
    if box := find_bounding_box(labels):
        offset = tuple(span.start for span in box)
        yield from (ClassRegion(v, labels[box] == key, offset) for key, v in values.items() if v)


def transform_region(region: ClassRegion, shape: tuple[int, ...], axis_map: AxisMap) -> ClassRegion:
    """`shape` is that of the region's grid before `axis_map`."""
    starts = axis_map.permute_axes(region.offset)
    margins = axis_map.permute_axes(
        (np.subtract(shape, region.voxels.shape) - region.offset).tolist()
    )
    offset = tuple((margins if axis in axis_map.flipped else starts)[axis] for axis in range(3))
    return ClassRegion(region.value, axis_map.transform_array(region.voxels), offset)


def _read_layers(mask: Scan, get_value: Callable[[str | int], int]) -> Iterator[ClassRegion]:
    layers = mask.load_pixels()
    present = [RunLengthArray.from_array(layer).count_values(excluded=[0]) for layer in layers]
    segments: dict[tuple[int, int], str | int]
    if mask.header.segments:
        segments = {(s.layer, s.value): s.name for s in mask.header.segments}
    elif layers.max() == 1:  # before version 4.11, each segment had a layer of its own
        segments = {(index, 1): index + 1 for index in range(len(layers))}
    else:  # without names, a value identifies a segment only if no other layer has it
        indices = {int(value): index for index, values in enumerate(present) for value in values}
        segments = {(index, value): value for value, index in indices.items()}
    for index, (layer, values) in enumerate(zip(layers, present, strict=True)):
        if undeclared := [value for value in values if (index, value) not in segments]:
            raise InputError(
                "These masks hold a value that none of their segments declares. Save them again "
                "from 3D Slicer.",
                f"{mask.path}: {undeclared[0]}",
            )
        yield from split_classes(layer, {n: get_value(segments[index, n]) for n in values})
