"""Tar and zip archives."""

import posixpath
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.utils.errors import DataError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_ENTRIES = 2_000_000
MAX_ENTRY_BYTES = 2**34
MAX_ARCHIVE_BYTES = 2**40
_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def extract_archive(archive: Path, directory: Path) -> None:
    """Extract into an empty directory, after validating every entry."""
    with wrap_decode_errors(archive):
        (_extract_zip if archive.suffix.lower() == ".zip" else _extract_tar)(archive, directory)


def _extract_tar(archive: Path, directory: Path) -> None:
    with tarfile.open(archive) as tar:
        entries = _validate_entries(archive, tar, directory)
        # tarfile treats a truncation between two entries as the end of the archive.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the end-of-archive marker is missing")
        tar.extractall(directory, entries, filter="data")


def _extract_zip(archive: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive) as file:
        infos = {_convert_zip_entry(file, info): info for info in file.infolist()}
        entries = _validate_entries(archive, infos, directory)
        # Links come last and become hard links to files, so that no path leads through one.
        for entry in sorted(entries, key=tarfile.TarInfo.issym):
            path = directory / posixpath.normpath(entry.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not entry.issym():
                with file.open(infos[entry]) as content, path.open("wb") as output:
                    shutil.copyfileobj(content, output, 2**20)
            elif (target := path.parent / entry.linkname).is_dir():
                raise ValueError(f"{entry.name!r} is a link to a directory")
            else:
                path.hardlink_to(target)


def _convert_zip_entry(file: zipfile.ZipFile, info: zipfile.ZipInfo) -> tarfile.TarInfo:
    """As a tar entry, so that tarfile's `data` filter can validate it."""
    entry = tarfile.TarInfo(info.filename.replace("\\", "/"))
    entry.size = info.file_size
    if not info.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag
            entry.name = entry.name.encode("cp437").decode()
    if stat.S_ISLNK(info.external_attr >> 16):
        entry.type, entry.linkname = tarfile.SYMTYPE, file.open(info).read(4096).decode()
    elif entry.name.endswith("/"):
        entry.type = tarfile.DIRTYPE
    return entry


def _validate_entries(
    archive: Path, entries: Iterable[tarfile.TarInfo], directory: Path
) -> list[tarfile.TarInfo]:
    """Return the files and links. Raises DataError past a size limit or for an unsafe path."""
    valid, unsafe, total = [], [], 0
    free_bytes = shutil.disk_usage(directory).free
    for count, entry in enumerate(entries, 1):
        total += entry.size
        if count > MAX_ENTRIES or entry.size > MAX_ENTRY_BYTES or total > MAX_ARCHIVE_BYTES:
            raise DataError(
                f"{archive} exceeds the limit of {MAX_ENTRIES:,} entries, {MAX_ENTRY_BYTES >> 30} "
                f"GB per entry or {MAX_ARCHIVE_BYTES >> 30:,} GB in total, at {entry.name!r}."
            )
        if total > free_bytes:
            raise DataError(
                f"{archive} needs more than the {free_bytes >> 20:,} MB free in "
                f"{directory.parent}. Free some space, or extract it elsewhere."
            )
        if entry.isfile() or entry.issym() or entry.islnk():
            with suppress(tarfile.FilterError):
                if tarfile.data_filter(entry, str(directory)).name == entry.name:  # not absolute
                    valid.append(entry)
                    continue
            unsafe.append(repr(entry.name))
    if unsafe:
        raise DataError(
            f"{archive} has entries that point outside it: {', '.join(unsafe[:20])}. "
            "Create the archive again with the files themselves."
        )
    return valid
