"""Detecting a source that holds its volumes a second time, as 2D slices."""

import re
import shlex
from collections.abc import Sequence

from normsweep.datasets.importing.pair import ScanPair
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

_SLICE_SUFFIX = r"[ _./-]+(?:(?:slice|z)[ _-]?)?\d+"


def check_sliced_copies(pairs: Sequence[ScanPair]) -> None:
    """Raise DataError with an --images for the volumes, and one for the slices."""
    volumes = [pair for pair in pairs if not (pair.is_2d or pair.error)]
    slices = [pair for pair in pairs if pair.is_2d]
    by_name = {pair.name.parts[-1]: pair for pair in volumes if pair.name.parts}
    copies = {}
    for pair in slices if by_name else ():
        name = re.sub(f"(?i){_SLICE_SUFFIX}$", "", "/".join(pair.name.parts))
        if volume := by_name.get(name.rpartition("/")[2]):
            copies[volume] = f"{volume.image.name} and {pair.image.name}"
    if not copies:
        return
    volume_names, slice_names = ([pair.image.name for pair in each] for each in (volumes, slices))
    slice_regex = _find_regex(slice_names, volume_names)
    volume_regex = _find_regex(volume_names, slice_names) or f"^(?!.*{slice_regex})"
    if slice_regex:
        raise DataError(
            f"SOURCE holds {format_count(len(copies), 'scan')} both as a volume and as slices: "
            f"{format_list(list(copies.values()))}. Pass --images {shlex.quote(volume_regex)} for "
            f"the volumes, or --images {shlex.quote(slice_regex)} for the slices."
        )


def _find_regex(selected: Sequence[str], others: Sequence[str]) -> str | None:
    *directories, file_name = selected[0].split("/")
    candidates = [f"(^|/){re.escape(name)}/" for name in directories]
    candidates += [rf"\.{re.escape(file_name.partition('.')[2])}$", "(?i:slice)"]
    candidates += [rf"{_SLICE_SUFFIX * count}\.[^/]+$" for count in (1, 2, 3)]
    for regex in map(re.compile, candidates):
        if all(map(regex.search, selected)) and not any(map(regex.search, others)):
            return regex.pattern
    return None
