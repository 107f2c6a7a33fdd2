"""Classifying scans as images or masks, and joining them into pairs."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.dataset_json import DatasetJson
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.listing import FileListing, SourceFile, split_scan_path
from normsweep.datasets.importing.mask_group import MaskGroup, MaskMember
from normsweep.datasets.importing.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    ScanName,
    find_common_affixes,
    get_common_depth,
    has_mask_word,
)
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.path_pattern import PathPattern
from normsweep.datasets.importing.pattern_hints import (
    PathGroup,
    format_hints,
    suggest_selection,
    suggest_union,
)
from normsweep.datasets.readers.arrays import ArrayScan, list_arrays
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.raster import RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list

_NO_IMAGE_ERROR = (
    "These masks have no image. Add the image, --exclude the subject, or give --images and "
    "--masks path patterns with {subject}, {case} or {slice} for the ids that they share."
)
UNSELECTED_MASK = "mask of an image not chosen"
UNSELECTED_BY_MASKS = "mask outside --masks"
MAX_CANDIDATES = 32
_CHANNEL_PATTERN = re.compile(r"(.+)_(\d{4})")
Candidates = dict[Scan, list[ScanPair]]  # the images that each mask may belong to
_IMAGE_KEY = re.compile(rf"(.*/)?({IMAGE_WORDS}|data|x|ct|mri?)", re.I)
_MASK_KEY = re.compile(rf"(.*/)?({MASK_WORDS}|targets?|y)", re.I)


class PairingError(InputError):
    """An error that a corrected draft manifest resolves."""


class NameParser:
    def __init__(self, listing: FileListing) -> None:
        self._top_depth = listing.has_top_directory
        names = [scan.name for scan in listing.scans] + [file.name for file in listing.arrays]
        self._common_depth = get_common_depth([n.split("/")[self._top_depth : -1] for n in names])

    def parse_scan(self, scan: Scan | SourceFile, stem: str | None = None) -> ScanName:
        directories, scan_stem = split_scan_path(scan, self._top_depth)
        return ScanName.from_path(directories, stem or scan_stem, self._common_depth)

    def parse_common_path(self, scans: Sequence[Scan]) -> ScanName:
        """Each component keeps only the text that it has in all of `scans`."""
        paths = [split_scan_path(scan, self._top_depth) for scan in scans]
        levels = [*zip(*(names for names, _ in paths), strict=False), [stem for _, stem in paths]]
        affixes = map(find_common_affixes, levels)
        *directories, stem = ((a.rstrip(" _.-") + b).strip(" _.-") for a, b in affixes)
        return ScanName.from_path(directories, stem, self._common_depth)


@dataclass
class ScanInventory:
    """A listing's scans by role. An image that came with its mask has it already."""

    parser: NameParser
    images: list[ScanPair] = field(default_factory=list)
    masks: list[tuple[Scan, ScanName]] = field(default_factory=list)
    unmatched: list[tuple[str, DataError]] = field(default_factory=list)  # by file name
    unselected: list[ScanPair] = field(default_factory=list)  # by --images, with their masks
    is_channel_layout: bool = False  # set by `join_channels`
    channel_names: tuple[str, ...] = ()  # from a path pattern or a manifest
    has_unnamed_masks: bool = False  # in SOURCE, so that `predict` would take them for images
    has_mask_option: bool = False  # --masks selected `masks`
    unassigned: Candidates = field(default_factory=dict)  # masks without a single image
    # Pairs whose masks are only a proposal for the draft manifest.
    unconfirmed: dict[ScanPair, PairingError] = field(default_factory=dict)
    dataset_json: DatasetJson = field(default_factory=DatasetJson)

    @property
    def all_images(self) -> list[ScanPair]:
        return [*self.images, *self.unselected]


def classify_scans(
    listing: FileListing,
    options: ImportOptions,
    diagnostics: ImportDiagnostics,
    *,
    needs_images: bool = True,
    needs_masks: bool = True,
    other_masks: Sequence[tuple[Scan, ScanName]] = (),
) -> ScanInventory:
    inventory = ScanInventory(parser := NameParser(listing))

    def is_selected(file_name: str) -> bool:
        return not (options.images and needs_images) or bool(options.images.search(file_name))

    inventory.unmatched = [(name, error) for name, error in listing.unreadable if is_selected(name)]
    named = [(scan, parser.parse_scan(scan)) for scan in listing.scans]
    image_keys = {n.key for _, n in named if not (n.in_mask_directory or n.has_mask_word)}
    mask_stems = {name.stem for _, name in named if name.in_mask_directory}
    mask_stems |= {name.stem for _, name in other_masks}

    references = {uid for scan, _ in [*named, *other_masks] for uid in scan.referenced_uids}
    annotation_directories = {scan.path.parent for scan, _ in named if scan.referenced_path}
    referenced_names = {
        re.split(r"[/\\]", scan.referenced_path)[-1]
        for scan, _ in [*named, *other_masks]
        if scan.referenced_path
    }

    def is_mask(file: Scan | SourceFile, name: ScanName) -> bool:
        if not needs_images or (isinstance(file, Scan) and file.is_annotation):
            return True
        if references and isinstance(file, Scan) and file.uids & references:
            return False
        if file.path.name in referenced_names and file.path.parent in annotation_directories:
            return False
        # Mask words count only where a path pattern does not spell them out.
        if isinstance(options.images, PathPattern) and (match := options.images.search(file.name)):
            texts = [*match.fields.values(), *match.wildcards] if not options.masks else []
            if not has_mask_word("/".join([match.fields.get("channel", ""), *texts])):
                return False
        if name.in_mask_directory:
            return True
        # images/seg_1.png is an image if there is a masks/seg_1.png.
        return name.has_mask_word and (name.key in image_keys or name.stem not in mask_stems)

    for scan, name in named:
        if is_mask(scan, name):
            inventory.masks.append((scan, name))
        else:
            inventory.images.append(ScanPair([scan], name))
    for file in listing.arrays:
        name = parser.parse_scan(file)
        try:
            if (shapes := list_arrays(file.path)) is None:
                diagnostics.skipped["normsweep store"].append(file.name)
                continue
            mask_file = is_mask(file, name) and (len(shapes) == 1 or not needs_images)
            image, mask = open_array_file(
                file, shapes, options, needs_image=not mask_file, needs_mask=needs_masks
            )
        except DataError as error:
            if is_mask(file, name) or is_selected(file.name):
                inventory.unmatched.append((file.name, error))
            continue
        if image:
            inventory.images.append(ScanPair([image], name, mask))
        elif mask:
            inventory.masks.append((mask, name))
    inventory.unselected = [pair for pair in inventory.images if not is_selected(pair.image.name)]
    inventory.images = [pair for pair in inventory.images if is_selected(pair.image.name)]
    return inventory


def remove_json_errors(inventory: ScanInventory) -> list[str]:
    """For a source whose annotations are not needed. Returns the names of those files."""
    names = [name for name, _ in inventory.unmatched if name.lower().endswith(".json")]
    inventory.unmatched = [e for e in inventory.unmatched if not e[0].lower().endswith(".json")]
    return names


def report_unselected(inventory: ScanInventory, diagnostics: ImportDiagnostics) -> None:
    names = [pair.image.name for pair in inventory.unselected]
    diagnostics.skipped["image not chosen by --images"] += names


def has_channel_files(inventory: ScanInventory) -> bool:
    """nnU-Net's layout: case_0000 and case_0001 are the channels of `case`."""
    stems = {pair.name.stem for pair in inventory.all_images if not pair.mask}
    mask_stems = {name.stem for _, name in inventory.masks}
    return not stems & mask_stems and any(f"{stem}_0000" in stems for stem in mask_stems)


def join_channels(inventory: ScanInventory, *, is_filtered: bool) -> None:
    """If `is_filtered` by --images, a channel may be missing on purpose."""
    inventory.is_channel_layout = True
    for images in (inventory.images, inventory.unselected):
        joined: dict[tuple[object, str], ScanPair] = {}
        for pair in images:
            if not (match := _CHANNEL_PATTERN.fullmatch(pair.name.stem)):
                joined[pair.image.path, ""] = pair
                continue
            case = ScanPair([], inventory.parser.parse_scan(pair.image, match[1]))
            case = joined.setdefault((pair.image.path.parent, match[1]), case)
            if int(match[2]) != len(case.images) and not is_filtered:
                message = "A channel is missing. Number a case's files _0000, _0001 and so on."
                case.error = InputError(message, f"before {pair.image.path}")
            case.images.append(pair.image)
        images[:] = joined.values()


def split_series(inventory: ScanInventory) -> None:
    """If raster masks are named after DICOM files, each of those files is an image."""
    stems = {name.key[-1:] for mask, name in inventory.masks if isinstance(mask, RasterScan)}

    def split_pair(pair: ScanPair) -> list[ScanPair]:
        slices = pair.image.split_frames() if stems and isinstance(pair.image, DicomScan) else []
        singles = [ScanPair([each], inventory.parser.parse_scan(each)) for each in slices]
        is_one_per_file = len({each.path for each in slices}) == len(slices)
        return singles if is_one_per_file and {s.name.key[-1:] for s in singles} & stems else [pair]

    inventory.images = [each for pair in inventory.images for each in split_pair(pair)]
    inventory.unselected = [each for pair in inventory.unselected for each in split_pair(pair)]


def join_images(inventory: ScanInventory, scans: Sequence[Scan]) -> ScanPair:
    """One channel for each scan. The pair's name is what their paths have in common."""
    if len(scans) == 1:
        return ScanPair(list(scans), inventory.parser.parse_scan(scans[0]))
    return ScanPair(list(scans), inventory.parser.parse_common_path(scans))


def attach_masks(pair: ScanPair, members: Sequence[MaskMember]) -> None:
    try:
        members = [member._replace(scan=member.scan.bind_image(pair.image)) for member in members]
    except DataError as error:
        pair.error = pair.error or error
    first, label = members[0]
    is_plain = len(members) == 1 and label is None
    pair.mask = first if is_plain else MaskGroup(first.path, first.name, tuple(members))


def assign_masks(
    inventory: ScanInventory, candidates: Candidates, diagnostics: ImportDiagnostics
) -> dict[ScanPair, list[Scan]]:
    """The masks of each image. One that has no single selected candidate is reported."""
    unselected, assigned = set(inventory.unselected), []
    for mask, _ in inventory.masks:
        # The limit keeps the error and the draft linear if every mask fits every image.
        matches = list(islice((p for p in candidates[mask] if p not in unselected), MAX_CANDIDATES))
        if len(matches) == 1:
            assigned.append((matches[0], mask))
        elif candidates[mask] and not matches:
            diagnostics.skipped[UNSELECTED_MASK].append(mask.name)
        else:
            inventory.unassigned[mask] = matches
    names = dict(inventory.masks)
    paths = {mask: [p.image.name for p in pairs] for mask, pairs in inventory.unassigned.items()}
    message = _describe_several_images([(names[m], group) for m, group in paths.items() if group])
    for mask, group in paths.items():
        details = format_list(group, 5) or mask.referenced_path
        instance = f"{mask.path}: {details}" if details else mask.path
        error = PairingError(message if group else _NO_IMAGE_ERROR, instance)
        inventory.unmatched.append((f"{mask.name} {mask.referenced_path or ''}", error))
    return group_values(assigned)


def _describe_several_images(groups: Sequence[PathGroup]) -> str:
    if not groups:
        return ""
    patterns = {
        "choose one": suggest_selection(groups),
        "join them as channels": suggest_union(groups, "{channel}"),
    }
    hints = format_hints("--images", patterns) or " Choose the images with --images REGEX."
    return f"These masks fit several images.{hints}"


def open_array_file(
    file: SourceFile,
    shapes: dict[str, tuple[int, ...]],
    options: ImportOptions,
    *,
    needs_image: bool,
    needs_mask: bool,
) -> tuple[ArrayScan | None, ArrayScan | None]:
    """The image and the mask in a file. One that holds a single array can be either."""
    image = _select_key(shapes, options.image_key, _IMAGE_KEY, excluded=options.mask_key)
    mask = _select_key(shapes, options.mask_key, _MASK_KEY, excluded=image)
    if is_single := len(shapes) == 1:
        if not needs_image:
            image, mask = None, next(iter(shapes))
        elif mask is None and not options.image_key:
            image = next(iter(shapes))
    is_missing = (needs_image and image is None) or (needs_mask and mask is None)
    if is_missing and (not is_single or (image, mask) == (None, None)):
        raise InputError(
            "The image and mask keys of these files are ambiguous. Pass --image-key and "
            "--mask-key.",
            f"{file.path} holds {', '.join(shapes) or 'no array of two or more axes'}",
        )
    image_scan, mask_scan = (
        ArrayScan(file.path, file.name, key, shapes[key]) if is_needed and key is not None else None
        for key, is_needed in ((image, needs_image), (mask, needs_mask))
    )
    return image_scan, mask_scan


def _select_key(
    keys: Collection[str], requested: str | None, pattern: re.Pattern[str], excluded: str | None
) -> str | None:
    if requested:
        return requested.strip("/") if requested.strip("/") in keys else None
    matches = [key for key in keys if pattern.fullmatch(key) and key != excluded]
    return matches[0] if len(matches) == 1 else None
