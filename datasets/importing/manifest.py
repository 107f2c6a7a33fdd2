"""A manifest: a CSV table of images, with their masks, subject, case, fold, split and spacing."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.names import (
    MASK_WORDS,
    contains_word,
    get_stem,
    normalize_id,
)
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.subjects import BY_MANIFEST
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.text import DELIMITERS, read_rows, read_text
from normsweep.datasets.readers.validation import MAX_MM, MIN_MM
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

_COLUMN_PATTERNS = {
    "file": "files?|file ?name|(file |image )?path|image( file| name)?",
    "case": "case( ?id)?",
    "subject": "(subject|patient)( ?id)?",
    "fold": "fold",
    "stratum": "stratum|strata",
    "split": "split",
    "spacing": "(pixel )?spacing( mm)?",
    "series": "series",
    "issuer": "issuer( of patient ?id)?",
    "channel": "channel( name)?",
    "label": "label|(class|structure)( name)?",
}
# Used only if no column has a title from `_COLUMN_PATTERNS["subject"]`.
_SUBJECT_SYNONYM = re.compile(r"(participant|person)([ _-]?id)?|(animal|mouse|donor)[ _-]?id", re.I)
# Such as image, image_t1, mask2 and liver mask. The other words name a channel or a class.
_PATH_TITLES = {
    role: re.compile(rf"(?:(.+) )?(?:{words})(?: ?(\d+)| (.+))?")
    for role, words in (("mask", MASK_WORDS), ("image", "images?|imgs?"))
}
_PATH_TITLE = re.compile(r"(mask|seg|segmentation)s?|.* ?(file ?name|file|path)")
_PATH_WORDS = re.compile(r" ?(file ?(name|path)?|path|name)s?$")
_KEY_COLUMNS = ("file", "case", "subject")  # the first present column identifies a row's images
_SPLITS = {"test": True, "testing": True, "holdout": True}
_SPLITS |= dict.fromkeys(("train", "training", "val", "valid", "validation"), False)
_MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_TEXT_COLUMNS = ("subject", "case", "stratum", "series", "issuer")
_MAX_TITLE_ROWS = 20


@dataclass(frozen=True)
class ManifestRow:
    line: int = field(compare=False)
    key: str
    images: tuple[tuple[str, str], ...]  # channel and path, if the manifest gives pairs
    masks: tuple[tuple[str | None, str], ...]  # label and path
    is_channel: bool  # other rows give the other channels
    fold: int | None
    holdout: bool | None
    spacing: tuple[float, ...]
    subject: str | None
    case: str | None
    stratum: str | None
    series: str | None
    issuer: str | None


class Manifest:
    def __init__(self, path: Path, diagnostics: ImportDiagnostics) -> None:
        """Raises DataError with all invalid rows, whose images would else seem to have none."""
        self.path, self._diagnostics = path, diagnostics
        if not path.is_file():
            raise DataError(f"{path}: no such manifest.")
        text, self._is_unicode = read_text(path)
        header, lines = _find_header(path, text)
        table = [(line, cells) for line, cells in lines if cells != header]  # joins repeat it
        if not table:
            raise DataError(f"{path} has a header, but no rows.")
        self._paths = _index_path_columns(header, [cells for _, cells in table])
        titles = ["" if n in self._paths else title for n, title in enumerate(header)]
        self._columns = columns = _index_columns(path, titles)
        if self._paths and not any(_get_cell(c, columns.get("subject")) for _, c in table):
            columns.pop("subject", None)  # as in a draft
        elif not self._paths:
            self._columns = columns = {
                k: n for k, n in columns.items() if k not in ("channel", "label")
            }
        self._key_column = (
            "file" if self._paths else next((k for k in _KEY_COLUMNS if k in columns), "")
        )
        if not self._key_column:
            raise DataError(f"{path}: the columns {format_list(header)} hold no file paths.")
        self._pair_rows: dict[Scan, Sequence[ManifestRow]] = {}
        used = {*columns.values(), *self._paths}
        filled = {n for _, cells in table for n, cell in enumerate(cells) if cell}
        if unused := [name for n, name in enumerate(header) if name and n in filled - used]:
            diagnostics.notes.append(f"Manifest columns not used: {', '.join(unused)}.")
        rows = []
        for line, cells in table:
            try:
                rows.append(self._parse_row(line, cells, len(header)))
            except DataError as error:
                diagnostics.add_exception(f"{path}, line {line}: {error}.")
        diagnostics.raise_errors()
        if any(row.fold == 0 for row in rows):
            diagnostics.notes.append("The manifest counts folds from 0: its fold 0 is fold 1 here.")
            rows = [row if row.fold is None else replace(row, fold=row.fold + 1) for row in rows]
        self.rows = list(dict.fromkeys(rows))
        self._index: dict[tuple[str, str], list[ManifestRow]] = defaultdict(list)
        for row in self.rows:
            parts = [part for part in row.key.replace("\\", "/").split("/") if part != "."]
            self._index["exact", "/".join(parts).strip("/")].append(row)
            self._index["loose", normalize_id("/".join(parts).strip("/"))].append(row)
            for start in range(1, len(parts)):
                self._index["tail", "/".join(parts[start:])].append(row)

    @property
    def has_pairs(self) -> bool:
        """Whether its rows name the files of each pair, which are otherwise inferred."""
        return bool(self._paths)

    def assign_rows(self, pair: ScanPair, rows: Sequence[ManifestRow]) -> None:
        self._pair_rows[pair.image] = rows

    def get_case_id(self, pair: ScanPair) -> tuple[str | None, str | None]:
        row = self._pair_rows[pair.image][0]
        return row.subject, row.case

    def get_series(self, *subjects: str) -> str | None:
        groups = (self._index.get(("loose", normalize_id(name))) for name in subjects)
        return next((rows[0].series for rows in groups if rows), None)

    def apply_rows(self, pairs: list[ScanPair]) -> None:
        """A pair that needs a row and has none is given an error."""
        self._check_encoding(pairs)
        if self.has_pairs:
            for pair in pairs:
                self._apply_pair_rows(pair)
            return
        key = self._key_column
        requires_rows = bool(self._columns.keys() & {"subject", "fold", "stratum"} - {key})
        # A row that matches one image exactly matches no other: 7 then does not match 007.
        stems = {get_stem(pair.image.name.rpartition("/")[2]) for pair in pairs}
        find_rows = partial(self._find_rows, stems_repeat=len(stems) < len(pairs))
        exact = {pair: find_rows(pair, loosely=False) for pair in pairs}
        exact_rows = {row for rows in exact.values() for row in rows}
        used = set()
        for pair in pairs:
            rows = exact[pair] or [r for r in find_rows(pair, loosely=True) if r not in exact_rows]
            used.update(rows)
            if len(rows) == 1:
                _apply_row(pair, rows[0], set_subject=key != "subject" or not pair.subject)
            elif rows:
                self._reject_rows(pair)
            elif requires_rows:
                message = f"{self.path} has no row whose {key} names these images. Add them."
                pair.error = pair.error or InputError(message, pair.image.path)
        if unused := [row.key for row in self.rows if row not in used]:
            note = f"{format_count(len(unused), 'manifest row')} named no labelled image"
            if used:
                self._diagnostics.notes.append(f"{note}: {format_list(unused)}.")
            else:
                self._diagnostics.add_exception(f"{self.path}: all {note} ({format_list(unused)}).")

    def check_test_rows(self, pairs: list[ScanPair]) -> None:
        """A misspelt test row would put its subject into training. `pairs` includes unlabelled."""
        if self.has_pairs or not (unmatched := {row for row in self.rows if row.holdout}):
            return
        without_row = []
        for pair in pairs:
            find_rows = partial(self._find_rows, pair, stems_repeat=False)
            rows = find_rows(loosely=False) or find_rows(loosely=True)
            unmatched.difference_update(rows)
            if pair.mask and not (rows or pair.error):
                without_row.append(pair)
        if unmatched:
            message = (
                f"{self.path} has test rows that match no image "
                f"({format_list(sorted(row.key for row in unmatched))}), and these images have no "
                "row. Correct or remove those rows, or add a row for each image."
            )
            for pair in without_row:
                pair.error = InputError(message, pair.image.path)

    def _apply_pair_rows(self, pair: ScanPair) -> None:
        """The rows of a pair may leave a cell empty, but not contradict each other."""
        rows, merged = self._pair_rows[pair.image], {}
        for name in ("fold", "holdout", "spacing", *_TEXT_COLUMNS):
            values = {value for row in rows if (value := getattr(row, name)) not in (None, ())}
            if len(values) > 1:
                self._reject_rows(pair)
            elif values:
                merged[name] = values.pop()
        if "subject" in self._columns and not any(row.subject for row in rows):
            message = f"subject is empty for these images in {self.path}. Fill it in."
            pair.error = pair.error or InputError(message, f"line {rows[0].line}: {rows[0].key}")
        _apply_row(pair, replace(rows[0], **merged), set_subject=True)

    def _reject_rows(self, pair: ScanPair) -> None:
        message = f"{self.path} has rows that disagree on these images. Keep one for each."
        pair.error = pair.error or InputError(message, pair.image.path)

    def _parse_paths(self, cells: list[str], role: str, name: str) -> list[tuple[str, str]]:
        """The name and path of each file. A cell may list several, and name none."""
        entries = []
        for index, (column_role, title) in self._paths.items():
            if (
                column_role == role
                and (cell := _get_cell(cells, index)).lower() not in _MISSING_VALUES
            ):
                paths = re.split(r"\s*[;|]\s*", cell)
                is_list = all(get_stem(path) != path for path in paths)
                entries += [(name or title, path) for path in (paths if is_list else [cell])]
        return entries

    def _parse_row(self, line: int, cells: list[str], column_count: int) -> ManifestRow:
        if any(cells[column_count:]):
            raise DataError(
                f"{len(cells)} cells, but the header has {column_count}. Quote any cell with a "
                "comma"
            )
        cell = dict.fromkeys(_COLUMN_PATTERNS, "")
        cell |= {name: _get_cell(cells, n) for name, n in self._columns.items()}
        required = () if self.has_pairs else self._columns.keys() & {self._key_column, "subject"}
        for name in _KEY_COLUMNS:
            if name in required and not cell[name]:
                raise DataError(f"{name} is empty. Fill it in, or remove the row")
            if re.fullmatch(r"\d[.,]\d+E\+\d+", value := cell[name]):
                raise DataError(f"a spreadsheet has rounded {name} to {value}. Save it as text")
        fold, split, spacing = (
            "" if cell[name].lower() in _MISSING_VALUES else cell[name].lower()
            for name in ("fold", "split", "spacing")
        )
        if fold and not re.fullmatch(r"\d{1,4}([.,]0+)?", fold):
            raise DataError(f"fold is {cell['fold']!r}, expected an integer")
        if split and split not in _SPLITS:
            raise DataError(f"split is {cell['split']!r}, expected train or test")
        if (millimetres := _parse_spacing(spacing)) is None:
            raise DataError(f"spacing is {cell['spacing']!r}, expected mm: 1.25 or 1.25 x 1.25 x 8")
        texts = {name: cell[name] or None for name in _TEXT_COLUMNS}
        number = int(re.split("[.,]", fold)[0]) if fold else None
        images = self._parse_paths(cells, "image", cell["channel"].casefold())
        if len({name for name, _ in images if name}) < len(images):
            images = [(str(index), path) for index, (_, path) in enumerate(images, 1)]
        masks = [
            (name or None, path) for name, path in self._parse_paths(cells, "mask", cell["label"])
        ]
        key = images[0][1] if images else cell[self._key_column]
        is_channel = bool(cell["channel"]) and len(images) == 1
        holdout = _SPLITS.get(split)
        return ManifestRow(
            line,
            key,
            tuple(images),
            tuple(masks),
            is_channel,
            number,
            holdout,
            millimetres,
            **texts,
        )

    def _check_encoding(self, pairs: list[ScanPair]) -> None:
        """A legacy encoding is ambiguous, so a path must confirm the spelling of non-ASCII ids."""
        ids = {name for row in self.rows for name in (row.subject, row.case) if name}
        non_ascii = sorted(name for name in ids if not name.isascii())
        if self._is_unicode or not non_ascii:
            return
        paths = "\n".join(pair.image.name for pair in pairs)
        cells = ids | {re.split(r"[/\\]", row.key)[-1] for row in self.rows}
        if not any(cell in paths for cell in cells if not cell.isascii()):
            raise DataError(
                f"{self.path} is not UTF-8, so the non-ASCII characters of "
                f"{format_list(non_ascii)} are ambiguous. Save it as CSV UTF-8."
            )

    def _find_rows(self, pair: ScanPair, *, loosely: bool, stems_repeat: bool) -> list[ManifestRow]:
        parts = pair.image.name.split("/")
        files = ["/".join(parts[start:]) for start in range(len(parts))]
        directories = ["/".join(parts[a:b]) for b in range(len(parts) - 1, 0, -1) for a in range(b)]
        stems = [get_stem(parts[-1]), pair.name.stem, pair.case]
        # With 1/1.png, 1/2.png and 2/1.png, the key `1` is the directory, not each first slice.
        short = [*directories, *stems] if stems_repeat else [*stems, *directories]
        names = [*files, *map(get_stem, files[:-1]), *short, pair.subject]
        if self._key_column == "subject" and pair.subject:
            names = [pair.subject, *directories]
        lookups = [("exact", files[0]), ("tail", files[0])]
        lookups += [("exact", name) for name in names if name]
        if loosely:
            lookups = [("loose", normalize_id(name)) for name in names if name]
        rows = next((self._index[key] for key in lookups if key in self._index), [])
        if len(rows) > 1:  # such as case ED, once for each subject
            named = [r for r in rows if r.subject and contains_word(pair.image.name, r.subject)]
            return named or rows
        return rows


def _apply_row(pair: ScanPair, row: ManifestRow, set_subject: bool) -> None:
    if row.subject and set_subject:
        pair.subject, pair.subject_source = row.subject, BY_MANIFEST
    pair.case = row.case or pair.case
    pair.fold, pair.stratum, pair.issuer = row.fold, row.stratum, row.issuer
    pair.holdout = pair.holdout if row.holdout is None else row.holdout
    if row.spacing:
        pair.pixel_mm = (row.spacing[0], row.spacing[:2][-1])
        pair.slice_mm = row.spacing[2] if len(row.spacing) == 3 else None


def _parse_spacing(text: str) -> tuple[float, ...] | None:
    # One comma between digits is a decimal comma, unless the cell has points too.
    is_list = "." in text or re.search(r"\d,\d+,\d", text)
    text = text.replace(",", " ") if is_list else re.sub(r",(?=\d)", ".", text)
    try:
        numbers = tuple(map(float, re.sub(r"mm|[x\u00d7;,\\()\[\]]", " ", text).split()))
    except ValueError:
        return None
    return numbers if len(numbers) <= 3 and all(MIN_MM <= mm <= MAX_MM for mm in numbers) else None


def _get_cell(cells: list[str], index: int | None) -> str:
    """Without the apostrophe that keeps a spreadsheet from evaluating it."""
    return "" if index is None or index >= len(cells) else re.sub(r"^'(?=[=+@-])", "", cells[index])


def _normalize_title(title: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", title.lower()))


def _match_path_title(title: str) -> tuple[str, str] | None:
    """The role of a column's files, and the channel or class that its title names."""
    words = _PATH_WORDS.sub("", _normalize_title(title))
    for role, pattern in _PATH_TITLES.items():
        if match := pattern.fullmatch(words):
            return role, "_".join(" ".join(filter(None, match.groups())).split())
    return ("image", "") if _match_column(title) == "file" else None


def _index_path_columns(header: list[str], table: list[list[str]]) -> dict[int, tuple[str, str]]:
    """The image and mask columns. Empty unless they give masks or channels."""
    columns = {}
    for index, title in enumerate(header):
        if match := _match_path_title(title):
            cells = (_get_cell(cells, index) for cells in table)
            first = next((cell for cell in cells if cell.lower() not in _MISSING_VALUES), "")
            # Only its cells tell mask_liver from mask_area, and a label's file from its name.
            is_path = get_stem(first) != first or re.search(r"[/\\].*\D|\D.*[/\\]|\.json$", first)
            words = _normalize_title(title)
            if is_path or _match_column(title) == "file" or _PATH_TITLE.fullmatch(words):
                columns[index] = match
    labels = [index for index in columns if _match_column(header[index]) == "label"]
    if labels and sum(role == "mask" for role, _ in columns.values()) > len(labels):
        del columns[labels[0]]  # it names the classes of another column's files
    roles = [role for role, _ in columns.values()]
    has_channels = roles.count("image") > 1 or "channel" in map(_match_column, header)
    return columns if "image" in roles and ("mask" in roles or has_channels) else {}


def _match_column(title: str) -> str | None:
    words = _normalize_title(title)
    return next((name for name, p in _COLUMN_PATTERNS.items() if re.fullmatch(p, words)), None)


def _find_header(path: Path, text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, below any title rows, and the rows after it."""
    for delimiter in DELIMITERS:
        rows = read_rows(path, text, delimiter)
        for _, cells in islice(rows, _MAX_TITLE_ROWS):
            known = {
                "subject" if _SUBJECT_SYNONYM.fullmatch(c) else _match_column(c) for c in cells
            } - {None}
            roles = [match[0] for match in map(_match_path_title, cells) if match]
            if (len(known) > 1 and known & set(_KEY_COLUMNS)) or ("image" in roles and roles[1:]):
                return cells, rows
    raise DataError(
        f"{path} needs a header with the columns image and mask, or with file, case or subject and "
        f"at least one more of {', '.join(list(_COLUMN_PATTERNS)[1:-2])}."
    )


def _index_columns(path: Path, header: list[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, title in enumerate(header):
        if (name := _match_column(title)) and columns.setdefault(name, index) != index:
            both = f"{header[columns[name]]} and {title}"
            raise DataError(f"{path} has two columns for {name}: {both}. Rename one.")
    for index, title in enumerate(header):
        if _SUBJECT_SYNONYM.fullmatch(title):
            columns.setdefault("subject", index)
    return columns
