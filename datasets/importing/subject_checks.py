"""Validating and reporting subject assignments, since folds are split by subject."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.names import canonicalize_id
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.subjects import (
    BY_MANIFEST,
    BY_NAMES,
    BY_PATH_PATTERN,
    BY_PATTERN,
    get_patient_id,
)
from normsweep.utils.text import format_count, format_list

_ID_PREFIX = re.compile(r"^(sub|subj|subject|patient)(?=\d)")
ROBOFLOW_PATTERN = r"([^/]+?)\.rf\."  # the uploaded name; a hash follows


def check_subjects(pairs: Sequence[ScanPair], diagnostics: ImportDiagnostics) -> None:
    _check_splits(pairs, diagnostics)
    assigned = [pair for pair in pairs if pair.subject_source]
    ids = {pair: _ID_PREFIX.sub("", canonicalize_id(str(pair.subject))) for pair in assigned}
    for collision in _find_collisions(ids):
        diagnostics.add_error(
            "These subject ids differ only in case, accents, separators, leading zeros or a prefix "
            "such as sub-. Give each person one distinct id in --manifest.",
            collision,
        )
    _check_augmented_copies(assigned, diagnostics)
    _check_dicom_patients({p: get_patient_id(p) for p in assigned}, "PatientID", diagnostics)
    named = {pair: key for pair in assigned if (key := _get_person_key(pair))}
    # One name and birth date for 3 or more subjects, and no other, is an anonymiser's.
    if len(set(named.values())) > 1 or len({pair.subject for pair in named}) < 3:
        _check_dicom_patients(named, "PatientName and birth date", diagnostics)


def _check_augmented_copies(pairs: Sequence[ScanPair], diagnostics: ImportDiagnostics) -> None:
    """Roboflow's copies of an image differ in their pixels, but keep its name."""
    names = {
        pair: match[1]
        for pair in pairs
        if pair.subject_source != BY_MANIFEST
        and (match := re.match(ROBOFLOW_PATTERN, pair.image.path.name))
    }
    for collision in _find_collisions(names):
        diagnostics.add_error(
            "Roboflow's copies of one image are under several subjects, and would leak between "
            f"folds. Pass --subject '{ROBOFLOW_PATTERN}', or a pattern for a part of that name. If "
            "they are different images with one name, give their subjects in --manifest.",
            collision,
        )


def _check_dicom_patients(
    values: Mapping[ScanPair, str | None], tag: str, diagnostics: ImportDiagnostics
) -> None:
    keys = {pair: canonicalize_id(value) for pair, value in values.items() if value}
    hint = "different values in the manifest column issuer"
    if len(set(keys.values())) == 1:  # may be an anonymiser's, which a manifest overrides
        keys = {pair: key for pair, key in keys.items() if pair.subject_source != BY_MANIFEST}
        hint = "their subjects in --manifest"
    for collision in _find_collisions({pair: (pair.issuer, key) for pair, key in keys.items()}):
        diagnostics.add_error(
            f"These subjects have the same DICOM {tag}, so one DICOM patient would be in several "
            "folds. Give them one subject with --subject or --manifest. If they are different "
            f"people, give them {hint}.",
            collision,
        )


def _get_person_key(pair: ScanPair) -> str | None:
    """A name without a birth date counts only if there is no PatientID."""
    tags = pair.tags
    if not (tags and tags.person_names) or (get_patient_id(pair) and not tags.birth_date):
        return None
    return " ".join([*sorted(map(str.casefold, tags.person_names)), tags.birth_date])


def report_subjects(pairs: Sequence[ScanPair], diagnostics: ImportDiagnostics) -> None:
    sources = {pair.subject: pair.subject_source for pair in pairs}
    for source, names in group_values((sources[name], str(name)) for name in sources).items():
        diagnostics.notes.append(f"Subjects come from {source}: {format_list(names)}.")
    # Names cannot show that consecutive numbers, or the slices that a pattern splits, are related.
    # {subject} may have been written only to pair the files.
    unverified = [pair for pair in pairs if pair.subject_source in (BY_NAMES, BY_PATH_PATTERN)]
    unverified += [pair for pair in pairs if pair.subject_source == BY_PATTERN and pair.is_2d]
    if unverified and len({pair.subject for pair in unverified}) == len(unverified):
        diagnostics.notes.append(
            "Each file is taken for one person. If a person has several, group them with "
            "--subject or --manifest, or they will leak between folds."
        )
    if holdout_ids := {pair.subject for pair in pairs if pair.holdout}:
        diagnostics.notes.append(
            f"The data set's own test split, {format_count(len(holdout_ids), 'subject')}, is kept "
            "as holdout."
        )


def _find_collisions(keys: Mapping[ScanPair, Hashable]) -> list[str]:
    """Each set of subjects that share a key, with one file of each."""
    subjects: dict[Hashable, dict[str | None, str]] = defaultdict(dict)
    for pair, key in keys.items():
        subjects[key].setdefault(pair.subject, f"{pair.subject} ({pair.image.name})")
    return [format_list(list(group.values()), 5) for group in subjects.values() if len(group) > 1]


def _check_splits(pairs: Sequence[ScanPair], diagnostics: ImportDiagnostics) -> None:
    subjects = group_values((pair.subject, pair) for pair in pairs)
    words = {"fold": "fold", "stratum": "stratum", "holdout": "holdout status"}
    for subject, group in subjects.items():
        for field, word in words.items():
            if len(values := {getattr(pair, field): pair.image.name for pair in group}) > 1:
                diagnostics.add_error(
                    f"A subject has one {word}, but these have several. Correct that, or "
                    "distinguish them with --subject or --manifest.",
                    f"{subject}: " + ", ".join(f"{name} ({v})" for v, name in values.items()),
                )
    training_pairs = {name: group[0] for name, group in subjects.items() if not group[0].holdout}
    if any(pair.fold for pair in training_pairs.values()):
        for name in (name for name, pair in training_pairs.items() if not pair.fold):
            diagnostics.add_error("The manifest gives no fold to these subjects. Add them.", name)
