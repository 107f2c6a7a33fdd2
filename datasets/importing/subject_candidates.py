"""The groupings that ambiguous paths allow, each with a --subject pattern that selects it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement, pairwise, takewhile

from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.names import get_common_prefix, get_stem, natural_sort_key
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.subject_checks import ROBOFLOW_PATTERN, check_subjects
from normsweep.datasets.importing.subject_names import DATE, count_counter_digits
from normsweep.datasets.importing.subjects import BY_PATTERN, match_subject
from normsweep.utils.text import format_count, format_list

_MAX_FIELDS = 6  # of one path component. It bounds the number of patterns
_SEPARATORS = "_ .-"


def report_candidates(
    pairs: Sequence[ScanPair], ambiguity: str, diagnostics: ImportDiagnostics
) -> None:
    heading = (
        f"The subjects are ambiguous: the names do not determine the subjects of {ambiguity}, and "
        "a guess could put one person in several folds. Add the --subject of the correct grouping, "
        "or give each image's subject in a --manifest."
    )
    diagnostics.untruncated.add(heading)
    # One line for each distinct grouping, with the first pattern that passes `check_subjects`.
    valid: dict[tuple[int, ...], str] = {}
    invalid: dict[tuple[int, ...], str] = {}
    for pattern in dict.fromkeys(_generate_patterns(pairs)):
        matches = map(partial(match_subject, pattern=re.compile(pattern)), pairs)
        if len(subjects := list(map(str, takewhile(bool, matches)))) < len(pairs):
            continue
        if not all(map(_precedes_hash, pairs, subjects)):
            continue
        indices: dict[str, int] = {}
        grouping = tuple(indices.setdefault(subject, len(indices)) for subject in subjects)
        if grouping in valid:
            continue
        examples = format_list(sorted(indices, key=natural_sort_key))
        summary = f"{format_count(len(indices), 'subject')} ({examples})"
        assigned = zip(pairs, subjects, strict=True)
        proposal = [replace(p, subject=s, subject_source=BY_PATTERN) for p, s in assigned]
        check_subjects(proposal, conflicts := ImportDiagnostics())
        if error := next(iter(conflicts.errors.items()), None):
            rule = error[0].partition(". ")[0]
            invalid.setdefault(grouping, f"{summary} would be rejected. {rule}: {error[1][0]}")
        else:
            valid[grouping] = f"{summary}: --subject {shlex.quote(pattern)}"
    lines = invalid | valid
    # By subject count, except that a single subject allows no folds and so comes last.
    for grouping in sorted(lines, key=lambda key: (key not in valid, max(key) == 0, max(key))):
        diagnostics.add_error(heading, lines[grouping])


def _precedes_hash(pair: ScanPair, subject: str) -> bool:
    uploaded_name, separator, _ = pair.image.name.partition(".rf.")
    return not separator or subject in uploaded_name


def _generate_patterns(pairs: Sequence[ScanPair]) -> Iterator[str]:
    """The most readable come first, then those anchored at the file: `predict` reuses a pattern."""
    yield ROBOFLOW_PATTERN
    for name in pairs[0].name.parts:
        for prefix in re.findall(r"[^\W\d_]{2,}[_-]?(?=\d)", name)[:_MAX_FIELDS]:
            yield rf"({prefix}\d+)"
    paths = [pair.image.name.split("/") for pair in pairs]
    depths = set(map(len, paths))
    for level in range(1, min(depths)):
        if len(names := {path[-1 - level] for path in paths}) > 1:
            for pattern in _generate_component_patterns(names, ""):
                yield f"(?:^|/){pattern}{'/[^/]+' * level}$"
    if any(pair.name.stem for pair in pairs):
        suffixes = sorted({re.escape(path[-1].removeprefix(get_stem(path[-1]))) for path in paths})
        extension = suffixes[0] if len(suffixes) == 1 else f"(?:{'|'.join(suffixes)})"
        for pattern in _generate_component_patterns({get_stem(p[-1]) for p in paths}, extension):
            yield f"(?:^|/){pattern}$"
            if pattern.startswith("("):  # ids that restart in each directory
                yield f"^(.*/{pattern[1:]}$"
        yield f"^(.+?){extension}$"
    for level in range(min(depths) - 1):
        if len(names := {path[level] for path in paths}) > 1:
            yield f"^({'[^/]+/' * level}[^/]+)/"
            for pattern in _generate_component_patterns(names, "") if len(depths) > 1 else ():
                yield f"^{'[^/]+/' * level}{pattern}/"


def _generate_component_patterns(names: set[str], extension: str) -> Iterator[str]:
    """Patterns that match one whole path component, and capture a run of its fields."""
    yield f"([^/]+?){extension}"
    if separators := "".join(c for c in _SEPARATORS if any(c in name for name in names)):
        field = f"[^/.{separators.replace('.', '')}]+"
        separator = f"{separators}+" if separators in ("_", "-") else f"[{separators}]+"
        field_counts = {len(re.split(separator, name)) for name in names}
        field_count = min(max(field_counts), _MAX_FIELDS)
        for start, end in combinations_with_replacement(range(field_count), 2):
            if 0 < start < end and len(field_counts) > 1:
                continue  # such a run would cover different fields in different names
            continuation = f"(?:{separator}{field}){{0,{end - start}}}" if end > start else ""
            yield f"{(field + separator) * start}({field}{continuation})[^/]*"
        for count in range(1, field_count):
            yield f"([^/]+?){(separator + field) * count}{extension}"
            yield f"[^/]*?({separator.join([field] * count)}){extension}"
    number_count = min(max(len(re.findall(r"\d+", name)) for name in names), _MAX_FIELDS)
    for index in range(number_count):
        skipped = r"[^/\d]*" + r"\d+[^/\d]+" * index
        yield rf"({skipped}\d+)[^/]*"
        yield rf"{skipped}0*(\d+)[^/]*"
    yield r"([^\W\d_]+)[^/]*"
    yield r"([A-Z]?[a-z]+)[^/]*"
    # Affixes without a separator, as in annaug, ANNL, augann, 00101 and 00120210105.
    for step in (1, -1):
        contained, differing = set(), set()
        for first, second in pairwise(sorted(name[::step] for name in names)):
            shared = get_common_prefix(first, second)
            if shared == first:
                contained.add(second.removeprefix(shared)[::step])
            elif len(shared) > 1 and (first + second).isalpha():
                differing |= {name.removeprefix(shared)[::step] for name in (first, second)}
        for affixes in (contained, contained | differing):
            if 0 < len(affixes) <= _MAX_FIELDS:
                affix = f"(?:{'|'.join(map(re.escape, sorted(affixes)))})?"
                yield (f"([^/]+?){affix}" if step == 1 else f"{affix}([^/]+?)") + extension
    if digit_count := count_counter_digits(names):
        yield rf"([^/]*\d)\d{{{digit_count}}}[^/\d]*?{extension}"
    if all(re.search(rf"\d{DATE}$", name) for name in names):
        yield rf"([^/]+)\d{{8}}{extension}"
