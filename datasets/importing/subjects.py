"""Assigning images to subjects. A wrong assignment puts one person on both sides of a fold."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress

from normsweep.datasets.importing.names import contains_word
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.subject_names import (
    DATE,
    PHASE_SUFFIX,
    SHORT_ID,
    SUBJECT_ID,
    AmbiguousSubjectsError,
    check_same_grouping,
    check_unrelated_ids,
    find_layout_ids,
    get_id_key,
    infer_subjects,
    name_groups,
    parse_paths,
    split_fields,
)

BY_CONTOUR_DIRECTORY = "the contour directories"
BY_LAYOUT = "the layout"
BY_MANIFEST = "the manifest"
BY_NAMES = "the file and directory names"
BY_PATH_PATTERN = "{subject}"
BY_PATTERN = "--subject"
BY_PATIENT_ID = "DICOM's patient ids"
_ID_SUFFIX = re.compile(rf"[ _-]([lr]|o[ds]|left|right|aug|{DATE})$", re.I)
_ACDC_CASE = re.compile(r"patient\d+_frame\d+", re.I)
_NESTED_ID = re.compile(rf"{SUBJECT_ID.pattern}|(?<![^/])(p|case)_?\d\d?(?!\d)", re.I)
_PLACEHOLDER_ID = re.compile(
    r"(anon[a-z]*+|de-?identified|removed|unknown|none|null|n/?a|patient|id|xx++|[\W_])*|0+", re.I
)


def assign_subjects(pairs: Sequence[ScanPair], pattern: re.Pattern[str] | None) -> str | None:
    """Set the subjects. If they are ambiguous, set none and return the paths that show it."""
    for pair in pairs:
        pair.holdout = pair.name.split == "test"
        if pair.is_2d:
            pair.case = pair.case or _find_cardiac_case(pair, in_directories=not pattern)
        if pattern:
            pair.subject, pair.subject_source = match_subject(pair, pattern), BY_PATTERN
    _join_layout_subjects([pair for pair in pairs if pair.subject_source == BY_PATH_PATTERN])
    if pattern or not (unassigned := [pair for pair in pairs if not pair.subject]):
        return None
    try:
        subjects, source = _infer_from_all_sources(unassigned)
    except AmbiguousSubjectsError as error:
        return str(error)
    for pair, subject in zip(unassigned, subjects, strict=True):
        pair.subject, pair.subject_source = subject, source
    return None


def assign_prediction_groups(pairs: Sequence[ScanPair], pattern: re.Pattern[str] | None) -> None:
    """Prediction has no folds, so where subjects are ambiguous a top directory is one group.

    The exception is directories that hold subject ids, or more recurring words than there are
    directories, such as ann, bob and eve in both wet/ and dry/.
    """
    if not assign_subjects(pairs, pattern):
        return
    paths = [path for path in parse_paths(pairs) if path.directory]
    nested = {(path.directory, "/".join(path.components[1:])) for path in paths}
    words = {
        (top, field) for top, rest in nested for field in split_fields(rest) if field.isalpha()
    }
    ids = {(top, m[0]) for top, rest in nested for m in _NESTED_ID.finditer(rest)}
    if _count_recurring(ids) > 1 or _count_recurring(words) > len({top for top, _ in nested}):
        return
    for path in paths:
        path.pair.subject, path.pair.subject_source = path.directory, BY_NAMES


def match_subject(pair: ScanPair, pattern: re.Pattern[str]) -> str | None:
    """A contour's subject is in the path of the mask."""
    paths = [pair.image.name, *([pair.mask.name] if pair.mask and pair.subject else [])]
    match = next(filter(None, map(pattern.search, paths)), None)
    return (match and match[min(1, pattern.groups)]) or None


def get_patient_id(pair: ScanPair) -> str | None:
    """None for a placeholder, such as an anonymiser gives to every patient."""
    patient_id = pair.tags.patient_id if pair.tags else ""
    return None if _PLACEHOLDER_ID.fullmatch(patient_id) else patient_id


def _join_layout_subjects(pairs: Sequence[ScanPair]) -> None:
    """{subject} matches the whole of BraTS-GLI-00002-001, which is one of a subject's scans."""
    with suppress(AmbiguousSubjectsError):
        ids = find_layout_ids(pairs) or []
        links = set(zip((pair.subject for pair in pairs), ids, strict=False))
        if len(set(ids)) < len(links) == len({subject for subject, _ in links}):
            for pair, subject in zip(pairs, ids, strict=True):
                pair.subject, pair.subject_source = subject, BY_LAYOUT


def _infer_from_all_sources(pairs: Sequence[ScanPair]) -> tuple[list[str], str]:
    paths = parse_paths(pairs)
    patient_ids = list(filter(None, map(get_patient_id, pairs)))
    has_headers = len(patient_ids) == len(pairs)
    try:
        if layout_ids := find_layout_ids(pairs):
            return layout_ids, BY_LAYOUT
        if not has_headers or any(len(pair.name.parts) > bool(pair.name.stem) for pair in pairs):
            return infer_subjects(paths), BY_NAMES
    except AmbiguousSubjectsError:
        # An id that spans all directories may be an anonymiser's.
        if not has_headers or len(set(patient_ids)) == 1 < len({p.directory for p in paths}):
            raise
    check_same_grouping(pairs, patient_ids, map(_get_patient_key, patient_ids))
    # Converters copy a directory's name to PatientID, which then is no independent evidence.
    if any(map(contains_word, (pair.image.name for pair in pairs), patient_ids)):
        check_unrelated_ids(paths, patient_ids)
    if all(path.directory for path in paths):
        with suppress(AmbiguousSubjectsError):
            return name_groups(paths, patient_ids), BY_NAMES
    return patient_ids, BY_PATIENT_ID


def _get_patient_key(patient_id: str) -> Hashable:
    """Equal for mouse1_d0 and mouse1_d7: some sites register a new PatientID for each scan."""
    match = SUBJECT_ID.search(patient_id) or SHORT_ID.match("_".join(split_fields(patient_id)))
    return get_id_key(match) if match else _ID_SUFFIX.sub("", patient_id)


def _find_cardiac_case(pair: ScanPair, *, in_directories: bool) -> str | None:
    if match := _ACDC_CASE.match(pair.name.stem):
        return match[0]
    directories = pair.name.parts[:-1] if pair.name.stem else pair.name.parts
    return next(filter(PHASE_SUFFIX.search, directories), None) if in_directories else None


def _count_recurring(occurrences: set[tuple[str | None, str]]) -> int:
    return sum(count > 1 for count in Counter(name for _, name in occurrences).values())
