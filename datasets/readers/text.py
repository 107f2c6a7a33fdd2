"""Decoding text files and CSV tables."""

import csv
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.utils.errors import DataError

MAX_TEXT_BYTES = 2**27
MAX_JSON_BYTES = 2**30
DELIMITERS = ",;\t|"


class DecodedText(NamedTuple):
    text: str
    is_unicode: bool  # if not, its non-ASCII characters are ambiguous


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> DecodedText:
    """By the byte order mark; without one, as UTF-8 if it is that, else as Windows-1252."""
    from bs4 import UnicodeDammit

    if path.stat().st_size > max_bytes:
        raise DataError(f"{path} exceeds the limit of {max_bytes >> 20} MB for a text file.")
    content = path.read_bytes() or b"\n"  # of an empty file, it would log that it cannot decode it
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text:
        raise DataError(f"{path} is not a text file. Save it as UTF-8 text or CSV.")
    return DecodedText(unicodedata.normalize("NFC", text), encoding.startswith("utf"))


def read_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not empty."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    with wrap_decode_errors(path):
        for row in reader:
            cells = [cell.replace("\xa0", " ").strip(" \t\n\u200b\ufeff") for cell in row]
            if any(cells):
                yield reader.line_num, cells
