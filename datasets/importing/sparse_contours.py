"""Detecting an ROI that is drawn on only every few slices, whose mask would be striped."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.overlaps import ClassRegion
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.segmented import SegmentRegion

_MIN_GAP_COUNT = 3


def mark_skipped_slices(
    mask: Scan, regions: Iterable[SegmentRegion], ignore_label: int | None
) -> Iterator[ClassRegion]:
    """`regions` each lie in one slice. Raises InputError if there is no `ignore_label`."""
    skipped: set[int] = set()
    for name, group in group_values((region.name, region) for region in regions).items():
        steps = list(pairwise(sorted(group, key=lambda region: region.offset)))
        gaps = [range(a.offset[0] + 1, b.offset[0]) for a, b in steps if _is_continued(a, b)]
        if len(gaps := list(filter(None, gaps))) < max(_MIN_GAP_COUNT, len(steps) / 2):
            continue
        if ignore_label is None:
            raise InputError(
                "These ROIs skip slices between their contours. Interpolate them in the tool that "
                "drew them, pass --ignore-label 255 to store the skipped slices as unlabelled, or "
                "leave out the ROI with --segment NAME=0.",
                f"{mask.path}: {name} skips {sum(map(len, gaps))} slices",
            )
        skipped.update(*gaps)
    plane = np.ones((1, *mask.header.shape[1:]), bool)
    yield from (ClassRegion(ignore_label or 0, plane, (z, 0, 0)) for z in sorted(skipped))


def _is_continued(first: SegmentRegion, second: SegmentRegion) -> bool:
    """Whether their boxes overlap within the plane. Separate markers or seeds do not."""
    stops = [np.add(region.offset, region.voxels.shape) for region in (first, second)]
    return bool((np.maximum(first.offset, second.offset) < np.minimum(*stops))[1:].all())
