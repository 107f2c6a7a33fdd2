"""Recording an import's options in its store, without DICOM identifiers or absolute paths."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from normsweep.datasets.catalog import Provenance
from normsweep.datasets.importing.anonymization import PatientIndex, Pseudonymizer
from normsweep.datasets.importing.names import normalize_text
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.path_pattern import PathPattern
from normsweep.datasets.importing.segments import list_segments, normalize_name

# Their values start with a subject or case id, which ends at the last of this separator, if any.
_ID_OPTIONS = {"exclude": None, "trust_grid": None, "mask_axes": "="}


def record_provenance(
    source: Path | None,
    options: ImportOptions,
    pairs: Sequence[ScanPair],
    segment_values: Mapping[str, int],
) -> Provenance:
    """Every option that is not at its default. `pairs` includes excluded and unselected images.

    `source` is None for arrays. A value that would identify a patient is recorded as None.
    """
    series = [] if options.keep_names else [pair for pair in pairs if pair.tags]
    pseudonymizer = Pseudonymizer(pair.image for pair in series)
    identifiers: dict[str, set[str]] = defaultdict(set)
    for tags in {pair.tags for pair in series if pair.tags}:
        identifiers[tags.patient_id] |= {v.casefold() for v in (*tags.identifiers, tags.patient_id)}

    public_segments = _find_public_segments(series)

    def is_private(text: str) -> bool:
        if normalize_name(re.sub(r"\??(=\d+)?$", "", text, count=1)) in public_segments:
            return False
        # A pattern can select a patient by part of a name. A prefix of all ids selects nobody.
        for word in re.findall(r"[^\W_]{3,}", text.casefold()):
            matches = [any(word in value for value in item) for item in identifiers.values()]
            if any(matches) and (len(matches) == 1 or not all(matches)):
                return True
        return pseudonymizer.anonymize_path(text) != text

    def find_pseudonym(name: str) -> str | None:
        matches = (_make_pseudonym(name, p) for p in series if name in (p.subject, p.case))
        return min(matches, default=None)

    def encode_value(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return [encode_value(name, item) for item in value]
        if isinstance(value, Path):
            value = _get_relative_path(value, source)
        if isinstance(value, re.Pattern | PathPattern):
            value = value.pattern
        if not isinstance(value, str):
            return value
        value = normalize_text(value)
        if name in _ID_OPTIONS and (replaced := _replace_id(name, value, find_pseudonym)) != value:
            return replaced
        return None if is_private(value) else value

    changed = {n: v for n, v in options if v != ImportOptions.model_fields[n].get_default()}
    return Provenance(
        options={name: encode_value(name, value) for name, value in changed.items()},
        segment_values={n: v for n, v in segment_values.items() if not is_private(n)},
        from_arrays=source is None,
        file_digests={
            name: _hash_file(value)
            for name, value in changed.items()
            if isinstance(value, Path) and value.is_file()
        },
        spacing_overridden=any(
            pair.pixel_mm and not pair.error and any(pair.image.header.spacing) for pair in pairs
        ),
    )


def _find_public_segments(pairs: Sequence[ScanPair]) -> set[str]:
    """Liver is no identifier because one patient is called Oliver, nor heart because one is Art."""
    index, public = PatientIndex(pair.image for pair in pairs), set[str]()
    for pair in pairs:
        segments = list_segments(pair.mask) if pair.mask else ()
        if names := {normalize_name(segment.name) for segment in segments} - public:
            pseudonymizer = Pseudonymizer(pair.images, index)
            public |= {name for name in names if pseudonymizer.anonymize_name(name) == name}
    return public


def resolve_pseudonyms(options: ImportOptions, pairs: Sequence[ScanPair]) -> ImportOptions:
    """Replace each recorded pseudonym of a subject or case with its id."""
    values = {name: getattr(options, name) for name in _ID_OPTIONS}
    if not any(value.startswith("anon-") for group in values.values() for value in group):
        return options
    ids = {
        _make_pseudonym(name, pair): name
        for pair in pairs
        for name in (pair.subject, pair.case)
        if name and pair.tags
    }
    resolved = {
        name: tuple(_replace_id(name, v, ids.get) for v in group) for name, group in values.items()
    }
    return options.model_copy(update=resolved)


def _replace_id(option: str, value: str, lookup: Callable[[str], str | None]) -> str:
    separator = _ID_OPTIONS[option]
    name = value.rpartition(separator)[0] if separator else value
    return (lookup(name) or name) + value[len(name) :]


def _make_pseudonym(name: str, pair: ScanPair) -> str:
    return Pseudonymizer([pair.image]).make_pseudonym(name)


def _get_relative_path(path: Path, source: Path | None) -> str:
    """A directory in or beside `source` is relative to it, which `--masks` accepts."""
    if not path.exists() and not path.is_absolute():  # already relative to `source`
        return path.as_posix()
    absolute = path.resolve()
    if source and source.is_dir() and path.is_dir():
        root = source.resolve()
        if absolute.is_relative_to(root) or absolute.parent == root.parent:
            return absolute.relative_to(root, walk_up=True).as_posix()
    return path.name


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
