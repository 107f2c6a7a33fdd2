"""Recognising masks by their pixels, where no word in their path marks them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.names import WORD, mask_other_words
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import UNSELECTED_BY_MASKS, ScanInventory
from normsweep.datasets.importing.pattern_hints import suggest_masks
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list

_MAX_PROBED_FILES, _MAX_GROUPS = 8, 32
_FEW_VALUES, _MAX_VALUES = 8, 255
_MIN_FLAT_FRACTION = 0.8  # of foreground pixels that equal their neighbour, if values are many


def find_masks(pairs: Sequence[ScanPair], *, may_be_empty: bool = True) -> set[ScanPair]:
    """The images that look like masks, by a sample of each group of similar paths."""
    patterns = {pair: _get_name_pattern(pair) for pair in pairs}
    # Rare words are ids too. Without them few groups remain, so few files are read.
    counts = Counter(word for text in patterns.values() for word in set(WORD.findall(text)))
    common = {word for word, count in counts.items() if count * _MAX_GROUPS >= len(pairs)}
    groups = group_values((mask_other_words(t, common), p) for p, t in patterns.items()).values()
    masks = (g for g in groups if _are_masks([p.image for p in g], may_be_empty=may_be_empty))
    return {pair for group in masks for pair in group}


def detect_masks(
    inventory: ScanInventory, diagnostics: ImportDiagnostics, certain: Collection[ScanPair] = ()
) -> None:
    """Reclassify the images that look like masks, as s1_DE_manual does, except `certain` ones."""
    pairs = inventory.all_images
    if any(pair.mask for pair in pairs):
        return
    masks = find_masks([pair for pair in pairs if pair not in certain])
    if not 0 < len(masks) < len(pairs):
        return
    inventory.images = [pair for pair in inventory.images if pair not in masks]
    inventory.unselected = [pair for pair in inventory.unselected if pair not in masks]
    names = [pair.image.name for pair in pairs if pair in masks]
    if inventory.has_mask_option:
        diagnostics.skipped[UNSELECTED_BY_MASKS] += names
    else:
        inventory.masks += [(pair.image, pair.name) for pair in pairs if pair in masks]
        note = f"Files that hold only a few values are taken for masks: {format_list(names)}."
        diagnostics.notes.append(note)


def check_channels(inventory: ScanInventory) -> None:
    """{channel} may match a second set of labels, which would leak into the input."""
    complete = [pair.images for pair in inventory.images if not pair.error]
    channels = dict(zip(inventory.channel_names, zip(*complete, strict=True), strict=False))
    masks = [name for name, scans in channels.items() if _are_masks(scans)]
    if images := masks and [name for name in channels if name not in masks]:
        raise DataError(
            f"{{channel}} matches what looks like masks, such as {channels[masks[0]][0].path}. "
            f"List the channels in --images, as in {{channel:{'|'.join(images)}}}."
        )


def check_unpaired_images(
    pairs: Sequence[ScanPair], options: ImportOptions, diagnostics: ImportDiagnostics
) -> None:
    """Report a set of images without masks that may be the true labels."""
    labelled = [pair for pair in pairs if pair.mask]
    if options.masks or options.images or len(labelled) in (0, len(pairs)):
        return
    patterns = {_get_name_pattern(pair) for pair in labelled}
    directories = {pair.image.path.parent for pair in labelled}
    # By name pattern, or by top directory and by file name if its directory has no labelled image.
    groups: dict[str, list[Scan]] = {}
    for pair in pairs:
        if (pattern := _get_name_pattern(pair)) not in patterns:
            top, file_name = pattern.partition("/")[0], pattern.rpartition("/")[2]
            is_separate = pair.image.path.parent not in directories
            for key in (f"/{file_name}", f"{top}/") if is_separate else (pattern,):
                groups.setdefault(key, []).append(pair.image)
    large = [group for group in groups.values() if 2 * len(group) >= len(labelled)]
    reported: set[Scan] = set()
    for group in large[: 2 * _MAX_PROBED_FILES]:
        if reported.isdisjoint(group) and _are_masks(group):
            if _are_masks([pair.image for pair in labelled]):
                return
            reported.update(group)
            masks = [name for pair in labelled if pair.mask for name in pair.mask.source_names]
            images, names = [pair.image.name for pair in labelled], [scan.name for scan in group]
            message = (
                "These files look like masks, but their paths have no mask word. If they are the "
                f"labels, {suggest_masks(names, [*images, *masks])}. If the labels are files such "
                f"as {masks[0]}, {suggest_masks(masks, [*images, *names])}."
            )
            diagnostics.untruncated.add(message)  # keeps its remedies apart from another group's
            diagnostics.add_error(message, format_list([str(scan.path) for scan in group]))


def _are_masks(scans: Sequence[Scan], *, may_be_empty: bool = True) -> bool:
    """By the first of a sample that is not constant. `may_be_empty` accepts only zeros too."""
    is_empty = False
    for scan in scans[:: -(-len(scans) // _MAX_PROBED_FILES)]:
        with suppress(DataError):  # reported only if the file is imported
            if isinstance(scan, DicomScan) or scan.header.channels > 4:
                return False
            pixels = scan.load_pixels()
            if pixels.min() == pixels.max():
                is_empty = not pixels.any()
                continue
            # Most images show their many values in a few of their pixels.
            if len(np.unique(pixels.flat[::97])) > _MAX_VALUES:
                return False
            values, counts = np.unique(pixels, return_counts=True)
            is_flat = (pixels[..., 1:] == pixels[..., :-1])[
                pixels[..., 1:] != values[counts.argmax()]
            ]
            return len(values) <= _FEW_VALUES or bool(
                len(values) <= _MAX_VALUES and is_flat.mean() > _MIN_FLAT_FRACTION
            )
    return is_empty and may_be_empty


def _get_name_pattern(pair: ScanPair) -> str:
    return re.sub(r"\d+", "0", pair.image.name)
