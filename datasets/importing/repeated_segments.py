"""Detecting DICOM annotations that are versions of each other, whose union nobody drew."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.mask_group import MaskGroup
from normsweep.datasets.importing.options import PackSettings
from normsweep.datasets.importing.segments import normalize_name
from normsweep.datasets.readers.dicom_annotation import DicomAnnotation


def check_repeated_segments(group: MaskGroup, settings: PackSettings) -> None:
    """Segments of one name must be equal, as in copies, or disjoint, as separate lesions are."""
    scans = [s for s, label in group.members if isinstance(s, DicomAnnotation) and label is None]
    declarations = ((name, s) for s in scans for name in {normalize_name(n) for n, _ in s.segments})
    for name, (first, *others) in sorted(group_values(declarations).items()):
        if not (others and settings.segment_values[name]):
            continue
        union = _read_segment(first, name)
        for scan in others:
            voxels = _read_segment(scan, name)
            if (voxels & union).any() and not np.array_equal(voxels, union):
                raise InputError(
                    "Several files label the same structure differently, as observers or revisions "
                    "do. Select one with --masks: its directory's name, or a path pattern.",
                    f"{name}: {first.path}, {scan.path}",
                )
            union |= voxels


def _read_segment(scan: DicomAnnotation, name: str) -> NDArray[Any]:
    mask = np.zeros(scan.header.shape, bool)
    spellings = {each for each, _ in scan.segments if normalize_name(each) == name}
    for _, voxels, offset in scan.read_regions(spellings):
        mask[tuple(map(slice, offset, np.add(offset, voxels.shape)))] |= voxels
    return mask
