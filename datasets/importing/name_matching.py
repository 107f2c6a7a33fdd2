"""Finding the images that a mask may belong to, from its references and its name."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from urllib.parse import unquote

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.alignment import find_alignment
from normsweep.datasets.importing.names import (
    SEPARATOR,
    ScanName,
    find_common_affixes,
    get_split,
    get_stem,
    has_mask_word,
    normalize_id,
)
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import MAX_CANDIDATES, Candidates, ScanInventory
from normsweep.datasets.importing.path_index import PathIndex, normalize_path
from normsweep.datasets.importing.reference_scope import ReferenceScope
from normsweep.datasets.importing.subject_names import list_scan_words, strip_hashes
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError

PairKey = tuple[str, ...]
_BOUNDARY = re.compile(f"{SEPARATOR}+")
_SIDE = re.compile(r"(?<![^\W_])(?:left|right|o[ds])(?![^\W_])")
# The numbers of t1 and rater1 are no ids, so they stay with their words.
_AFFIX_TOKEN = r"t[12](?!\d)|(?:rater|reader|observer|annotator|expert)[ _-]?\d+|\d+|[^\W\d_]+|."


def match_references(inventory: ScanInventory) -> Candidates:
    """The images that annotations refer to by UID or by path."""
    annotations = [s for s, _ in inventory.masks if s.referenced_uids or s.referenced_path]
    images = inventory.all_images if annotations else []
    by_uid = group_values((uid, pair) for pair in images for s in pair.images for uid in s.uids)
    entries = [(scan.name, pair) for pair in images for scan in pair.images]
    by_path, scope = PathIndex(entries), ReferenceScope(annotations, images)
    entry_counts = Counter(mask.path for mask in annotations)
    candidates = {}
    for mask in annotations:
        matches = next(filter(None, map(by_uid.get, mask.referenced_uids)), [])
        if path := mask.referenced_path and normalize_path(mask.referenced_path):
            matches = by_path.find_exact(posixpath.join(posixpath.dirname(mask.name), path))
            # The image may have been moved or converted since it was annotated.
            name = posixpath.basename(path)
            for spelling in (path, name, unquote(name), get_stem(name)):
                matches = matches or scope.select_images(mask, by_path.find_similar(spelling))
        # A file that annotates one image may have been renamed with it.
        if matches or mask.referenced_uids or entry_counts[mask.path] > 1:
            candidates[mask] = list(dict.fromkeys(matches))
    return candidates


def list_certain_images(inventory: ScanInventory, known: Candidates) -> list[ScanPair]:
    """For each mask whose reference or key gives exactly one image, that image."""
    index = _KeyIndex(inventory, [name.key for _, name in inventory.masks])
    matches = (known[s] if s in known else index.find_images(name) for s, name in inventory.masks)
    return [pairs[0] for pairs in matches if len(pairs) == 1]


def match_names(inventory: ScanInventory, known: Candidates) -> Candidates:
    """The candidates of the masks that `known` lacks, by the first rule that gives any.

    Unselected images are matched too, so that their masks are not assigned to other images.
    """
    masks = {scan: name for scan, name in inventory.masks if scan not in known}
    index = _KeyIndex(inventory, [name.key for name in masks.values()])
    candidates = {scan: index.find_images(name) for scan, name in masks.items()}
    if len(masks) > 1 and not any(candidates.values()):
        marks = _list_mask_directories(list(masks.values()), inventory.all_images)
        inventory.masks = [(s, name.remove_directories(marks)) for s, name in inventory.masks]
        masks = {scan: name.remove_directories(marks) for scan, name in masks.items()}
        candidates = {scan: index.find_images(name) for scan, name in masks.items()}
    if unmatched := {scan: name for scan, name in masks.items() if not candidates[scan]}:
        taken = {pair for pairs in (*known.values(), *candidates.values()) for pair in pairs}
        candidates |= _match_suffixes(inventory, index, unmatched, taken)
        candidates |= _match_directories(inventory, known | candidates)
    for mask, matches in candidates.items():
        if len(matches) > 1 and all(pair.tags for pair in matches):
            candidates[mask] = [p for p in matches if _is_aligned(mask, p.image)] or matches
    return candidates


def match_ids(inventory: ScanInventory, known: Candidates) -> Candidates:
    """Pair paths that hold the same ids, in a layout whose names the other rules do not pair.

    That pairs 21_training with 21_manual1, but also cat_1 with dog_1, so it needs confirmation.
    """
    masks = {s: name for s, name in inventory.masks if not (known[s] or s.referenced_uids)}
    if not masks or 2 * len(masks) < len(inventory.masks):
        return {}
    taken = {pair for pairs in known.values() for pair in pairs}
    images = {pair.image: pair for pair in inventory.all_images if not (pair.mask or pair in taken)}
    sides = {pair.image: pair.name for pair in inventory.all_images}, dict(inventory.masks)
    # A directory that holds all files of one side, and none of the other, is no id.
    directories = [[set(name.directory_key) for name in side.values()] or [set()] for side in sides]
    constant = set().union(
        *(set.intersection(*a).difference(*b) for a, b in (directories, directories[::-1]))
    )
    results = []
    for get_stems in (_get_stems, _strip_affixes):
        fields = [_list_fields(side, get_stems(side), constant) for side in sides]
        image_ids, mask_ids = _extract_ids(fields)
        by_id = group_values((image_ids[scan], pair) for scan, pair in images.items())
        # A shorter id lacks a field that no image has.
        ((length, _),) = Counter(len(mask_ids[mask]) for mask in masks).most_common(1)
        results.append(
            {
                mask: matches
                for mask, name in masks.items()
                if len(mask_ids[mask]) == length > 0
                and 0 < len(matches := by_id.get(mask_ids[mask], [])) < MAX_CANDIDATES
                and not any(_has_path_conflict(pair.name, name) for pair in matches)
            }
        )
    return max(results, key=lambda result: (len(result), -sum(map(len, result.values()))))


class _KeyIndex:
    """Images by their key or, failing that, by a key with more or fewer directories."""

    def __init__(self, inventory: ScanInventory, keys: Sequence[PairKey]) -> None:
        images, mask_keys = inventory.all_images, set(keys)
        self._unselected = set(inventory.unselected)
        self._by_key = group_values((pair.name.key, pair) for pair in images)
        needs_subkeys = self._unselected or not mask_keys <= self._by_key.keys()
        unpaired = [pair for pair in images if needs_subkeys and pair.name.key not in mask_keys]
        self._by_subkey = group_values((k, p) for p in unpaired for k in _list_subkeys(p.name.key))

    def find_images(self, name: ScanName) -> list[ScanPair]:
        matches = self.find_by_key(name.key)
        if matches and not name.stem and self._unselected.issuperset(matches):
            return self._by_subkey.get(name.key) or matches  # p1/mask.nii suits any image in p1
        return matches

    def find_by_key(self, key: PairKey) -> list[ScanPair]:
        unique_key = tuple(dict.fromkeys(key))  # p1/p1_seg.nii
        lookups = self._by_key.get(key), self._by_subkey.get(key), self._by_subkey.get(unique_key)
        matches = next(filter(None, lookups), None)
        return matches or next(filter(None, map(self._by_key.get, _list_subkeys(key))), [])


def _list_mask_directories(masks: Sequence[ScanName], images: Sequence[ScanPair]) -> set[str]:
    """Those that hold all masks and no image, as drawn/ beside frames/, unless they conflict."""
    image_keys = {key for pair in images for key in pair.name.directory_key}
    keys = set.intersection(*(set(name.directory_key) for name in masks))
    keys -= {part for pair in images for part in pair.name.key}
    return {
        key
        for key in keys
        if not (get_split(key) or any(_has_conflicting_words(key, other) for other in image_keys))
    }


def _match_suffixes(
    inventory: ScanInventory, index: _KeyIndex, masks: Mapping[Scan, ScanName], taken: set[ScanPair]
) -> Candidates:
    """Pair s1_DE_manual with s1_DE and, failing that, p1_seg with p1_t1."""
    splits = [(p, *split) for p in inventory.all_images for split in _split_stem(p.name)]
    image_suffixes = {_mask_digits(suffix) for pair, _, suffix in splits if pair in taken}
    by_prefix = group_values(
        ((*directories, prefix), pair)
        for pair, prefix, suffix in splits
        if not (pair in taken or suffix.isdecimal())
        for directories in _list_prefixes(pair.name.directory_key)
    )
    candidates = {}
    for mask, name in masks.items():
        for prefix, suffix in _split_stem(name):
            matches = index.find_by_key((*name.directory_key, prefix))
            if matches := [pair for pair in matches if prefix in pair.name.key[-2:]]:
                # The image of case1_2_mask is case1_2, even if it is missing. Not so case1_mask_2.
                is_id = suffix.isdecimal() or _mask_digits(suffix) in image_suffixes
                is_id = is_id and not has_mask_word(name.stem.casefold().rpartition(suffix)[0])
                if not (is_id or any(_has_conflict(pair.name, name) for pair in matches)):
                    candidates[mask] = matches
                break
        if mask not in candidates and name.stem and name.key in by_prefix:
            candidates[mask] = by_prefix[name.key]
    return candidates


def _match_directories(inventory: ScanInventory, known: Candidates) -> Candidates:
    """Pair the only mask of a directory with its images, and any masks with its only image."""
    images = group_values(
        (prefix, pair)
        for pair in inventory.all_images
        for prefix in _list_prefixes(pair.name.directory_key)
    )
    masks = Counter(p for _, name in inventory.masks for p in _list_prefixes(name.directory_key))
    unselected = set(inventory.unselected)
    selected = {key: [p for p in pairs if p not in unselected] for key, pairs in images.items()}
    candidates, unchecked = {}, {}
    for mask, name in inventory.masks:
        if known[mask] or mask.referenced_uids or mask.referenced_path or not images:
            continue
        key = next(prefix for prefix in _list_prefixes(name.directory_key) if prefix in images)
        matches = images[key]
        if masks[key] > 1 and len(matches) > 1:
            # Without a directory of their own, the selected image and the masks are unrelated.
            matches = selected[key] if key and len(selected[key]) == 1 else []
        if key != name.directory_key:  # p1/rois/liver.nii suits p1/ct.nii, but not p2/ct.nii
            matches = [pair for pair in matches if pair.name.directory_key == key]
        # `_match_suffixes` has rejected an image whose name the mask's extends.
        prefixes = {(prefix,) for prefix, _ in _split_stem(name)}
        matches = [p for p in matches if not (p.name.stem and p.name.key[-1:] in prefixes)]
        unchecked[mask] = matches
        if matches := [pair for pair in matches if not _has_conflict(pair.name, name)]:
            candidates[mask] = matches
    # Beside liver.nii, vertebrae_T1.nii names a structure, and no sequence.
    paired = {pairs[0] for pairs in candidates.values() if len(pairs) == 1}
    return candidates | {m: p for m, p in unchecked.items() if len(p) == 1 and p[0] in paired}


def _has_path_conflict(image: ScanName, mask: ScanName) -> bool:
    """In the stems, the splits, or the directories that only one has, unless they are numbered."""
    first, second = set(image.directory_key), set(mask.directory_key)
    texts = (
        " ".join(re.sub(r"^\d+\. ", "", key) for key in sorted(keys))
        for keys in (first - second, second - first)
    )
    splits = {image.split, mask.split} - {None}
    return len(splits) > 1 or _has_conflict(image, mask) or _has_conflicting_words(*texts)


def _has_conflict(image: ScanName, mask: ScanName) -> bool:
    return _has_conflicting_words(*(name.key[-1] if name.stem else "" for name in (image, mask)))


def _has_conflicting_words(*texts: str) -> bool:
    """Whether two names show two scans, as frame01 and frame02 or ED and ES do."""
    first, second = (
        group_values(
            (word, int(number)) for word, number in re.findall(r"([^\W\d_]*)[\W_]*(\d{1,30})", text)
        )
        for text in map(strip_hashes, texts)
    )
    if any(
        a != b
        for word in first.keys() & second.keys()
        for a, b in zip(first[word], second[word], strict=False)
    ):
        return True
    words = ([set(find(text)) for text in texts] for find in (list_scan_words, _SIDE.findall))
    return any(not (a <= b or b <= a) for a, b in words)


def _get_stems(names: Mapping[Scan, ScanName]) -> dict[Scan, str]:
    return {scan: name.stem.casefold() for scan, name in names.items()}


def _strip_affixes(names: Mapping[Scan, ScanName]) -> dict[Scan, str]:
    """Each stem without the text that all stems of its directory share."""
    stripped: dict[Scan, str] = {}
    for entries in group_values((e[0].path.parent, e) for e in _get_stems(names).items()).values():
        prefix, suffix = find_common_affixes([stem for _, stem in entries], _AFFIX_TOKEN)
        stripped |= {scan: stem.removeprefix(prefix).removesuffix(suffix) for scan, stem in entries}
    return stripped


def _list_fields(
    names: Mapping[Scan, ScanName], stems: Mapping[Scan, str], ignored: Collection[str]
) -> dict[Scan, PairKey]:
    """Each path's directories except `ignored` ones, and the separated parts of its stem."""
    keys = {scan: name.remove_directories(ignored).directory_key for scan, name in names.items()}
    return {s: tuple(map(normalize_id, (*keys[s], *_BOUNDARY.split(stems[s])))) for s in names}


def _extract_ids(sides: Sequence[Mapping[Scan, PairKey]]) -> list[dict[Scan, PairKey]]:
    """Keep the fields that occur on both sides, with any digits. A repeated word counts once."""
    first, second = ({_mask_digits(f) for key in side.values() for f in key if f} for side in sides)
    shared = first & second
    return [
        {
            scan: tuple(
                field
                for index, field in enumerate(key)
                if _mask_digits(field) in shared and (field.isdecimal() or field not in key[:index])
            )
            for scan, key in side.items()
        }
        for side in sides
    ]


def _split_stem(name: ScanName) -> list[tuple[str, str]]:
    """The text before and after each separator, with the longest prefix first."""
    stem = name.key[-1] if name.stem else ""
    splits = [
        (stem[: m.start() + (m[0][0] in ")]")], stem[m.end() :]) for m in _BOUNDARY.finditer(stem)
    ]
    return [(prefix, suffix) for prefix, suffix in reversed(splits) if prefix and suffix]


def _mask_digits(text: str) -> str:
    return re.sub(r"\d+", "0", text)


def _list_prefixes(key: PairKey) -> list[PairKey]:
    return [key[:length] for length in range(len(key), -1, -1)]


def _list_subkeys(key: PairKey) -> Iterator[PairKey]:
    """The key with up to four parts left out, longest first."""
    for length in range(len(key) - 1, max(0, len(key) - 5), -1):
        yield from dict.fromkeys(combinations(key[-8:], length))


def _is_aligned(mask: Scan, image: Scan) -> bool:
    try:
        find_alignment(image, mask, trusted=False)
    except DataError:
        return False
    return True
