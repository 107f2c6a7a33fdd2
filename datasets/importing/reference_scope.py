"""Choosing among images of one name: CVAT's tasks and subsets each have a frame_000000.PNG."""

from collections.abc import Sequence

from normsweep.datasets.importing.names import contains_word
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.readers.scan import Scan


class ReferenceScope:
    def __init__(self, annotations: Sequence[Scan], images: Sequence[ScanPair]) -> None:
        annotated = {name for scan in annotations for name in _get_directories(scan)}
        self._scopes = {pair: _get_directories(pair.image) & annotated for pair in images}

    def select_images(self, annotation: Scan, matches: list[ScanPair]) -> list[ScanPair]:
        """Those in no directory that is named like that of only other annotations.

        Of several, those whose directories its path names most, as instances_Train names Train.
        """
        own = _get_directories(annotation)
        matches = [pair for pair in matches if self._scopes[pair] <= own]
        if len(matches) < 2:
            return matches
        counts = {
            pair: sum(contains_word(annotation.name, name) for name in _get_directories(pair.image))
            for pair in matches
        }
        highest = max(counts.values())
        return [pair for pair in matches if counts[pair] == highest]


def _get_directories(scan: Scan) -> set[str]:
    return set(scan.name.casefold().split("/")[:-1])
