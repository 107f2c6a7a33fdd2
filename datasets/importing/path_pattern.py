"""Path patterns such as {subject}/segmentations/{label}.nii.gz."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from normsweep.datasets.importing.names import get_split, get_stem, normalize_text

ID_FIELDS = ("subject", "case", "slice")  # equal for an image and its masks
_PLACEHOLDER = re.compile(r"\{([^\W\d][^{}:]*)(?::([^{}]*))?\}")
_TOKEN = re.compile(rf"{_PLACEHOLDER.pattern}|(?<![^/])\*\*/|/\*\*$|\*+|.", re.S)
_WILDCARDS = {"**/": "(?:[^/]+/)*", "/**": "(?:/.+)?"}


class PathMatch(NamedTuple):
    fields: dict[str, str]
    wildcards: tuple[str, ...]  # the path's split, then the text of each *
    unlabelled_path: str  # without the text of {label}


@dataclass(frozen=True)
class PathPattern:
    """Matches a file's path or its directory, below any directories of splits."""

    pattern: str
    # The number of leading directories that hold every file, and may be left out of `pattern`.
    common_depth: int = field(default=0, compare=False)

    def __str__(self) -> str:
        return self.pattern

    @classmethod
    def from_text(cls, text: str, part_field: str) -> "PathPattern":
        """Raises ValueError for a placeholder other than `part_field` and those of ids."""
        pattern = cls(re.sub(r"^(\./)+|/+$", "", normalize_text(text).replace("\\", "/")))
        allowed = (*ID_FIELDS, part_field)
        if unknown := [f"{{{name}}}" for name in pattern.fields if name not in allowed]:
            expected = ", ".join(f"{{{name}}}" for name in allowed)
            raise ValueError(f"expected the placeholders {expected}, got {', '.join(unknown)}")
        channels = [name.casefold() for name in pattern.fields.get("channel", ())]
        if len(set(channels)) < len(channels) or re.search("[*?]", "".join(channels)):
            raise ValueError("expected distinct channel names without wildcards")
        return pattern

    @property
    def fields(self) -> dict[str, tuple[str, ...]]:
        """The alternatives that each placeholder lists, as in {channel:t1|t2}."""
        fields: dict[str, tuple[str, ...]] = {}
        for name, choices in _PLACEHOLDER.findall(self.pattern):
            listed = tuple(filter(None, map(str.strip, re.split("[|,]", choices))))
            fields[name] = fields.get(name) or listed
        return fields

    def list_shared_ids(self, other: "PathPattern") -> list[str]:
        return [name for name in ID_FIELDS if name in self.fields and name in other.fields]

    def restrict_channels(self, names: Sequence[str]) -> "PathPattern":
        """With `names` as the alternatives of {channel}, unless it lists some."""
        if self.fields.get("channel") or not names:
            return self
        text = self.pattern.replace("{channel}", f"{{channel:{'|'.join(names)}}}", 1)
        return PathPattern(text, self.common_depth)

    def search(
        self, path: str, *, min_label_length: int = 1, is_lazy: bool = False
    ) -> PathMatch | None:
        """{channel} and {label} take the shortest text, and ids the longest unless `is_lazy`."""
        regex, split = _compile_pattern(self, min_label_length, is_lazy), ""
        parts = path.split("/")
        for start, part in enumerate(parts):
            prefix, rest = path[: len(path) - len("/".join(parts[start:]))], "/".join(parts[start:])
            directory, _, file_name = rest.rpartition("/")
            for text, extra in ((rest, ()), (directory, (get_stem(file_name),))):
                if match := regex.fullmatch(text):
                    groups = match.groupdict()
                    fields = {k: get_stem(v) for k, v in groups.items() if not k.startswith("_")}
                    wildcards = [v for k, v in groups.items() if k.startswith("_")]
                    if label := fields.get("label"):
                        offset = match.start("label")
                        rest = rest[:offset] + rest[offset + len(label) :]
                    return PathMatch(fields, (split, *wildcards, *extra), prefix + rest)
            if start >= self.common_depth and not (split := get_split(part) or ""):
                break
        return None


def is_path_pattern(text: str, *, may_be_regex: bool) -> bool:
    """No regular expression starts with an asterisk."""
    return bool(_PLACEHOLDER.search(text)) or "*" in (text[:1] if may_be_regex else text)


def split_literal_directory(pattern: str) -> tuple[str, str]:
    """The leading directories that have no placeholder or wildcard, and the rest."""
    head, separator, _ = re.split(r"[{*?]", pattern)[0].rpartition("/")
    return head + separator, pattern.removeprefix(head + separator)


@lru_cache(256)
def _compile_pattern(pattern: PathPattern, min_label_length: int, is_lazy: bool) -> re.Pattern[str]:
    defaults: Mapping[str, str] = {
        "slice": r"\d+",
        "channel": "[^/]+?",
        "label": f"[^/]{{{min_label_length},}}?",
    }
    pieces, fields = [], pattern.fields
    for index, token in enumerate(_TOKEN.finditer(pattern.pattern)):
        if (name := token[1]) in fields:
            choices = "|".join(map(_translate_glob, fields.pop(name)))
            body = choices or defaults.get(name, "[^/]+?" if is_lazy else "[^/]+")
            pieces.append(f"(?P<{name}>{body})")
        elif name:
            pieces.append(f"(?P={name})")
        elif "*" in token[0]:
            pieces.append(f"(?P<_{index}>{_WILDCARDS.get(token[0], '[^/]*')})")
        else:
            pieces.append(_translate_glob(token[0]))
    return re.compile("".join(pieces), re.I)


def _translate_glob(text: str) -> str:
    return re.escape(text).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
