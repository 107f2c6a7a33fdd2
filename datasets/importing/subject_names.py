"""Subjects from paths, where every plausible parse of them gives the same grouping.

The word lists only exclude parses. An unknown word therefore causes an error, never a guess.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise, takewhile
from operator import and_, or_

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.names import (
    IMAGE_WORDS,
    SEPARATOR,
    canonicalize_id,
    get_common_prefix,
)
from normsweep.datasets.importing.pair import ScanPair

_NUMBERED_SCAN_WORD = re.compile(r"(visit|ses|session|slice|frame|z)[ _-]?\d+", re.I)
# Words that distinguish the scans of one subject.
_SCAN_WORDS = (
    r"e[ds]|axial|coronal|sagittal|[sl]ax?|[24]ch|t[12](w|ce?)?|flair|adc|dwi|ct|mri?|pet"
    rf"|pre|post|baseline|follow[ _-]?up|{_NUMBERED_SCAN_WORD.pattern}|{IMAGE_WORDS}"
)
_SCAN_WORD = re.compile(rf"(?<![^\W_])({_SCAN_WORDS})(?![^\W_])", re.I)
_SCAN_SUFFIX = re.compile(rf"([ _-]({_SCAN_WORDS}))+$", re.I)
# Directories that hold several subjects, and may each number them from 1.
_COHORT = re.compile(
    r"(fold|site|center|centre)[ _-]?\d+|[hl]gg|benign|malignant|normal|ct|mri?", re.I
)
# BIDS, ACDC and BraTS 2023.
_LAYOUT_ID = re.compile(
    r"(?<![^/])(sub-[a-zA-Z0-9]+(?=[_/.])|(?i:patient\d+(?=_frame\d))|BraTS-[A-Z]+-\d{5}(?=-\d{3}))"
)
PHASE_SUFFIX = re.compile(r"(?<=.)(_[24]CH|_[SL]A)?[_-](frame\d+|ED|ES)$", re.I)
SUBJECT_ID = re.compile(
    r"(?<![a-z])(?:patient|subject|subj|sub|participant|person|donor|animal|mouse|rat"
    r"|(?P<control>control|volunteer))[ _-]?(?P<number>\d+)",
    re.I,
)
# P7 may also be an age, and case1 one of a subject's scans.
SHORT_ID = re.compile(r"(?P<prefix>p|pt|pat|case|id)?[ _-]?(?P<number>\d+)", re.I)
_NUMBERED_WORD = re.compile(rf"{SUBJECT_ID.pattern}|(?<![a-z])(?!im|series)[a-z]+\d+", re.I)
# Dates, sides, raters and time points never distinguish two subjects.
DATE = r"(?:19|20)\d\d[_.-]?(?:0[1-9]|1[0-2])[_.-]?(?:0[1-9]|[12]\d|3[01])"
_NON_ID = re.compile(
    rf"{DATE}(?!\d)|left|right|(?<![a-z])(rater|reader|observer|annotator|day|week|month|year)"
    r"[ _-]?\d+",
    re.I,
)
_ID_WORD = re.compile(r"patient|subject|subj|sub|participant|person|case|pat|pt|p|id")
_LETTER_SUFFIX = re.compile(r"^(sub-[a-z]*\d+)[a-z]+$")
_NUMBERS = re.compile(r"[\d_-]+")
_HASH_OR_UID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){2,}|\d+(\.\d+){4,}")
_FIELD_BOUNDARY = re.compile(rf"{SEPARATOR}+|(?<=\d)(?=\D)|(?<=\D)(?=\d)|(?<=[a-z])(?=[A-Z])")


class AmbiguousSubjectsError(Exception):
    """The names do not determine whether two images have the same subject."""

    def __init__(self, *pairs: ScanPair) -> None:
        super().__init__(" and ".join(dict.fromkeys(pair.image.name for pair in pairs)))


@dataclass(frozen=True)
class ParsedPath:
    pair: ScanPair
    cohort: tuple[str | None, ...]  # the split, and cohort directories above `components`
    components: tuple[str, ...]  # those that may identify a subject
    subject_component_count: int  # how many of them may be its id: a 2D stem may be a slice index

    @property
    def directory(self) -> str | None:
        """The first of `components`, unless it is a file's stem."""
        return next((name for name in self.components[:1] if name != self.pair.name.stem), None)


def parse_paths(pairs: Sequence[ScanPair]) -> list[ParsedPath]:
    constant = set.intersection(*(set(pair.name.parts) for pair in pairs))
    paths = []
    for pair in pairs:
        parts = [part for part in pair.name.parts if part not in constant]
        cohort = list(takewhile(_COHORT.fullmatch, parts[:-1]))
        components = [part for part in parts[len(cohort) :] if strip_scan_words(part)]
        count = len(components)
        if pair.is_2d and components[-1:] == parts[-1:] == [pair.name.stem]:
            count -= 1
            if pair.tags and pair.tags.uid:
                components[-1] = pair.tags.uid  # a series has one subject
            elif count and re.fullmatch(rf"{re.escape(components[-2])}[_-]\d+", components[-1]):
                components.pop()  # as in 001/001_7.png
        paths.append(ParsedPath(pair, (pair.name.split, *cohort), tuple(components), count))
    return paths


def find_layout_ids(pairs: Sequence[ScanPair]) -> list[str] | None:
    """Each pair's subject, if all follow a layout that specifies it."""
    matches = [match for pair in pairs if (match := _LAYOUT_ID.search(pair.image.name))]
    if len(matches) < len(pairs):
        return None
    prefixes = [(match[0], tuple(split_fields(match.string[: match.start()]))) for match in matches]
    ids = [_LETTER_SUFFIX.sub(r"\1", match[0].lower()) for match in matches]  # sub-01a, sub-01b
    check_same_grouping(pairs, prefixes, map(canonicalize_id, ids))
    return [match[0] for match in matches]


def infer_subjects(paths: Sequence[ParsedPath]) -> list[str]:
    """Each path's subject. Raises AmbiguousSubjectsError unless only one grouping is plausible."""
    pairs = [path.pair for path in paths]
    if len(pairs) == 1 and not pairs[0].is_2d:
        return [PHASE_SUFFIX.sub("", (pairs[0].name.parts or ("subject",))[-1])]
    if not (keys := _group_by_subject_id(paths) or _group_by_short_id(paths)):
        keys = _group_by_fields(paths)
        if path := next(filter(_is_possible_group, paths), None):
            raise AmbiguousSubjectsError(path.pair, pairs[-1])
    check_same_grouping(pairs, keys, zip(keys, (path.cohort for path in paths), strict=True))
    subjects = name_groups(paths, keys)
    _check_id_suffixes(pairs, subjects)
    return subjects


def check_unrelated_ids(paths: Sequence[ParsedPath], ids: Sequence[str]) -> None:
    """Raise AmbiguousSubjectsError if two of `ids`, parsed as names, may be one subject."""
    pairs = [path.pair for path in paths]
    renamed = [
        replace(path, components=(name,), subject_component_count=1)
        for path, name in zip(paths, ids, strict=True)
    ]
    check_same_grouping(pairs, ids, _group_by_subject_id(renamed) or _group_by_fields(renamed))
    _check_id_suffixes(pairs, ids)


def _is_possible_group(path: ParsedPath) -> bool:
    """Whether the numbers below a directory without an id, as in wet/slice1.png, may be ids."""
    has_id = any(
        SUBJECT_ID.search(name)
        or SHORT_ID.fullmatch(name)
        or _HASH_OR_UID.search(name)
        or re.search(r"\d{3}", name)
        for name in map(strip_scan_words, path.components[: path.subject_component_count])
    )
    is_numbered = path.pair.is_2d or any(map(_NUMBERED_SCAN_WORD.fullmatch, path.pair.name.parts))
    is_series = path.pair.tags is not None  # which has one subject
    return bool(path.directory) and is_numbered and not (has_id or is_series)


def _check_id_suffixes(pairs: Sequence[ScanPair], subjects: Sequence[str]) -> None:
    """Reject ids that differ only by a date, a side or a scan counter."""
    bases = (canonicalize_id(_NON_ID.sub("", subject)) for subject in subjects)
    check_same_grouping(pairs, subjects, bases)
    if digit_count := count_counter_digits(subjects):
        counter = re.compile(rf"\d{{{digit_count}}}(?=\D*$)")
        check_same_grouping(pairs, subjects, (counter.sub("", subject) for subject in subjects))


def count_counter_digits(names: Collection[str]) -> int | None:
    """The length of a final counter that restarts, such as 2 for 00101, 00102, 00201, 00202."""
    numbers = {int(match[0]) for name in names if (match := re.search(r"\d{1,30}(?=\D*$)", name))}
    for digit_count in (3, 2, 1):
        groups = group_values(divmod(number, 10**digit_count) for number in numbers)
        sizes = sorted(map(len, groups.values()))
        restarts = set(map(min, groups.values())) in ({0}, {1}) and 0 not in groups
        # Serial ids fill their groups of 10.
        if restarts and len(sizes) > 1 and sizes[len(sizes) // 2] > 1 and sizes[-1] < 10:
            return digit_count
    return None


def _group_by_subject_id(paths: Sequence[ParsedPath]) -> list[Hashable] | None:
    """patient01 identifies a subject, if the number has the same context wherever it occurs."""
    contexts: list[Hashable] = []
    first_ids, last_ids = [], []
    for path in paths:
        matches = [(i, m) for i, c in enumerate(path.components) for m in SUBJECT_ID.finditer(c)]
        if not matches or matches[0][0] >= path.subject_component_count:
            return None
        contexts.append(tuple(map(strip_scan_words, path.components[: matches[0][0] + 1])))
        first_ids.append(get_id_key(matches[0][1]))
        last_ids.append(get_id_key(matches[-1][1]))
    for ids in (first_ids, last_ids):
        check_same_grouping([path.pair for path in paths], contexts, ids)
    return contexts


def _group_by_short_id(paths: Sequence[ParsedPath]) -> list[Hashable] | None:
    """A top directory such as p1 is a subject, unless it holds several ids such as m1 and m2."""
    numbers: list[Hashable] = []
    contexts = []
    for path in paths:
        match = SHORT_ID.fullmatch(strip_scan_words(path.directory or ""))
        if not (match and match["prefix"]):
            return None
        nested = _NUMBERED_WORD.finditer(strip_scan_words("/".join(path.components[1:])))
        nested_ids = {word[0] for word in nested} - {match[0]}
        if re.fullmatch(r"P[1-9]\d?", match[0]) and not path.pair.is_2d:  # may be an age
            nested_ids |= set(split_fields("/".join(path.components[1:]).replace(match[0], "")))
        numbers.append(int(match["number"]))
        contexts.append((match[0], frozenset(nested_ids)))
    check_same_grouping([path.pair for path in paths], numbers, contexts)
    return numbers


def _group_by_fields(paths: Sequence[ParsedPath]) -> list[Hashable]:
    """Any field may be the subject id, so no field may be shared by only some of the groups."""
    keys = [tuple(tuple(split_fields(name)) for name in path.components) for path in paths]
    pairs = {key: path.pair for key, path in zip(keys, paths, strict=True)}
    counts = {key: reduce(or_, map(Counter, key), Counter[str]()) for key in pairs}
    constant = reduce(and_, counts.values())
    has_only_id_words = all(map(_ID_WORD.fullmatch, constant))
    owners: dict[Hashable, ScanPair] = {}
    for key, pair in pairs.items() if len(pairs) > 1 else ():
        distinct = counts[key] - constant
        # In ann_wet and ann_dry, the constant field may be the id.
        if not distinct or (all(map(str.isalpha, distinct)) and not has_only_id_words):
            raise AmbiguousSubjectsError(pair, next(p for p in pairs.values() if p is not pair))
        # These may be an id even if they are constant, as 01 in wet/01.png and dry/01.png.
        stem = "" if pair.tags else pair.name.stem
        ids = [SHORT_ID.match("_".join(key[0])), _NUMBERS.fullmatch(stem)]
        ids += map(SUBJECT_ID.fullmatch, pair.image.name.split("/"))
        for field in (*distinct, *(("id", match[0]) for match in ids if match)):
            if owners.setdefault(field, pair) is not pair:
                raise AmbiguousSubjectsError(owners[field], pair)
    _check_affixes({f: pair for f, pair in owners.items() if isinstance(f, str) and f.isalpha()})
    return list(keys)


def _check_affixes(owners: Mapping[str, ScanPair]) -> None:
    """A prefix or suffix may have no separator: ann and augann, or ANNL and ANNR."""
    for step in (1, -1):
        for first, second in pairwise(sorted(word[::step] for word in owners)):
            shared = len(get_common_prefix(first, second))
            is_contained = shared == len(first) >= 2
            differs_by_one = shared + 1 == len(first) == len(second) >= (3 if step == 1 else 4)
            pairs = owners[first[::step]], owners[second[::step]]
            is_related = is_contained or differs_by_one or (step == 1 and shared >= 3)
            if is_related and pairs[0] is not pairs[1]:
                raise AmbiguousSubjectsError(*pairs)


def name_groups(paths: Sequence[ParsedPath], keys: Sequence[Hashable]) -> list[str]:
    """For each path, the first component that all paths with its key have, and no others."""
    names: dict[Hashable, list[str]] = {}
    owners: dict[str, set[Hashable]] = {}
    for path, key in zip(paths, keys, strict=True):
        options = [
            suffix.sub("", component)
            for component in path.components[: path.subject_component_count]
            for suffix in (PHASE_SUFFIX, _SCAN_SUFFIX)
        ]
        names[key] = [name for name in names.get(key, options) if name in options]
        for name in options:
            owners.setdefault(name, set()).add(key)
    subjects = []
    for path, key in zip(paths, keys, strict=True):
        if not (subject := next((name for name in names[key] if len(owners[name]) == 1), None)):
            others = (p for p, k in zip(paths, keys, strict=True) if k == key and p is not path)
            raise AmbiguousSubjectsError(path.pair, next(others, paths[-1]).pair)
        subjects.append(subject)
    return subjects


def check_same_grouping(
    pairs: Sequence[ScanPair], first_keys: Iterable[Hashable], second_keys: Iterable[Hashable]
) -> None:
    first_seen: dict[Hashable, ScanPair] = {}
    second_seen: dict[Hashable, ScanPair] = {}
    for pair, first_key, second_key in zip(pairs, first_keys, second_keys, strict=True):
        first = first_seen.setdefault(first_key, pair)
        second = second_seen.setdefault(second_key, pair)
        if first is not second:
            raise AmbiguousSubjectsError(second if first is pair else first, pair)


def get_id_key(match: re.Match[str]) -> tuple[bool, int]:
    """Equal for patient1 and Subject_01. Controls are numbered separately."""
    return bool(match.groupdict().get("control")), int(match["number"])


def list_scan_words(name: str) -> list[str]:
    """The words of `name` that distinguish the scans of one subject."""
    return [match[0] for match in _SCAN_WORD.finditer(name)]


def strip_hashes(name: str) -> str:
    return _HASH_OR_UID.sub("_", name)


def strip_scan_words(name: str) -> str:
    return _SCAN_WORD.sub("", name).strip(" _.-")


def split_fields(name: str) -> list[str]:
    """The canonical words and numbers of `name`. A hash or UID is a single field."""
    fields = _FIELD_BOUNDARY.split(strip_scan_words(strip_hashes(name)))
    opaque = [f"#{match[0]}" for match in _HASH_OR_UID.finditer(name)]
    return [canonicalize_id(field) for field in fields if field] + opaque
