"""Parsing a path: its role (image or mask), its pairing key and its split."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile

from normsweep.datasets.readers.arrays import ARRAY_SUFFIXES
from normsweep.datasets.readers.dicom import DICOM_SUFFIXES
from normsweep.datasets.readers.itk import ITK_SUFFIXES
from normsweep.datasets.readers.nifti import NIFTI_SUFFIXES
from normsweep.datasets.readers.raster import RASTER_SUFFIXES

MASK_WORDS = (
    r"masks?|labels?|labelmaps?|lbls?|gts?|segs?|segmentations?|annotations?"
    r"|ground[ _-]?truths?|truths?"
)
IMAGE_WORDS = r"images?|imgs?|imaging|scans?|volumes?|vols?|raw|dicoms?|dcm|originals?|inputs?"
SEPARATOR = r"[\s!-/:-@\[-`{-~\u2010-\u2015]"  # whitespace, ASCII punctuation and dashes
WORD = re.compile(r"[^\W_]+")
_SPLITS = {
    "train": "tr|train|training",
    "val": "va|val|valid|validation",
    "test": "ts|test|testing",
}


def _compile_words(words: str) -> re.Pattern[str]:
    return re.compile(rf"[ _.-]*[(\[]?(?<![^\W\d_])(?:{words})(?![^\W\d_])[)\]]?", re.I)


_MASK_PATTERN, _IMAGE_PATTERN = _compile_words(MASK_WORDS), _compile_words(IMAGE_WORDS)
_ROLE_PATTERN = _compile_words(f"{MASK_WORDS}|{IMAGE_WORDS}")
_SUFFIXES = (*RASTER_SUFFIXES, *NIFTI_SUFFIXES, *ITK_SUFFIXES, *ARRAY_SUFFIXES, *DICOM_SUFFIXES)
_EXTENSION_PATTERN = re.compile(rf"(?<=.)(?:{'|'.join(map(re.escape, _SUFFIXES))})+$", re.I)


@dataclass(frozen=True)
class ScanName:
    key: tuple[str, ...]  # equal for an image and its mask
    parts: tuple[str, ...]  # the directories and stem that distinguish it from other files
    stem: str
    in_mask_directory: bool
    has_mask_word: bool
    split: str | None

    @property
    def directory_key(self) -> tuple[str, ...]:
        return self.key[:-1] if self.stem else self.key

    def remove_directories(self, keys: Collection[str]) -> "ScanName":
        directories = tuple(key for key in self.directory_key if key not in keys)
        return replace(self, key=(*directories, *self.key[len(self.directory_key) :]))

    @classmethod
    def from_path(cls, directories: Sequence[str], stem: str, common_depth: int) -> "ScanName":
        """The first `common_depth` directories hold every file, so their names are ignored."""
        key, parts, in_mask_directory, split = [], [], False, None
        for depth, directory in enumerate(directories):
            remainder, is_mask, directory_split = _parse_directory(directory)
            key.append(directory_split or remainder)
            if depth >= common_depth:
                in_mask_directory = in_mask_directory if is_mask is None else is_mask
                split = directory_split or split
                parts += [directory] if remainder and not directory_split else []
        remainder = _strip_role_words(stem)
        parts += [stem] if remainder else []
        return cls(
            key=tuple(part for part in [*key, remainder] if part),
            parts=tuple(parts),
            stem=stem if remainder else "",
            in_mask_directory=in_mask_directory,
            has_mask_word=has_mask_word(stem),
            split=split,
        )


@lru_cache(1024)
def _parse_directory(directory: str) -> tuple[str, bool | None, str | None]:
    """Its name without role words, whether it holds masks (None if unknown), and its split."""
    directory = re.sub(r"(?i)^(images|labels)(tr|ts|va)$", r"\1_\2", directory)
    remainder = _strip_role_words(directory)
    is_mask = has_mask_word(directory) or (False if _IMAGE_PATTERN.search(directory) else None)
    for split, words in _SPLITS.items():
        if re.fullmatch(rf"(?:{words})[ _-]?(?:data)?(?:set)?", remainder):
            return remainder, is_mask, split
    return remainder, is_mask, None


def _strip_role_words(text: str) -> str:
    """p1_mask1 becomes p1_1, since p11 is another image."""
    text = re.sub(r"(?<=\d)\0+(?=\d)", "_", _ROLE_PATTERN.sub("\0", text))
    return text.replace("\0", "").strip(" _.-").casefold()


def has_mask_word(text: str) -> bool:
    return bool(_MASK_PATTERN.search(text))


def get_split(directory: str) -> str | None:
    return _parse_directory(directory)[2]


def get_stem(file_name: str) -> str:
    return _EXTENSION_PATTERN.sub("", file_name)


def get_common_depth(directories: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*directories, strict=False))))


def get_common_prefix(first: str, second: str) -> str:
    return first[: get_common_depth([first, second])]


def find_common_affixes(texts: Sequence[str], token: str = r"[^\W_]+|.") -> tuple[str, str]:
    """The whole tokens that all `texts` start with, and those that they end with after them."""
    tokens = [re.findall(token, text, re.S) for text in texts]
    start = get_common_depth(tokens)
    end = len(tokens[0]) - get_common_depth([each[start:][::-1] for each in tokens])
    return "".join(tokens[0][:start]), "".join(tokens[0][end:])


def list_distinct_parts(paths: Sequence[str]) -> list[str]:
    """What distinguishes each path from the others, such as t1 and t2."""
    stems = list(map(get_stem, paths))
    prefix, suffix = find_common_affixes(stems)
    return [stem.removeprefix(prefix).removesuffix(suffix).strip(" _.-/") for stem in stems]


def mask_other_words(path: str, words: Collection[str]) -> str:
    """With one * for each run of words that are not in `words`."""
    masked = WORD.sub(lambda word: word[0] if word[0] in words else "*", path)
    return re.sub(r"\*([ _.-]*\*)+", "*", masked)


def normalize_text(text: str) -> str:
    """To NFC, since macOS uses NFD, with undecodable bytes escaped."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def normalize_id(text: str) -> str:
    """Equal for ids that differ in case or leading zeros, which spreadsheets drop."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", text.casefold())


def canonicalize_id(text: str) -> str:
    """Equal for ids that differ in case, accents, separators, leading zeros or a float's `.0`."""
    text = re.sub(r"[\u0300-\u036f]|(?<=\d)\.0$", "", unicodedata.normalize("NFKD", text))
    return re.sub(r"(?<!\d)_|_(?!\d)", "", re.sub(f"{SEPARATOR}+", "_", normalize_id(text)))


def natural_sort_key(text: str) -> list[int | str]:
    """Sorts 2.png before 10.png."""
    return [int(p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]+)", text))]


def contains_word(text: str, word: str) -> bool:
    return word.casefold() in text.casefold() and bool(
        re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", text, re.I)
    )
