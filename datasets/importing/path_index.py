"""Finding files by a path that a manifest or an annotation spells in its own way."""

import posixpath
from collections.abc import Iterable

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.names import get_stem, normalize_text


class PathIndex[Item]:
    def __init__(self, entries: Iterable[tuple[str, Item]]) -> None:
        listed = list(entries)
        self._exact = group_values(listed)
        folded = [(path.casefold(), item) for path, item in listed]
        self._tiers = [
            (group_values(tier), group_values((t, i) for p, i in tier for t in _list_tails(p)))
            for tier in (folded, [(get_stem(path), item) for path, item in folded])
        ]

    def find_exact(self, path: str) -> list[Item]:
        return list(dict.fromkeys(self._exact.get(normalize_path(path), ())))

    def find_similar(self, path: str) -> list[Item]:
        """Ignoring case, one path is the end of the other. `path` may lack the extension."""
        if items := self.find_exact(path):
            return items
        key = normalize_path(path).casefold()
        for by_path, by_tail in self._tiers:
            lookups = [by_path.get(key), by_tail.get(key), *map(by_path.get, _list_tails(key))]
            if items := next(filter(None, lookups), []):
                break
        return list(dict.fromkeys(items))


def normalize_path(path: str) -> str:
    return posixpath.normpath(normalize_text(path).replace("\\", "/"))


def _list_tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
