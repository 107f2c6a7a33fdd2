"""Leaving out the unlabelled frames of a 2D time series, whose frames are the slices of a case."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import CaseMetadata
from normsweep.datasets.importing.cases import CaseFiles
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.mask_axes import align_mask
from normsweep.datasets.importing.mask_group import list_members
from normsweep.datasets.importing.masks import decode_mask
from normsweep.datasets.importing.options import PackSettings
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.readers.dicom import DicomScan

_VIDEO_MODALITIES = ("US", "IVUS", "XA", "RF", "ES", "XC")  # whose frames have no position


def find_unlabelled_frames(
    files: CaseFiles, image: NDArray[Any], settings: PackSettings
) -> tuple[int, ...]:
    """The slices whose mask has one value, before `label` applies. Empty unless they are frames."""
    pair = files.pairs[0]
    time_axis = None if pair.is_2d else _find_time_axis(pair)
    if time_axis is None or settings.options.empty == "keep":
        return ()
    assert pair.mask
    values = decode_mask(pair.mask, settings).runs.to_array()
    axis_map = pair.get_axis_map(files.slice_axis)
    values = axis_map.transform_array(align_mask(pair, image, values, settings.options))
    frames = np.moveaxis(values, axis_map.order.index(time_axis), 0)
    unlabelled = np.flatnonzero(frames.min(axis=(1, 2)) == frames.max(axis=(1, 2)))
    if unlabelled.size and axis_map.order[0] != time_axis:
        axis = time_axis if pair.image.header.axes == "zyx" else 2 - time_axis
        raise InputError(
            "These time series have unlabelled frames, and are not sliced along time. Pass "
            f"--axis {axis}.",
            pair.image.path,
        )
    return tuple(unlabelled.tolist())


def remove_frames(origin: CaseMetadata, frame_count: int, indices: tuple[int, ...]) -> CaseMetadata:
    """`origin` without the sources and positions of these slices."""

    def remove_entries[T](entries: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(each for n, each in enumerate(entries) if n % frame_count not in skipped)

    skipped = set(indices)
    changes: dict[str, object] = {"skipped_frames": indices}
    changes["positions"] = remove_entries(origin.positions)
    if len(origin.sources) % frame_count == 0:  # one for each frame of each channel
        changes["sources"] = remove_entries(origin.sources)
    return origin.model_copy(update=changes)


def _find_time_axis(pair: ScanPair) -> int | None:
    """Of the image's (z, y, x). The mask can declare it, if the image's format declares none."""
    image = pair.image
    if isinstance(image, DicomScan):
        positions = set(image.header.positions)
        is_video = not positions and image.tags.modality in _VIDEO_MODALITIES
        return 0 if is_video or len(positions) == 1 else None
    assert pair.mask
    mask_header = list_members(pair.mask)[0].scan.header
    if image.header.time_axis is None and image.header.affine is None:
        return mask_header.time_axis if mask_header.shape == image.header.shape else None
    return image.header.time_axis
