"""Naming sweeps without their local paths, in a table that is meant for publication."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd


def shorten_sweep_paths(table: pd.DataFrame, directories: Sequence[Path]) -> pd.DataFrame:
    """Keep only the last components of each directory: the fewest that tell it from the others."""
    resolved = {path: path.resolve().parts for path in directories}
    names = {}
    for path, parts in resolved.items():
        others, count = set(resolved.values()) - {parts}, 1
        while any(other[-count:] == parts[-count:] for other in others):
            count += 1
        if len(path.parts) > 1:  # a bare name reveals nothing, and could match other text
            names[str(path)] = Path(*parts[-count:]).as_posix()
    if not names:
        return table
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def shorten_paths(text: str) -> str:
        return pattern.sub(lambda match: names[match[0]], text)

    if "sweep" in table:
        table = table.assign(sweep=table["sweep"].map(shorten_paths))
    table = table.copy()
    table.attrs["notes"] = list(map(shorten_paths, table.attrs["notes"]))
    table.attrs["classes"] = {shorten_paths(p): v for p, v in table.attrs["classes"].items()}
    return table
