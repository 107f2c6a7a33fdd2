"""Writing the pairs of an ambiguous import as a manifest, for the user to correct."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.mask_group import list_members
from normsweep.datasets.importing.names import list_distinct_parts
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import ScanInventory
from normsweep.datasets.importing.subjects import BY_MANIFEST

_COLUMNS = ("image", "mask", "subject", "channel", "label")
_OPTIONAL_COLUMNS = ("case", "fold", "stratum", "split", "spacing", "issuer")
_FORMULA = re.compile(r"[=+\-@\s]")  # a spreadsheet would evaluate a cell that starts like this

Row = dict[str, str | int | None]


def write_draft(
    inventory: ScanInventory,
    cases: Mapping[ScanPair, str | None],
    store: Path,
    diagnostics: ImportDiagnostics,
) -> None:
    """Beside `store`. An existing file is never replaced, since it may have been corrected."""
    rows = list(_generate_rows(inventory, cases))
    # Empty cells then fall back to --subject and the names.
    if not all(row.get("subject") for row in rows if row["image"] and row["mask"]):
        rows = [row | {"subject": None} for row in rows]
    columns = [*_COLUMNS, *(name for name in _OPTIONAL_COLUMNS if any(r.get(name) for r in rows))]
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({name: _escape_cell(name, cell) for name, cell in row.items()} for row in rows)
    content = text.getvalue().encode("utf-8-sig")
    for number in count(1):
        path = store.with_name(f"{store.stem}.draft{'' if number == 1 else f'-{number}'}.csv")
        if not os.path.lexists(path):
            with suppress(FileExistsError), path.open("xb") as file:
                file.write(content)
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            break
    diagnostics.add_error(
        "Alternatively, correct this draft manifest, and repeat the command with it as --manifest. "
        "Rows with the same image are its masks: give each a label, or none to merge them.",
        path,
    )


def _generate_rows(inventory: ScanInventory, cases: Mapping[ScanPair, str | None]) -> Iterator[Row]:
    proposed = set()
    for mask, pairs in inventory.unassigned.items():
        proposed.update(pairs)
        names = [pair.image.name for pair in pairs]
        if not pairs:
            yield {"image": None, "mask": mask.name}
        for name, channel in zip(names, list_distinct_parts(names) if pairs else (), strict=True):
            yield {"image": name, "mask": mask.name, "channel": channel or "image"}
    for pair in inventory.images:
        if pair.mask or pair not in proposed:
            yield from _generate_pair_rows(pair, cases.get(pair), inventory)


def _generate_pair_rows(
    pair: ScanPair, case: str | None, inventory: ScanInventory
) -> Iterator[Row]:
    masks = [(m.scan.name, m.label) for m in list_members(pair.mask)] if pair.mask else []
    if len(masks) > 1 and pair in inventory.unconfirmed:
        parts = list_distinct_parts([name for name, _ in masks])
        if all(re.search(r"[^\W\d_]", part) for part in parts):
            masks = [(name, part) for (name, _), part in zip(masks, parts, strict=True)]
    channels = inventory.channel_names if len(inventory.channel_names) == len(pair.images) else ()
    spacing = filter(None, [*(pair.pixel_mm or ()), pair.slice_mm])
    # A manifest's subjects get no pseudonyms, so DICOM's ids must not become those.
    is_private = pair.tags and pair.subject_source != BY_MANIFEST
    fields: Row = {
        "subject": None if is_private else pair.subject,
        "case": None if is_private else case,
        "fold": pair.fold,
        "stratum": pair.stratum,
        "split": "test" if pair.holdout else None,
        "spacing": " x ".join(map(str, spacing)),
        "issuer": pair.issuer,
    }
    for index, scan in enumerate(pair.images):
        channel = channels[index] if channels else index + 1 if len(pair.images) > 1 else None
        for mask, label in masks or [("", None)]:
            yield fields | {"image": scan.name, "mask": mask, "channel": channel, "label": label}


def _escape_cell(column: str, cell: str | int | None) -> str | int | None:
    if not (isinstance(cell, str) and _FORMULA.match(cell)):
        return cell
    return f"./{cell}" if column in ("image", "mask") else f"'{cell}"
