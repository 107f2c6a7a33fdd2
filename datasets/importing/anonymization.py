"""Removing DICOM identifiers from the file and directory names that a store records."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import combinations

from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.scan import Scan

_UID = re.compile(r"(?<!\d)[12]\.(\d+\.){4,}\d{5}|(?<!\d)[12](\.\d+){8}|2\.25\.\d{20}")


class PatientIndex:
    """The names and ids of all patients, including those whose series are not imported."""

    def __init__(self, scans: Iterable[Scan]) -> None:
        tags = {scan.tags for scan in scans if isinstance(scan, DicomScan)}
        values = {name for each in tags for name in each.person_names}
        values |= {each.patient_id for each in tags if re.search("[1-9]", each.patient_id)}
        self._keys = {
            "".join(_split_words(p)) for v in values if len(v) >= 4 for p in _fold_accents(v)
        }
        self.salt = min((each.uid for each in tags), default="")

    def has_match(self, name: str) -> bool:
        """Whether a run of whole words in `name` is a patient's name or id."""
        return bool(self._keys) and any(
            "".join(words[start:end]) in self._keys
            for words in map(_split_words, _fold_accents(name))
            for start, end in combinations(range(len(words) + 1), 2)
        )


class Pseudonymizer:
    """Replaces names that hold an identifier from one subject's headers, or one in `index`."""

    def __init__(self, scans: Iterable[Scan], index: PatientIndex | None = None) -> None:
        series = [scan for scan in scans if isinstance(scan, DicomScan)]
        self._index = index or PatientIndex(())
        self._uids = {frame.uid for scan in series for frame in scan.frames} - {""}
        self._has_identifier = _compile_matcher({v for s in series for v in s.tags.identifiers})
        self._has_person_name = _compile_matcher({v for s in series for v in s.tags.person_names})
        # Salted with a UID that is not stored, to prevent a dictionary attack.
        self._salt = min((scan.tags.uid for scan in series), default=self._index.salt)

    def anonymize_name(self, name: str) -> str:
        has_uid = not self._uids.isdisjoint(re.findall(r"\d+(?:\.\d+)+", name))
        # Any other, since files are also named after UIDs that an anonymiser has since replaced.
        has_uid = has_uid or bool(self._uids and _UID.search(name))
        is_private = has_uid or self._has_identifier(name) or self._index.has_match(name)
        return self.make_pseudonym(name) if is_private else name

    def anonymize_path(self, path: str) -> str:
        return "/".join(map(self.anonymize_name, path.split("/")))

    def replace_person_name(self, name: str) -> str:
        """For an id that the user chose, and which may therefore equal the PatientID."""
        return self.make_pseudonym(name) if self._has_person_name(name) else name

    def make_pseudonym(self, name: str) -> str:
        return "anon-" + hashlib.sha256(f"{self._salt}/{name}".encode()).hexdigest()[:10]


def _compile_matcher(identifiers: set[str]) -> Callable[[str], bool]:
    """A function that tests whether a name holds one of `identifiers`."""
    spellings = (plain for value in identifiers for plain in _fold_accents(value))
    pattern = re.compile("|".join(map(_build_identifier_regex, spellings)))
    return lambda name: bool(pattern.pattern) and any(map(pattern.search, _fold_accents(name)))


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def _fold_accents(text: str) -> set[str]:
    """The lowercase spellings of `text` without accents, with and without ae for a-umlaut."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    spellings = (letters, letters.replace("\N{COMBINING DIAERESIS}", "e"))
    return {"".join(c for c in each if not unicodedata.combining(c)) for each in spellings}


def _build_identifier_regex(value: str) -> str:
    """Matches doe in johndoe, li wu in li_wu, and 001234 in id1234, but not 1234 in 51234."""
    if value.isdigit():
        digits = value.lstrip("0")
        return rf"(?<!\d){f'0*{digits}' if len(digits) >= 4 else value}(?!\d)"
    return r"[\W_]*".join(map(re.escape, _split_words(value))) or re.escape(value)
