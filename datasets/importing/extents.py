"""Masks that cover only a box of their image's grid, as 3D Slicer saves them by default."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.mask_group import MaskGroup
from normsweep.datasets.importing.overlaps import find_bounding_box
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.readers.nifti import NiftiScan
from normsweep.datasets.readers.scan import Scan, ScanHeader
from normsweep.datasets.readers.segmented import SegmentedScan
from normsweep.utils.text import format_count

_TOLERANCE = 0.1  # voxels, anywhere in the mask
_MAX_MARGIN = 1  # voxels of background around a mask that was cropped to its foreground


@dataclass(eq=False)
class PaddedScan(Scan):
    """`cropped` with the extent of its image. It keeps its own axis order."""

    cropped: Scan
    grid: ScanHeader
    offset: tuple[int, ...]  # of `cropped` in `grid`, (z, y, x)

    @property
    def format_name(self) -> str:
        return self.cropped.format_name

    @property
    def quantization_step(self) -> float:
        return self.cropped.quantization_step if isinstance(self.cropped, NiftiScan) else 0

    def _read_header(self) -> ScanHeader:
        return self.grid

    def _read_pixels(self) -> NDArray[Any]:
        pixels = self.cropped.load_pixels()
        padded = np.zeros((len(pixels), *self.grid.shape), pixels.dtype)
        source = [
            slice(max(-n, 0), max(size - n, 0))
            for n, size in zip(self.offset, padded.shape[1:], strict=True)
        ]
        inside = pixels[:, *source]
        if outside_count := np.count_nonzero(pixels) - np.count_nonzero(inside):
            raise InputError(
                "These masks have foreground outside their image. Check that each was drawn on "
                "that image, and export it with the image as its reference volume.",
                f"{self.path}: {format_count(int(outside_count), 'voxel')}",
            )
        target = [
            slice(max(n, 0), max(n, 0) + size)
            for n, size in zip(self.offset, inside.shape[1:], strict=True)
        ]
        padded[:, *target] = inside
        return padded


def fit_mask(pair: ScanPair) -> Scan:
    """The pair's mask, with each cropped file padded to the extent of the image."""
    assert pair.mask
    mask, grid = pair.mask, pair.image.header
    if not isinstance(mask, MaskGroup):
        return fit_extent(mask, grid)
    members = tuple(each._replace(scan=fit_extent(each.scan, grid)) for each in mask.members)
    return replace(mask, members=members, is_trusted=pair.is_trusted)


def fit_extent(mask: Scan, image: ScanHeader) -> Scan:
    """`mask` itself, unless it is a box of the image's voxels that has all its foreground."""
    header = mask.header
    if isinstance(mask, SegmentedScan) or sorted(header.shape) == sorted(image.shape):
        return mask
    if header.shape == (1, 1, 1) and is_slicer_segmentation(mask) and not mask.load_pixels().any():
        empty = replace(image, channels=header.channels, segments=header.segments)
        return PaddedScan(mask.path, mask.name, mask, empty, (0, 0, 0))
    if header.affine is None or image.affine is None:
        return mask
    onto_image = np.linalg.solve(image.affine, header.affine)[:3]
    rounded = np.rint(onto_image)
    axes, origin = rounded[:, :3], rounded[:, 3]
    error = np.abs(onto_image - rounded) @ [*np.subtract(header.shape[::-1], 1), 1]
    if error.max() > _TOLERANCE or not np.array_equal(axes @ axes.T, np.eye(3)):
        return mask
    # Another format's box may be a part that was labelled or copied, and the rest unknown.
    if not (is_slicer_segmentation(mask) or _is_cropped_to_foreground(mask)):
        return mask
    corners = axes.T @ (np.array([[0, 0, 0], np.subtract(image.shape[::-1], 1)]) - origin).T
    first, last = corners.min(axis=1).astype(int), corners.max(axis=1).astype(int)
    affine = header.affine.copy()
    affine[:, 3] = header.affine @ [*first, 1]
    grid = replace(header, shape=tuple((last - first + 1)[::-1].tolist()), affine=affine)
    return PaddedScan(mask.path, mask.name, mask, grid, tuple((-first)[::-1].tolist()))


def is_slicer_segmentation(mask: Scan) -> bool:
    return bool(mask.header.segments) or mask.path.name.lower().endswith((".seg.nrrd", ".seg.nhdr"))


def _is_cropped_to_foreground(mask: Scan) -> bool:
    box = find_bounding_box(mask.load_pixels().any(axis=0))
    return box is not None and all(
        max(span.start, length - span.stop) <= _MAX_MARGIN
        for span, length in zip(box, mask.header.shape, strict=True)
    )
