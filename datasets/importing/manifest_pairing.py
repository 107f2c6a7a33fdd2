"""Pairing by a manifest: each row names image files and their mask files."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing import pairing
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.listing import FileListing, SourceFile, SourceRoot, list_files
from normsweep.datasets.importing.manifest import Manifest, ManifestRow
from normsweep.datasets.importing.mask_group import MaskMember
from normsweep.datasets.importing.name_matching import match_references
from normsweep.datasets.importing.names import has_mask_word, natural_sort_key
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import ScanInventory
from normsweep.datasets.importing.path_index import PathIndex, normalize_path
from normsweep.datasets.importing.path_pattern import PathPattern
from normsweep.datasets.readers.arrays import list_arrays
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.raster import RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list

_Entry = Scan | SourceFile


def pair_by_manifest(
    manifest: Manifest,
    images: tuple[SourceRoot, FileListing],
    masks: tuple[SourceRoot, FileListing] | None,
    options: ImportOptions,
    diagnostics: ImportDiagnostics,
    channel_names: Sequence[str] = (),
) -> ScanInventory:
    """`masks` is None for prediction, where `channel_names` are the model's."""
    inventory = ScanInventory(pairing.NameParser(images[1]))
    image_files = _FileFinder(*images, manifest, options)
    mask_files = masks and _FileFinder(*masks, manifest, options)
    # A file of a series stands for the series, unless rows name several of its files.
    image_files.count_series_files([path for row in manifest.rows for _, path in row.images])
    members: dict[ScanPair, list[tuple[list[Scan], str | None]]] = {}
    groups = _group_rows(manifest.rows)
    names = _list_channel_names(manifest.rows, channel_names)
    for rows in groups:
        channels = list(dict.fromkeys(cell for row in rows for cell in row.images))
        cells = dict.fromkeys(cell for row in rows for cell in row.masks)
        try:
            if not channels:
                message = (
                    f"These rows of {manifest.path} have no image. Fill it in, or remove them."
                )
                raise InputError(message, f"line {rows[0].line}")
            found = [(mask_files.find_masks(p), label) for label, p in cells] if mask_files else []
            is_slice = any(isinstance(s[0], RasterScan) and s[0].header.is_2d for s, _ in found)
            ordered = _order_channels(channels, names, manifest, rows[0].line)
            scans = [image_files.find_image(path, is_slice=is_slice) for path in ordered]
        except DataError as error:
            paths = [path for _, path in (*channels, *cells)]
            inventory.unmatched.append((" ".join([rows[0].subject or "", *paths]), error))
            continue
        pair = pairing.join_images(inventory, scans)
        manifest.assign_rows(pair, rows)
        regex = None if isinstance(options.images, PathPattern) else options.images
        is_selected = not regex or any(regex.search(scan.name) for scan in scans)
        (inventory.images if is_selected else inventory.unselected).append(pair)
        members[pair] = found
    _attach_masks(inventory, members, manifest)
    inventory.channel_names = names if len(names) > 1 else ()
    used = image_files.used | (mask_files.used if mask_files else set())
    listed = dict.fromkeys([*images[1].names, *(masks[1].names if masks else ())])
    diagnostics.skipped["file not in the manifest"] += [n for n in listed if n not in used]
    return inventory


def _group_rows(rows: Sequence[ManifestRow]) -> list[list[ManifestRow]]:
    """The rows of each pair: those that give its channels, and those that repeat its images."""
    keys: dict[ManifestRow, Hashable] = {row: row.images or row.line for row in rows}
    if channel_rows := [row for row in rows if row.is_channel]:
        ids: dict[ManifestRow, Hashable] = {row: (row.subject, row.case) for row in channel_rows}
        files = {(ids[row], *row.images[0]) for row in channel_rows}
        if len({(key, name) for key, name, _ in files}) < len(files):
            ids = {row: (row.subject, row.case, row.masks) for row in channel_rows}
        images = group_values((ids[row], row.images) for row in channel_rows)
        keys |= {row: frozenset(images[ids[row]]) for row in channel_rows}
    return list(group_values((keys[row], row) for row in rows).values())


def _list_channel_names(rows: Sequence[ManifestRow], expected: Sequence[str]) -> tuple[str, ...]:
    """In the order of the columns or rows, or in the model's if it has the same names."""
    names = tuple(dict.fromkeys(name for row in rows for name, _ in row.images))
    return tuple(expected) if set(expected) == set(names) else names


def _order_channels(
    cells: Sequence[tuple[str, str]], names: Sequence[str], manifest: Manifest, line: int
) -> list[str]:
    if sorted(name for name, _ in cells) != sorted(names):
        raise InputError(
            f"These rows of {manifest.path} do not give one image for each of the channels "
            f"{format_list(names, 16)}. Complete them, or --exclude the subject.",
            f"line {line}: {format_list([path for _, path in cells])}",
        )
    return list(map(dict(cells).__getitem__, names))


def _attach_masks(
    inventory: ScanInventory,
    members: dict[ScanPair, list[tuple[list[Scan], str | None]]],
    manifest: Manifest,
) -> None:
    # A COCO file has an entry for each of its images.
    files = {scans[0]: scans for cells in members.values() for scans, _ in cells if len(scans) > 1}
    entries = [scan for scans in files.values() for scan in scans]
    inventory.masks = [(scan, inventory.parser.parse_scan(scan)) for scan in entries]
    referenced = group_values(
        ((pair, scan.path), scan)
        for scan, pairs in match_references(inventory).items()
        for pair in pairs
        if len(pairs) == 1
    )
    owners: dict[Hashable, ScanPair] = {}
    for pair, cells in members.items():
        chosen = [
            MaskMember(scan, label)
            for scans, label in cells
            for scan in (scans if len(scans) == 1 else referenced[pair, scans[0].path])
        ]
        for mask, _ in chosen:
            owner = owners.setdefault((mask, manifest.get_case_id(pair)), pair)
            if owner is not pair and not mask.is_annotation:
                message = (
                    f"These images have the same mask in {manifest.path}. If they are channels, "
                    "name them in a column channel; if not, give each its own case."
                )
                pair.error = InputError(message, f"{owner.image.name}, {pair.image.name}")
            if any(mask is scan for scan in pair.images):
                message = f"These files are both image and mask in {manifest.path}. Correct it."
                pair.error = InputError(message, mask.path)
        if chosen:
            pairing.attach_masks(pair, chosen)


class _FileFinder:
    """A cell is relative to the listing's root or to the manifest, or is the end of a path."""

    def __init__(
        self, root: SourceRoot, listing: FileListing, manifest: Manifest, options: ImportOptions
    ) -> None:
        self._manifest, self._options = manifest, options
        self._root = root.path if root.path.is_dir() else root.path.parent
        entries: list[tuple[str, _Entry]] = [(file.name, file) for file in listing.arrays]
        for scan in listing.scans:
            entries += [(name, scan) for name in dict.fromkeys(scan.source_names)]
            if isinstance(scan, DicomScan):
                entries.append((scan.name.rpartition("/")[0] or ".", scan))
        self._index = PathIndex(entries)
        self._errors = PathIndex(listing.unreadable)
        self._series_files: Counter[_Entry] = Counter()
        self._slices: dict[Scan, PathIndex[DicomScan]] = {}
        self._masks: dict[str, list[Scan]] = {}
        self.used: set[str] = set()

    def count_series_files(self, paths: Sequence[str]) -> None:
        self._series_files.update(e for p in set(paths) for e in self._index.find_similar(p))

    def find_image(self, path: str, *, is_slice: bool) -> Scan:
        name, (entry, *_) = self._find_entries(path, is_mask=False)
        if isinstance(entry, DicomScan) and (is_slice or self._series_files[entry] > 1):
            if entry not in self._slices:
                self._slices[entry] = PathIndex((s.name, s) for s in entry.split_frames())
            if len(slices := self._slices[entry].find_similar(name)) == 1:
                return slices[0]
        return self._open_entry(entry, is_mask=False)

    def find_masks(self, path: str) -> list[Scan]:
        if path not in self._masks:
            entries = self._find_entries(path, is_mask=True)[1]
            self._masks[path] = [self._open_entry(entry, is_mask=True) for entry in entries]
        return self._masks[path]

    def _find_entries(self, path: str, *, is_mask: bool) -> tuple[str, list[_Entry]]:
        """The name that `path` has in the listing, and the scans of that one file or series."""
        name, table = normalize_path(path), self._manifest.path
        existing = next(filter(os.path.exists, (self._root / name, table.parent / name)), None)
        if existing:
            for normalize in (os.path.realpath, os.path.abspath):
                relative = os.path.relpath(normalize(existing), normalize(self._root))
                name = name if relative.startswith("../") else relative
        entries = self._index.find_exact(name) if existing else self._index.find_similar(name)
        if errors := not entries and self._errors.find_similar(name):
            raise errors[0]
        if existing and is_mask and not entries:
            outside = list_files(SourceRoot(existing), ImportDiagnostics())
            entries = [*outside.scans, *outside.arrays]
        if len({entry.name for entry in entries}) > 1:  # 1.png, in both images/ and masks/
            entries = [e for e in entries if has_mask_word(e.name) == is_mask] or entries
        if len(names := sorted({e.name for e in entries}, key=natural_sort_key)) > 1:
            message = f"These cells of {table} fit several scans. Give the full path of one file."
            raise InputError(message, f"{path}: {format_list(names)}")
        if not entries:
            message = (
                f"These cells of {table} name no scan in SOURCE. Give paths relative to SOURCE or "
                "to the manifest, or pass a SOURCE that holds all images."
            )
            raise InputError(message, path)
        self.used.update(names)
        return name, entries

    def _open_entry(self, entry: _Entry, *, is_mask: bool) -> Scan:
        if isinstance(entry, Scan):
            return entry
        image, mask = pairing.open_array_file(
            entry,
            list_arrays(entry.path) or {},
            self._options,
            needs_image=not is_mask,
            needs_mask=is_mask,
        )
        if scan := image or mask:
            return scan
        raise InputError(
            "These files hold only a mask. Pass --image-key if it is the image.", entry.path
        )
