"""Merging the regions of several classes into one label for each voxel."""

import math
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.labels import format_label
from normsweep.datasets.importing.options import PackSettings
from normsweep.datasets.importing.segments import find_pattern, normalize_name
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.segmented import VOID_SEGMENT
from normsweep.datasets.run_length import RunLengthArray
from normsweep.utils.text import format_count, format_list

MAX_BOX_VOXELS = 2**32  # a few bytes of a polygon can cover a whole image
_MAX_LISTED_PRIORITIES = 6


class ClassRegion(NamedTuple):
    value: int
    voxels: NDArray[np.bool_]  # (z, y, x)
    offset: tuple[int, ...] = (0, 0, 0)


@dataclass
class Overlap:
    """The voxels of one mask that have several classes and no priority."""

    voxel_count: int = 0
    pair_counts: Counter[tuple[int, ...]] = field(default_factory=Counter)  # by two values
    class_sizes: Counter[int] = field(default_factory=Counter)


def merge_regions(
    mask: Scan, regions: Iterable[ClassRegion], settings: PackSettings
) -> tuple[NDArray[Any], Overlap | None]:
    """Labels (z, y, x). A voxel gets its class of highest priority, then of fewest voxels."""
    boxes, overlap, total_size = [], Overlap(), 0
    for region in regions:
        if region.value and (box := _crop_region(region)):
            boxes.append((region.value, *box))
            overlap.class_sizes[region.value] += int(np.count_nonzero(box[1]))
            if (total_size := total_size + box[1].size) > MAX_BOX_VOXELS:
                raise InputError(
                    "The bounding boxes of the segments of these masks hold over "
                    f"{MAX_BOX_VOXELS:,} voxels. Keep fewer with --segment NAME.",
                    mask.path,
                )
    sizes, options, shape = overlap.class_sizes, settings.options, mask.header.shape
    ranks = {value: _find_rank(value, settings) for value in sizes}
    kept = (options.kept_labels or sizes.keys()) - {options.ignore_label}
    unranked = {value for value in sizes if value in kept and ranks[value] == math.inf}
    boxes.sort(key=lambda box: (box[0] not in kept, ranks[box[0]], sizes[box[0]], box[0]))
    merged = np.zeros(shape, np.uint8 if all(0 < value < 256 for value in sizes) else np.int32)
    is_contested = np.zeros(shape, bool)  # untouched pages use no memory
    for value, window, voxels in boxes:
        target = merged[window]
        is_taken = voxels & (target != 0)
        if value in unranked and is_taken.any():
            for rival, count in RunLengthArray.from_array(target[is_taken]).count_values().items():
                if rival != value and rival in unranked:
                    overlap.pair_counts[tuple(sorted((rival, value)))] += count
                    is_contested[window] |= is_taken & (target == rival)
        np.copyto(target, value, where=voxels ^ is_taken)
    if not overlap.pair_counts:
        return merged, None
    overlap.voxel_count = int(np.count_nonzero(is_contested))
    return merged, overlap


def report_overlaps(
    overlaps: Sequence[tuple[str, Overlap]], settings: PackSettings, diagnostics: ImportDiagnostics
) -> None:
    """One error for the data set. Each overlap comes with the path of its mask."""
    names = {value: name for name, value in reversed(list(settings.segment_values.items()))}

    def get_name(value: int) -> str:
        return names.get(value) or format_label(value)

    def format_pairs(counts: Counter[tuple[int, ...]]) -> str:
        pairs = [f"{' and '.join(map(get_name, p))} ({n:,})" for p, n in counts.most_common()]
        return format_list(pairs)

    pair_counts: Counter[tuple[int, ...]] = Counter()
    sizes: Counter[int] = Counter()
    for _, overlap in overlaps:
        pair_counts.update(overlap.pair_counts)
        sizes.update(overlap.class_sizes)
    values = sorted({value for pair in pair_counts for value in pair}, key=lambda v: (sizes[v], v))
    entries = list(map(get_name, values)) if len(values) <= _MAX_LISTED_PRIORITIES else ["*"]
    voxels = format_count(sum(overlap.voxel_count for _, overlap in overlaps), "voxel")
    hint = " ".join(f"--priority {shlex.quote(entry)}" for entry in entries)
    message = (
        f"Segments overlap in {voxels}, and a voxel has one class: {format_pairs(pair_counts)}. "
        f"To give such a voxel to the smaller class, add {hint} (the first has priority)."
    )
    if kept := [name for name, n in settings.segment_values.items() if n and name != VOID_SEGMENT]:
        message += f" Or keep only some with --segment NAME, of {format_list(kept, 20)}."
    for path, overlap in overlaps:
        diagnostics.add_error(message, f"{path}: {format_pairs(overlap.pair_counts)}")


def _find_rank(value: int, settings: PackSettings) -> float:
    """The index of the `priority` entry that matches the class, or infinity."""
    if not (entries := list(map(normalize_name, settings.options.priority))):
        return math.inf
    names = [name for name, each in settings.segment_values.items() if each == value]
    entry = find_pattern([*names, format_label(value)], entries)
    return math.inf if entry is None else entries.index(entry)


def _crop_region(region: ClassRegion) -> tuple[tuple[slice, ...], NDArray[np.bool_]] | None:
    """Its window in the grid and its voxels there, so that 100 organs need no 100 volumes."""
    if (box := find_bounding_box(region.voxels)) is None:
        return None
    window = tuple(slice(s.start + n, s.stop + n) for s, n in zip(box, region.offset, strict=True))
    return window, region.voxels[box].copy()


def find_bounding_box(voxels: NDArray[Any]) -> tuple[slice, ...] | None:
    """Of the nonzero values in (z, y, x)."""
    rows = voxels.any(axis=2)
    z, y = np.flatnonzero(rows.any(axis=1)), np.flatnonzero(rows.any(axis=0))
    if not z.size:
        return None
    x = np.flatnonzero(voxels[z[0] : z[-1] + 1, y[0] : y[-1] + 1].any(axis=(0, 1)))
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in (z, y, x))
