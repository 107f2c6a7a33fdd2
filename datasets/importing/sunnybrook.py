"""Pairing Sunnybrook's contour files with DICOM slices.

A contour's directory gives its subject, and its name the instance number, but not the series.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.listing import SourceFile
from normsweep.datasets.importing.manifest import Manifest
from normsweep.datasets.importing.names import normalize_id, normalize_text
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import UNSELECTED_MASK, ScanInventory
from normsweep.datasets.importing.subjects import BY_CONTOUR_DIRECTORY
from normsweep.datasets.readers.contours import CONTOUR_NAME, ContourScan
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.text import DELIMITERS, read_rows, read_text
from normsweep.utils.errors import DataError

_GENERIC_DIRECTORY = re.compile(r"([io]-)?contours?(-manual|files)?|IRCCI-expert", re.I)
_NO_SLICE_ERROR = (
    "These contours have no DICOM slice. Add it, and put the table that joins the two kinds of "
    "subject id (scd_patientdata.csv) beside the directories; or remove the contour."
)
_AMBIGUOUS_SERIES_ERROR = (
    "These contours fit several series. Give --manifest a CSV with the columns subject and "
    "series (its directory or number), or choose with --images REGEX."
)


def pair_contours(
    inventory: ScanInventory,
    contours: Sequence[SourceFile],
    tables: Sequence[Path],
    kind: str,
    manifest: Manifest | None,
    diagnostics: ImportDiagnostics,
) -> None:
    """Replace the series in `inventory` by their slices, each with its contour if it has one."""
    series = [pair.image for pair in inventory.images if isinstance(pair.image, DicomScan)]
    unselected = {pair.image for pair in inventory.unselected if isinstance(pair.image, DicomScan)}
    parts = ((name, s) for s in (*series, *unselected) for name in set(s.path.absolute().parts))
    by_directory = group_values((normalize_id(normalize_text(name)), scan) for name, scan in parts)
    instances_by_subject: dict[str, dict[SourceFile, int]] = defaultdict(dict)
    for file in contours:
        name = CONTOUR_NAME.search(file.name)
        assert name
        if name["kind"].lower() == kind[0]:
            directories = reversed(file.path.absolute().parent.parts)
            subject = next(filterfalse(_GENERIC_DIRECTORY.fullmatch, directories))
            instances_by_subject[normalize_text(subject)][file] = int(name["instance"])
        else:
            diagnostics.skipped[f"contour other than the {kind} one"].append(file.name)
    aliases = _read_aliases(tables, {normalize_id(subject) for subject in instances_by_subject})
    parse_scan = inventory.parser.parse_scan
    slices = {s: [ScanPair([f], parse_scan(f)) for f in s.split_frames()] for s in series}
    for subject, instances in instances_by_subject.items():
        ids = {normalize_id(subject)}
        if normalize_id(subject) not in by_directory:
            ids = {name for name in aliases[normalize_id(subject)] if re.search(r"[a-z].*\d", name)}
        candidates = list(dict.fromkeys(s for name in ids for s in by_directory.get(name, [])))
        if candidates and unselected.issuperset(candidates):
            diagnostics.skipped[UNSELECTED_MASK] += [file.name for file in instances]
            continue
        candidates = [scan for scan in candidates if scan not in unselected]
        requested = manifest.get_series(subject, *ids) if manifest else None
        matches = _match_series(candidates, set(instances.values()), requested)
        if len(matches) > 1:
            names = "; ".join(f"{scan.path} (number {scan.tags.number})" for scan in matches)
            first = next(iter(instances))
            error = InputError(
                _AMBIGUOUS_SERIES_ERROR, f"{first.path} and the rest of {subject}: {names}"
            )
            inventory.unmatched.append((f"{subject}/{first.name}", error))
            continue
        numbers = (f.instance_number for s in matches for f in (*s.frames, *s.other_frames))
        singles = (pair for scan in matches for pair in slices[scan])
        by_instance = group_values(zip(numbers, singles, strict=True))
        for file, instance in instances.items():
            pairs = by_instance[instance]
            if len(pairs) == 1 and not pairs[0].mask:
                pairs[0].mask = ContourScan(file.path, file.name, pairs[0].image)
                pairs[0].subject, pairs[0].subject_source = subject, BY_CONTOUR_DIRECTORY
                continue
            error = InputError(_NO_SLICE_ERROR, file.path)
            if pairs:
                error = InputError(
                    "These contours share an instance number with another contour, or fit several "
                    "slices. Remove the copies.",
                    f"{file.path}: {', '.join(pair.image.name for pair in pairs)}",
                )
            inventory.unmatched.append((f"{subject}/{file.name}", error))
    others = [pair for pair in inventory.images if not pair.tags]
    inventory.images = [*others, *(pair for pairs in slices.values() for pair in pairs)]


def _match_series(
    series: list[DicomScan], instances: set[int], requested: str | None
) -> list[DicomScan]:
    matches = [s for s in series if instances & {frame.instance_number for frame in s.frames}]
    directories = {scan: "".join(scan.name.split("/")[-2:-1]) for scan in matches}
    if requested:
        ids = {s: map(normalize_id, (s.tags.number, directories[s])) for s in matches}
        return [scan for scan in matches if normalize_id(requested) in ids[scan]]
    # The contours were drawn on the short-axis cine.
    short_axis = [s for s in matches if "SAX" in f"{s.tags.description} {directories[s]}".upper()]
    return short_axis or matches


def _read_aliases(tables: Sequence[Path], subjects: set[str]) -> dict[str, set[str]]:
    """The other cells in each subject's row of any of `tables`."""
    aliases: dict[str, set[str]] = defaultdict(set)
    for table in tables:
        for delimiter in DELIMITERS:
            with suppress(DataError):  # most tables are about something else
                for _, cells in read_rows(table, read_text(table).text, delimiter):
                    row = set(map(normalize_id, cells))
                    for subject in row & subjects:
                        aliases[subject] |= row
    return aliases
