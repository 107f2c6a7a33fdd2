"""One mask value for each segment name of a data set: in annotations, or as a file's label."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import combinations, count

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.labels import VOID_INDEX, parse_label
from normsweep.datasets.importing.mask_group import list_members
from normsweep.datasets.importing.names import natural_sort_key, normalize_text
from normsweep.datasets.importing.options import ImportOptions, parse_segment
from normsweep.datasets.readers.annotations import AnnotationScan
from normsweep.datasets.readers.dicom_annotation import DicomAnnotation
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.segmented import VOID_SEGMENT, Segment, SegmentedScan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

Declarations = Mapping[Scan, Sequence[Segment]]
_DEFAULT_NAME = re.compile(r"segment[ _]?\d+")
_MAX_NOTED_SEGMENTS = 20


def resolve_segment_values(
    masks: Iterable[Scan], options: ImportOptions, diagnostics: ImportDiagnostics
) -> dict[str, int]:
    """The value of each normalized segment name. Tools number segments anew in each file."""
    declarations = {
        mask: [Segment(normalize_name(name), value) for name, value in list_segments(mask)]
        for mask in masks
    }
    names = {segment.name for segments in declarations.values() for segment in segments}
    requested, required = _match_requests(names, options, diagnostics)
    values = _assign_values(declarations, requested, options)
    _check_required(declarations, values, required, diagnostics)
    if not _is_selection(options):
        _check_dicom_names(declarations, values, diagnostics)
    _check_priority(values, options, diagnostics)
    drawn = (mask for mask in declarations if isinstance(mask, AnnotationScan))
    if empty := [mask.referenced_path for mask in drawn if not declarations[mask]]:
        diagnostics.notes.append(
            f"{format_count(len(empty), 'image')} with an empty annotation, stored as all "
            f"background: {format_list(empty)}."
        )
    explicit = {name for name, value in requested.items() if value is not None}
    assigned = {
        mask: [s for s in segments if values[s.name] not in (s.value, 0) and s.name not in explicit]
        for mask, segments in declarations.items()
    }
    if not any(assigned.values()):
        return values
    listed = {name: value for name, value in values.items() if name != VOID_SEGMENT}
    if _is_selection(options):
        listed = {name: value for name, value in listed.items() if value} | {"*": 0}
    hints = ["--segment " + shlex.quote(f"{name}={n}") for name, n in listed.items()]
    renumbered = [m for m, segments in assigned.items() if any(s.value for s in segments)]
    reason = None
    if renumbered or len(listed) > 1:
        reason = _find_unnamed_mask(declarations)
    if renumbered:
        reason = reason or _find_ambiguity(declarations, explicit, values, options)
    for mask in (renumbered or [m for m in assigned if assigned[m]]) if reason else ():
        segments = [f"{s.name}={s.value or values[s.name]}" for s in declarations[mask]]
        diagnostics.add_error(
            f"These masks number their segments differently from the others, and {reason}. "
            f"Give each name its value, and synonyms the same one: {' '.join(hints)}",
            f"{mask.path}: {', '.join(segments)}",
        )
    suffix = " and so on" if hints[_MAX_NOTED_SEGMENTS:] else ""
    hint = " ".join(hints[:_MAX_NOTED_SEGMENTS]) + suffix
    diagnostics.notes.append(f"Segments are matched by name, as with {hint}.")
    return values


def list_segments(mask: Scan) -> list[Segment]:
    """As the mask spells them. Empty if it has only values."""
    segments: list[Segment] = []
    for scan, label in list_members(mask):
        with suppress(DataError):  # reported when the mask is read
            if label is not None:
                number = int(label) if re.fullmatch(r"[0-9]{1,6}", label) else None
                segments.append(Segment(label, number or None))
            elif isinstance(scan, SegmentedScan):
                segments += scan.segments
            elif scan.format_name == "NRRD":
                segments += (Segment(s.name, s.value) for s in scan.header.segments)
    return segments


def get_segment_names(masks: Iterable[Scan], values: Mapping[str, int]) -> dict[int, str]:
    """Each value's name, as the first mask spells it. Merged segments are joined with " + "."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(segment.name for mask in masks for segment in list_segments(mask)):
        spellings.setdefault(normalize_name(name), name)
    names = [n for n in values if n in spellings and not _DEFAULT_NAME.fullmatch(n)]
    groups = group_values((values[n], spellings[n]) for n in names if n != str(values[n]))
    return {value: " + ".join(group) for value, group in groups.items()}


def normalize_name(name: str) -> str:
    return " ".join(normalize_text(name).casefold().split())


def find_pattern(names: Collection[str], patterns: Collection[str]) -> str | None:
    """The first pattern that is one of `names`, or else that matches one with `*` as wildcard."""
    if exact := [pattern for pattern in patterns if pattern in names]:
        return exact[0]
    wildcards = (p for p in sorted(patterns, key="*".__eq__) if "*" in p)
    return next((p for p in wildcards if any(_matches_wildcards(n, p) for n in names)), None)


def _is_selection(options: ImportOptions) -> bool:
    """Whether the segments that `segment` does not name are dropped."""
    return any("=" not in text or text == "*=0" for text in options.segment)


def _matches_wildcards(name: str, pattern: str) -> bool:
    """Only `*` is special, since names contain brackets and question marks."""
    return fnmatchcase(name, re.sub(r"[?[]", r"[\g<0>]", pattern))


def _match_requests(
    names: Collection[str], options: ImportOptions, diagnostics: ImportDiagnostics
) -> tuple[dict[str, int | None], set[str]]:
    """The names that `segment` covers, with any value, and those that every mask must declare."""
    entries: dict[str, int | None] = {}
    optional = set()
    for text, value in map(parse_segment, options.segment):
        if (pattern := normalize_name(text)).endswith("?") and pattern not in names:
            optional.add(pattern := pattern[:-1])
        entries[pattern] = entries.get(pattern) if value is None else value
    sorted_names = sorted(set(names) - {VOID_SEGMENT}, key=natural_sort_key)
    for pattern in entries.keys() - {"*"}:
        if pattern not in names and not any(_matches_wildcards(n, pattern) for n in names):
            declared = format_list(sorted_names, 20) or "none"
            message = f"--segment {pattern}: no mask declares it. They declare {declared}."
            diagnostics.add_exception(message)
    if _is_selection(options):
        entries.setdefault("*", 0)
    matches = group_values((find_pattern([name], entries), name) for name in sorted_names)
    requested = {name: value for p, value in entries.items() for name in matches.get(p, ())}
    if VOID_SEGMENT in entries:
        requested[VOID_SEGMENT] = entries[VOID_SEGMENT]
    selected = {n for p in entries.keys() - optional if entries[p] != 0 for n in matches.get(p, ())}
    return requested, selected if entries.get("*") == 0 else set()


def _assign_values(
    declarations: Declarations, requested: Mapping[str, int | None], options: ImportOptions
) -> dict[str, int]:
    """Each name gets its most frequent value that is still free, or else the lowest free one."""
    segments = Counter(segment for group in declarations.values() for segment in group)
    names = sorted({segment.name for segment in segments}, key=natural_sort_key)
    values = {"background": 0} if "background" in names and not options.background else {}
    if VOID_SEGMENT in names:
        values[VOID_SEGMENT] = VOID_INDEX
    values |= {name: value for name, value in requested.items() if value is not None}
    used = set(values.values())
    for _, value, name in sorted((-n, s.value, s.name) for s, n in segments.items() if s.value):
        if name not in values and value not in used:
            values[name] = value
            used.add(value)
    used |= {options.background, options.ignore_label or 0}
    free_values = (value for value in count(1) if value not in used)
    for name in (*requested, *names):
        if name not in values:
            values[name] = next(free_values)
    return dict(sorted(values.items(), key=lambda item: item[1]))


def _check_required(
    declarations: Declarations,
    values: Mapping[str, int],
    required: Collection[str],
    diagnostics: ImportDiagnostics,
) -> None:
    """A selected structure that is misspelt or was never drawn must not become background."""
    required_names = {values[name]: name for name in sorted(required, reverse=True)}
    for mask, segments in declarations.items():
        missing = sorted(required_names.keys() - {values[segment.name] for segment in segments})
        if missing and segments and not getattr(mask, "omits_empty_segments", False):
            others = [segment.name for segment in segments if not values[segment.name]]
            diagnostics.add_error(
                "These masks lack a selected segment. If they spell it differently, add --segment "
                "NAME=N --segment SPELLING=N; if it was not labelled, --exclude the subject; if "
                "the structure is absent, append ? to each of its names: --segment 'NAME?'.",
                f"{mask.path} lacks {format_list([f'{required_names[n]}={n}' for n in missing])}"
                + (f", and has {format_list(others, 10)}" if others else ""),
            )


def _check_dicom_names(
    declarations: Declarations, values: Mapping[str, int], diagnostics: ImportDiagnostics
) -> None:
    """Clinics draw other structures for each patient, and spell them in many ways."""
    classes = {
        mask: {values[name]: name for name, _ in segments if values[name]}
        for mask, segments in declarations.items()
        if segments and isinstance(list_members(mask)[0].scan, DicomAnnotation)
    }
    names = {value: name for each in classes.values() for value, name in each.items()}
    common = [name for value, name in names.items() if all(value in c for c in classes.values())]
    for mask, present in classes.items():
        if missing := [names[value] for value in sorted(names.keys() - present.keys())]:
            diagnostics.add_error(
                "These masks lack segments that others have, which would be trained as background. "
                f"Select classes with --segment NAME (all have: {format_list(common, 20) or 'none'}"
                "), or join spellings with --segment NAME=N --segment SPELLING=N. If each missing "
                "structure is absent from its image, pass --segment '*?'.",
                f"{mask.path} lacks {format_list(missing, 10)}",
            )


def _check_priority(
    values: Mapping[str, int], options: ImportOptions, diagnostics: ImportDiagnostics
) -> None:
    for entry in map(normalize_name, options.priority):
        with suppress(ValueError):
            parse_label(entry)
            continue
        if entry != "*" and not find_pattern(values, [entry]):
            declared = format_list(list(values), 20) or "none"
            message = f"--priority {entry}: no mask declares it. They declare {declared}."
            diagnostics.add_exception(message)


def _find_unnamed_mask(declarations: Declarations) -> str | None:
    """A mask with only values cannot be matched by name."""
    for mask in declarations:
        for scan, label in list_members(mask):
            with suppress(DataError):
                is_named = label is not None or isinstance(scan, SegmentedScan)
                if not (is_named or scan.header.segments or scan.header.shape == (1, 1, 1)):
                    return f"{scan.path} declares no segment names"
    return None


def _find_ambiguity(
    declarations: Declarations,
    explicit: Collection[str],
    values: Mapping[str, int],
    options: ImportOptions,
) -> str | None:
    """Why names alone cannot renumber these masks, if so."""
    files_by_name = defaultdict(set)
    for mask, segments in declarations.items():
        for segment in segments if not getattr(mask, "omits_empty_segments", False) else ():
            if values[segment.name] or segment.name not in explicit:
                files_by_name[segment.name].add(mask)
    for name in sorted(files_by_name.keys() - explicit):
        if _DEFAULT_NAME.fullmatch(name):
            return f"{name!r} is a default name, which identifies no structure"
    for first, second in combinations(sorted(files_by_name), 2):
        is_resolved = first in explicit and second in explicit
        if not is_resolved and files_by_name[first].isdisjoint(files_by_name[second]):
            return f"{first!r} and {second!r} share no file, so may be synonyms"
    if options.label or options.background or options.ignore_label or options.threshold:
        return "an option selects labels by value"
    return None
