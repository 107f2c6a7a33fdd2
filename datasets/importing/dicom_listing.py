"""From DICOM files to series, without the files that are not their slices, and annotations."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.readers.dicom import (
    DicomFile,
    DicomFrame,
    DicomScan,
    HeaderReader,
    group_by_orientation,
    is_parallel,
    is_stack,
    join_series,
)
from normsweep.datasets.readers.dicom_annotation import DicomAnnotation
from normsweep.datasets.readers.dicom_seg import SegScan
from normsweep.datasets.readers.rtstruct import RtstructScan
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError

_ANNOTATION_READERS: dict[str, type[SegScan | RtstructScan]] = {
    "SEG": SegScan,
    "RTSTRUCT": RtstructScan,
}
_MAX_UNDECLARED_LOCALIZERS = 3  # one for each plane
_AUXILIARY, _DUPLICATE = "DICOM localizer, screenshot or report", "duplicate DICOM slice"


class DicomListing:
    def __init__(self, diagnostics: ImportDiagnostics) -> None:
        self._skipped, self._reader = diagnostics.skipped, HeaderReader()
        self._files: dict[tuple[Path, str], list[DicomFile]] = defaultdict(list)
        self._annotations: list[DicomAnnotation] = []

    def add_file(self, path: Path, name: str) -> None:
        """Raises DataError if its header is unreadable."""
        file = self._reader.read_file(path, name)
        if file.frames:
            self._files[path.parent, file.tags.uid or file.tags.patient_id].append(file)
        elif reader := _ANNOTATION_READERS.get(file.modality):
            annotation = reader(path, name, file.tags)
            with suppress(DataError):  # reported if it is used
                annotation = annotation.read_references()
            self._annotations.append(annotation)
        else:
            self._skipped["non-image DICOM file"].append(name)

    def build_scans(self) -> Iterator[Scan]:
        referenced = {uid for each in self._annotations for uid in each.references}
        series = {key: self._select_slices(files) for key, files in self._files.items()}
        volume_directories = {key[0] for key, (frames, _) in series.items() if _is_volume(frames)}
        for (directory, uid), (frames, others) in series.items():
            is_auxiliary = all(frame.is_auxiliary for frame in frames) and not _is_volume(frames)
            if is_auxiliary and directory in volume_directories and uid not in referenced:
                self._skip_frames(_AUXILIARY, frames)
            else:
                yield join_series([f.tags for f in self._files[directory, uid]], frames, others)
        yield from self._annotations

    def _select_slices(
        self, files: Sequence[DicomFile]
    ) -> tuple[list[DicomFrame], list[DicomFrame]]:
        """The slices of a volume and the other frames; or all frames, if there is no volume."""
        frames = [frame for file in self._remove_duplicates(files) for frame in file.frames]
        candidates = [frame for frame in frames if not frame.is_auxiliary]
        if not candidates or any(len(file.frames) > 1 for file in files):
            return frames, []
        typical = max(group_by_orientation(candidates), key=lambda g: (len(g), bool(g[0].corner)))
        is_slice = [not f.is_auxiliary and is_parallel(f, typical[0]) for f in frames]
        slices = [frame for frame, keep in zip(frames, is_slice, strict=True) if keep]
        others = [frame for frame, keep in zip(frames, is_slice, strict=True) if not keep]
        undeclared = sum(bool(frame.corner) and not frame.is_auxiliary for frame in others)
        is_majority = 2 * len(slices) > len(candidates)
        if not (is_majority and _is_volume(slices)) or undeclared > _MAX_UNDECLARED_LOCALIZERS:
            return frames, []
        self._skip_frames(_AUXILIARY, others)
        return slices, others

    def _remove_duplicates(self, files: Sequence[DicomFile]) -> Iterator[DicomFile]:
        """Of the copies of a slice, the one with the shortest name is kept."""
        groups = group_values((_get_instance_key(file.frames[0]), file) for file in files)
        duplicates: dict[str, DicomFrame] = {}
        for group in (group for group in groups.values() if len(group) > 1):
            digests = set()
            for file in sorted(group, key=lambda file: len(file.frames[0].name)):
                with suppress(DataError):  # reported if the series is read
                    if (digest := _hash_pixels(file)) in digests:
                        duplicates[file.frames[0].name] = file.frames[0]
                    digests.add(digest)
        self._skip_frames(_DUPLICATE, list(duplicates.values()))
        return (file for file in files if file.frames[0].name not in duplicates)

    def _skip_frames(self, reason: str, frames: Sequence[DicomFrame]) -> None:
        if frames:
            self._skipped[reason] += dict.fromkeys(frame.name for frame in frames)


def _is_volume(frames: Sequence[DicomFrame]) -> bool:
    return len(frames) > 1 and is_stack(frames)


def _get_instance_key(frame: DicomFrame) -> tuple[object, ...]:
    """A second export may give a slice a new UID."""
    is_identified = frame.corner and frame.instance_number is not None
    return frame.corner, frame.instance_number, None if is_identified else frame.uid or frame.name


def _hash_pixels(file: DicomFile) -> bytes:
    first = file.frames[0]
    pixels = DicomScan(first.path, first.name, file.tags, file.frames).load_pixels()
    return hashlib.sha256(pixels.tobytes()).digest()
