"""Images that an annotation lists without any object: negatives, or frames that nobody labelled."""

from collections.abc import Sequence

from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.readers.annotations import AnnotationScan

_EMPTY_ERROR = (
    "Most images have an annotation without any object, as when a tool lists every frame of a "
    "video. If they were not labelled, pass --empty skip; if they show no object, --empty keep."
)


def remove_empty_annotations(
    pairs: Sequence[ScanPair], options: ImportOptions, diagnostics: ImportDiagnostics
) -> list[ScanPair]:
    """The pairs to import. By default all, but a majority of empty annotations is an error."""
    empty = {
        pair: pair.image
        for pair in pairs
        if isinstance(pair.mask, AnnotationScan) and not pair.mask.segments
    }
    if len(empty) == len(pairs):  # rejected later, as every mask is empty
        return list(pairs)
    if options.empty == "skip":
        diagnostics.skipped["image with an empty annotation"] += (s.name for s in empty.values())
        return [pair for pair in pairs if pair not in empty]
    if options.empty is None and 2 * len(empty) > len(pairs):
        for image in empty.values():
            diagnostics.add_error(_EMPTY_ERROR, image.path)
    return list(pairs)
