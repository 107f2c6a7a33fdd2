"""Listing the scans below a directory or in an archive."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.dicom_listing import DicomListing
from normsweep.datasets.importing.names import get_stem, natural_sort_key, normalize_text
from normsweep.datasets.readers import dicom
from normsweep.datasets.readers.archives import extract_archive, is_archive
from normsweep.datasets.readers.arrays import ARRAY_SUFFIXES
from normsweep.datasets.readers.contours import CONTOUR_NAME
from normsweep.datasets.readers.itk import ITK_SUFFIXES, ItkScan
from normsweep.datasets.readers.json_masks import read_json_masks
from normsweep.datasets.readers.nifti import NIFTI_SUFFIXES, NiftiScan
from normsweep.datasets.readers.raster import RASTER_SUFFIXES, RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.temporary_directory import create_temporary_directory
from normsweep.utils.errors import DataError

# One scan per file. DICOM and array files must be opened to list their scans.
READERS: dict[tuple[str, ...], Callable[[Path, str], Scan]] = {
    RASTER_SUFFIXES: RasterScan,
    NIFTI_SUFFIXES: NiftiScan,
    ITK_SUFFIXES: ItkScan,
}
_IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "dicomdir"}
_VOXEL_SUFFIXES = (".img", ".img.gz", ".raw", ".zraw", ".raw.gz")  # read through their headers
_DOCUMENT_SUFFIXES = (".md", ".txt", ".pdf", ".xlsx", ".xls")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str  # relative to SOURCE


@dataclass
class FileListing:
    scans: list[Scan] = field(default_factory=list)
    arrays: list[SourceFile] = field(default_factory=list)
    contours: list[SourceFile] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    dataset_jsons: list[Path] = field(default_factory=list)
    unreadable: list[tuple[str, DataError]] = field(default_factory=list)
    has_top_directory: bool = False  # an archive's single top directory, whose name is ignored

    @property
    def names(self) -> list[str]:
        files: list[Scan | SourceFile] = [*self.scans, *self.arrays, *self.contours]
        return [*(file.name for file in files), *(name for name, _ in self.unreadable)]

    def extract_files(self, predicate: Callable[[str], bool]) -> "FileListing":
        """Move the files whose name satisfies `predicate` to a listing of their own."""
        selected = set(filter(predicate, self.names))
        extracted = FileListing(tables=self.tables, has_top_directory=self.has_top_directory)
        for kind in ("scans", "arrays", "contours"):
            files = getattr(self, kind)
            setattr(extracted, kind, [file for file in files if file.name in selected])
            setattr(self, kind, [file for file in files if file.name not in selected])
        extracted.unreadable = [entry for entry in self.unreadable if entry[0] in selected]
        self.unreadable = [entry for entry in self.unreadable if entry[0] not in selected]
        return extracted


@dataclass(frozen=True)
class SourceRoot:
    path: Path
    archive: Path | None = None  # that was extracted to `path`


@contextmanager
def open_source(source: Path, temporary_root: Path | None = None) -> Iterator[SourceRoot]:
    """Yield `source` or, for an archive, a directory in `temporary_root` with its files."""
    if not source.exists():
        raise DataError(f"{source}: no such file or directory.")
    if not is_archive(source):
        yield SourceRoot(source)
        return
    parent = temporary_root or Path(tempfile.gettempdir())
    with create_temporary_directory(parent, source) as directory:
        extract_archive(source, directory)
        yield SourceRoot(directory, source)


def list_files(
    root: SourceRoot, diagnostics: ImportDiagnostics, exclude: Sequence[Path] = ()
) -> FileListing:
    listing = FileListing()
    dicom_files = DicomListing(diagnostics)
    files = sorted(_walk_files(root.path, exclude), key=lambda file: natural_sort_key(file.name))
    top_names = {file.name.split("/")[0] for file in files}
    listing.has_top_directory = bool(root.archive) and len(top_names) == 1
    for file in files:
        name = file.path.name.lower()
        if reader := next((r for suffixes, r in READERS.items() if name.endswith(suffixes)), None):
            listing.scans.append(reader(file.path, file.name))
        elif name.endswith(ARRAY_SUFFIXES):
            listing.arrays.append(file)
        elif CONTOUR_NAME.search(name):
            listing.contours.append(file)
        elif name.endswith(".csv"):
            listing.tables.append(file.path)
        elif name == "dataset.json":
            listing.dataset_jsons.append(file.path)
        elif name.endswith(".json"):
            try:
                listing.scans += read_json_masks(file.path, file.name)
            except DataError as error:
                listing.unreadable.append((file.name, error))
        elif name.endswith(dicom.DICOM_SUFFIXES) or dicom.has_dicom_signature(file.path):
            try:
                dicom_files.add_file(file.path, file.name)
            except DataError as error:
                listing.unreadable.append((file.name, error))
        elif name.endswith(".mat") and file.path.with_suffix(".hdr").exists():
            continue  # an Analyze volume's affine
        elif not name.endswith((*_VOXEL_SUFFIXES, *_DOCUMENT_SUFFIXES)):
            diagnostics.skipped["file of an unknown format"].append(file.name)
    listing.scans += dicom_files.build_scans()
    return listing


def split_scan_path(scan: Scan | SourceFile, has_top_directory: bool) -> tuple[list[str], str]:
    """A scan's directories and stem. A series of several files has no stem."""
    *directories, file_name = scan.name.split("/")
    is_series = isinstance(scan, Scan) and len(set(scan.source_names)) > 1
    return directories[has_top_directory:], "" if is_series else get_stem(file_name)


def _walk_files(root: Path, exclude: Sequence[Path]) -> Iterator[SourceFile]:
    if not root.is_dir():
        yield SourceFile(root, normalize_text(root.name))
        return
    excluded = {path.resolve() for path in exclude}
    directories: list[tuple[Path, str, frozenset[Path]]] = [(root, "", frozenset())]
    while directories:
        directory, prefix, ancestors = directories.pop()
        resolved = directory.resolve()
        if resolved in ancestors or (prefix and resolved in excluded):  # symlink cycle
            continue
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name.lower() in _IGNORED_NAMES:
                    continue
                path, name = directory / entry.name, prefix + normalize_text(entry.name)
                if entry.is_dir():
                    directories.append((path, f"{name}/", ancestors | {resolved}))
                elif not entry.is_file() and entry.is_symlink():
                    raise DataError(
                        f"{path} is a broken symbolic link. Restore its target or remove it."
                    )
                elif entry.is_file() and not (excluded and resolved / entry.name in excluded):
                    yield SourceFile(path, name)
