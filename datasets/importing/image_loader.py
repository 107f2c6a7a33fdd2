"""Reading a case's images as slices, and mapping slices back to its files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.geometry import Window
from normsweep.datasets.importing.alignment import find_alignment
from normsweep.datasets.importing.cases import CaseFiles
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.masks import NOT_FINITE_ERROR
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.time_points import MAX_CHANNELS
from normsweep.datasets.readers.raster import RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.validation import MAX_VALUES
from normsweep.utils.errors import DataError

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_image(pair: ScanPair, channels: int | None = None) -> NDArray[Any]:
    """(channels, z, y, x). `channels` decides whether alpha is kept and grey is repeated."""
    if len(pair.images) == 1:
        pair.image.channel_count = channels
    if len(pair.images) * pair.image.header.channels > MAX_CHANNELS:
        raise InputError(
            f"These images have more than {MAX_CHANNELS} channels or frames. Save each labelled "
            "frame in a file of its own.",
            pair.image.path,
        )
    parts = [pair.image.load_pixels()]
    for scan in pair.images[1:]:
        axis_map = find_alignment(pair.image, scan, trusted=pair.is_trusted)
        parts.append(axis_map.transform_array(scan.load_pixels()))
    for scan, part in zip(pair.images, parts, strict=True):
        extrema = (part.min(), part.max()) if part.dtype.kind == "f" else ()
        if not all(abs(float(value)) <= _FLOAT32_MAX for value in extrema):
            raise InputError(NOT_FINITE_ERROR, scan.path)
    pixels = parts[0] if len(parts) == 1 else np.concatenate(parts)
    if channels == 3 and len(pixels) == 1 and isinstance(pair.image, RasterScan):
        return pixels.repeat(3, axis=0)
    return pixels


def check_case_size(case: CaseFiles, shape: tuple[int, int]) -> None:
    """Reject a case that exceeds MAX_VALUES, before or after resizing to `shape`."""
    resized = case.value_count // (case.shape[1] * case.shape[2]) * shape[0] * shape[1]
    if (values := max(case.value_count, resized)) > MAX_VALUES:
        if case.value_count <= MAX_VALUES:
            hint = "Lower --size or raise --spacing"
        elif len(case.pairs) > 1:
            hint = "Split it into cases with a manifest's columns file and case"
        else:
            hint = "Save it in several smaller parts"
        raise DataError(
            f"Case {case.name} would hold {values:,} values, which exceeds the limit of "
            f"{MAX_VALUES:,}. {hint}."
        )


def stack_slices(case: CaseFiles, arrays: Sequence[NDArray[Any]], fill: np.number) -> NDArray[Any]:
    """From a (channels, z, y, x) for each pair to (slices, channels, height, width).

    Slices that are smaller than the case's largest are centred, and padded with `fill`.
    """
    stacks = [
        pair.get_axis_map(case.slice_axis).transform_array(array).swapaxes(0, 1)
        for pair, array in zip(case.pairs, arrays, strict=True)
    ]
    if not case.origin.source_shapes:
        return stacks[0] if len(stacks) == 1 else np.concatenate(stacks)
    dtype = np.result_type(*{stack.dtype for stack in stacks}, fill)
    padded = np.full((len(stacks), stacks[0].shape[1], *case.shape[1:]), fill, dtype)
    for target, stack in zip(padded, stacks, strict=True):
        Window.from_centre(stack.shape[2:], case.shape[1:]).crop_array(target)[:] = stack[0]
    return padded


def stack_image_slices(case: CaseFiles, images: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Padding is NaN, which resizing and intensity scaling leave out."""
    # A case is scaled as a whole, so 8-bit slices among 16-bit ones would become black.
    is_mixed = len({image.dtype for image in images}) > 1
    depths = {
        8 * image.itemsize: pair.image.path
        for pair, image in zip(case.pairs, images, strict=True)
        if is_mixed
        and isinstance(pair.image, RasterScan)
        and image.dtype.kind != "f"
        and image.any()
    }
    if 8 in depths and len(depths) > 1:
        raise InputError(
            "The images of these cases differ in bit depth, so their intensities may not be "
            "comparable. Save each case with one bit depth.",
            f"case {case.name}: " + ", ".join(f"{path} has {n}" for n, path in depths.items()),
        )
    return stack_slices(case, images, np.float32("nan"))


@dataclass(frozen=True)
class SourceMask:
    """A mask on the grid of the scan that it belongs to."""

    scan: Scan
    voxels: NDArray[Any]  # `zyx[0]` is a 2D image; `zyx.T` matches the NIfTI affine


def unstack_masks(case: CaseFiles, masks: NDArray[Any]) -> Iterator[SourceMask]:
    """Invert `stack_slices` for masks of shape `case.shape`."""
    start = 0
    for pair in case.pairs:
        axis_map = pair.get_axis_map(case.slice_axis)
        count, height, width = axis_map.permute_axes(pair.image.header.shape)
        window = Window.from_centre((height, width), case.shape[1:])
        slices = window.crop_array(masks[start : start + count])
        yield SourceMask(pair.image, axis_map.invert().transform_array(slices))
        start += count
