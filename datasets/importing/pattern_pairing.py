"""Pairing by path patterns: their placeholders give channels, classes, subjects and cases."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.listing import FileListing, SourceFile
from normsweep.datasets.importing.names import ScanName, get_common_depth, natural_sort_key
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import Candidates, NameParser, ScanInventory, join_images
from normsweep.datasets.importing.path_pattern import ID_FIELDS, PathMatch, PathPattern
from normsweep.datasets.importing.subjects import BY_PATH_PATTERN
from normsweep.datasets.importing.time_points import MAX_CHANNELS
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list


def bind_pattern(pattern: PathPattern, listing: FileListing) -> PathPattern:
    """The pattern for `listing`, whose series are split if their files give different ids."""
    depth = get_common_depth([name.split("/")[:-1] for name in listing.names])
    pattern = replace(pattern, common_depth=depth)

    def split_scan(scan: Scan) -> Sequence[Scan]:
        if not isinstance(scan, DicomScan):
            return [scan]
        first, last = (pattern.search(scan.source_names[index]) for index in (0, -1))
        return scan.split_frames() if first and last and first.fields != last.fields else [scan]

    listing.scans = [each for scan in listing.scans for each in split_scan(scan)]
    return pattern


def build_no_match_error(option: str, pattern: PathPattern, names: Sequence[str]) -> DataError:
    nested = PathPattern(f"**/{pattern}")
    hint = f" To match at any depth, pass {option} '{nested}'."
    return DataError(
        f"{option} {pattern} matches no file. The paths are {format_list(names) or 'none'}."
        f"{hint if any(map(nested.search, names)) else ''}"
    )


def join_pattern_channels(inventory: ScanInventory, pattern: PathPattern) -> PathPattern:
    """Join the images that differ only in {channel}. Returns `pattern` with their names."""
    if "channel" not in pattern.fields:
        return pattern
    matches = match_images(inventory.images, pattern)
    channels = {pair: match.fields["channel"].casefold() for pair, match in matches.items()}
    names = [name.casefold() for name in pattern.fields["channel"]]
    names = names or sorted(set(channels.values()), key=natural_sort_key)
    keys = {pair: _get_key(match, ID_FIELDS) for pair, match in matches.items()}
    has_ids = any(name in pattern.fields for name in ID_FIELDS)
    if not has_ids or len({(keys[pair], channels[pair]) for pair in keys}) < len(keys):
        keys = {pair: _get_key(match, ID_FIELDS, None) for pair, match in matches.items()}
    groups = group_values((keys[pair], pair) for pair in keys).values()
    order = {name: index for index, name in enumerate(names)}
    counts = Counter(channels.values())
    complete = "|".join(name for name in names[:MAX_CHANNELS] if counts[name] == len(groups))
    message = (
        "These cases do not have one file for each of the channels "
        f"{format_list(names, MAX_CHANNELS)}. Add the files, --exclude the subject, or list the "
        "channels in --images, as in "
        f"{{channel:{complete or 't1|t2'}}}."
    )
    inventory.images, inventory.channel_names = [], tuple(names)
    for group in groups:
        group.sort(key=lambda pair: order[channels[pair]])
        inventory.images.append(joined := join_images(inventory, [pair.image for pair in group]))
        joined.mask = group[0].mask
        if (actual := [channels[pair] for pair in group]) != names:
            joined.error = InputError(
                message, f"{joined.image.path}: {format_list(actual, MAX_CHANNELS)}"
            )
    return pattern.restrict_channels(names) if len(names) <= MAX_CHANNELS else pattern


def match_fields(
    inventory: ScanInventory, image_pattern: PathPattern, mask_pattern: PathPattern
) -> tuple[Candidates, dict[Scan, PathMatch]]:
    """Pair equal ids. Where those leave several images, each * must match the same text too."""
    shared = image_pattern.list_shared_ids(mask_pattern)
    images = match_images(inventory.images, image_pattern)
    ids = {_get_key(match, shared) for match in images.values()}
    masks = {
        scan: _match_mask(mask_pattern, scan, lambda match: _get_key(match, shared) in ids)
        for scan, _ in inventory.masks
    }
    count = min((len(m.wildcards) for m in (*images.values(), *masks.values())), default=0)
    keys = {_get_key(match, shared, count) for match in images.values()}
    match_count = sum(_get_key(match, shared, count) in keys for match in masks.values())
    if len(ids) == len(images) and 2 * match_count <= len(masks):
        count = 0
    by_key = group_values((_get_key(match, shared, count), pair) for pair, match in images.items())
    return {s: by_key.get(_get_key(m, shared, count), []) for s, m in masks.items()}, masks


def rename_masks(
    inventory: ScanInventory, pattern: PathPattern, parser: NameParser
) -> dict[Scan, PathMatch]:
    """For pairing by name, remove {label} and the directories that only masks have."""
    image_directories = {name for p in inventory.all_images for name in p.image.name.split("/")}
    ignored = set(pattern.pattern.split("/")) - image_directories
    image_stems = {pair.name.key[-1:] for pair in inventory.all_images}

    def parse_name(scan: Scan, match: PathMatch) -> ScanName:
        *directories, file_name = match.unlabelled_path.split("/")
        if len(set(scan.source_names)) > 1 or file_name in ignored:
            file_name = ""
        path = [*(name for name in directories if name not in ignored), f"_{file_name}"]
        return parser.parse_scan(SourceFile(scan.path, "/".join(path)))

    def match_scan(scan: Scan) -> PathMatch:
        return _match_mask(pattern, scan, lambda m: parse_name(scan, m).key[-1:] in image_stems)

    matches = {scan: match_scan(scan) for scan, _ in inventory.masks}
    inventory.masks = [(scan, parse_name(scan, match)) for scan, match in matches.items()]
    return matches


def assign_pattern_ids(matches: Mapping[ScanPair, PathMatch]) -> None:
    for pair, match in matches.items():
        pair.case = match.fields.get("case", pair.case)
        if subject := match.fields.get("subject"):
            pair.subject, pair.subject_source = subject, BY_PATH_PATTERN


def match_images(pairs: Sequence[ScanPair], pattern: PathPattern) -> dict[ScanPair, PathMatch]:
    return {pair: match for pair in pairs if (match := pattern.search(pair.image.name))}


def check_subject_field(pairs: Sequence[ScanPair], pattern: PathPattern) -> None:
    """In p1_2021_01, the {subject} of {subject}_{case} is p1 or p1_2021."""
    longest, shortest = (
        [match.fields.get("subject", "") for match in matches if match]
        for is_lazy in (False, True)
        for matches in [[pattern.search(pair.image.name, is_lazy=is_lazy) for pair in pairs]]
    )
    shorter = [
        text if text == minimum else re.sub(r"[\W_]+[^\W_]+$", "", text)
        for text, minimum in zip(longest, shortest, strict=True)
    ]
    for subjects in (shortest, shorter):
        if not len(set(longest)) > len(set(subjects)) > 1:
            continue
        first, second = next((a, b) for a, b in zip(subjects, longest, strict=True) if a != b)
        shape = re.sub(r"[^\W_]+", "*", second)
        raise DataError(
            f"The {{subject}} of --images {pattern} is ambiguous: it may be {first} or {second}. "
            f"For {second}, write {{subject:{shape}}}. For {first}, pass --subject REGEX, or "
            "spell out the fields after it, as in {subject}_{case:*_*}."
        )


def _get_key(match: PathMatch, fields: Sequence[str], wildcard_count: int | None = 0) -> Hashable:
    ids = (match.fields.get(name, "") for name in fields)
    # 7.png and 007.png are the same slice.
    values = tuple(v.lstrip("0") if f == "slice" else v for f, v in zip(fields, ids, strict=True))
    return values, match.wildcards[:wildcard_count]


def _match_mask(
    pattern: PathPattern, mask: Scan, has_image: Callable[[PathMatch], bool]
) -> PathMatch:
    """In la_01_left_kidney, {label} takes the shortest text that leaves the id of an image."""
    match = first = pattern.search(mask.name)
    assert first
    while match and "label" in match.fields and not (has_image(match) or pattern.fields["label"]):
        length = len(match.fields["label"]) + 1
        match = pattern.search(mask.name, min_label_length=length)
        if match and len(match.fields["label"]) < length:  # only its extension was added
            match = None
    return match or first
