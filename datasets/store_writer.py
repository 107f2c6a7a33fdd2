"""Writing a store, one case at a time."""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import (
    FORMAT_NAME,
    IGNORE_INDEX,
    Case,
    CaseMetadata,
    Catalog,
    compute_content_hash,
    compute_digest,
    count_foreground,
)
from normsweep.datasets.geometry import Preprocessing, resize_image, resize_mask
from normsweep.datasets.run_length import RunLengthArray
from normsweep.utils.atomic_write import atomic_path
from normsweep.utils.errors import DataError

try:
    from isal.isal_zlib import compress
except ImportError:  # GPU images lack isal. zlib writes the same format, more slowly.
    from zlib import compress

MAX_CLASSES = IGNORE_INDEX - 1  # excluding the background


@dataclass(frozen=True)
class PackedCase:
    """A case ready to write. The writer renumbers its classes if the store's indices differ."""

    case: Case
    classes: dict[int, int]  # the class index of each foreground label that it holds
    image: NDArray[Any]
    mask: NDArray[np.uint8]
    truth: tuple[bytes, ...] | None  # each slice deflated; None if it is `mask`
    digests: tuple[str, str, str]


def pack_case(
    metadata: CaseMetadata,
    image: NDArray[Any],  # (slices, channels, height, width)
    values: NDArray[np.integer],  # (slices, height, width), original labels, 0 for background
    preprocessing: Preprocessing,
    ignore_label: int | None = None,
    expected_labels: Collection[int] = (),  # of the store; if they are right, none is renumbered
) -> PackedCase:
    """Crop, resize, compress and hash one case. Safe to run in parallel."""
    runs = RunLengthArray.from_array(values)
    counts = runs.count_values(excluded=(0, ignore_label))
    _check_class_count(len(counts))
    labels = sorted({*counts, *expected_labels} - {0, ignore_label or 0})
    labels = labels if len(labels) <= MAX_CLASSES else list(counts)
    classes = {label: index for index, label in enumerate(labels, 1) if label in counts}
    truth = runs.map_values(lambda v: v and classes.get(v, IGNORE_INDEX), np.uint8).to_array()
    original_shape = (truth.shape[1], truth.shape[2])
    window, shape = preprocessing.compute_window(original_shape, metadata.pixel_mm)
    total = sum(counts.values())
    kept = total if window[2:] == original_shape else count_foreground(window.crop_array(truth))
    case = Case(
        **dict(metadata)
        | {"image_digests": metadata.image_digests or compute_source_digests(image)},
        slices=len(image),
        original_shape=original_shape,
        window=window,
        shape=shape,
        foreground_pixels=total,
        cut_pixels=total - kept,
    )
    image = np.ascontiguousarray(resize_image(window.crop_array(image), shape))
    if original_shape == shape == window[2:]:
        digests = (compute_digest(image), same := compute_digest(truth), same)
        return PackedCase(case, classes, image, truth, None, digests)
    mask = np.ascontiguousarray(resize_mask(window.crop_array(truth), shape))
    deflated = tuple(compress(plane.data) for plane in truth)
    digests = (compute_digest(image), compute_digest(mask), compute_digest(truth))
    return PackedCase(case, classes, image, mask, deflated, digests)


def compute_source_digests(pixels: NDArray[Any]) -> tuple[str, ...]:
    """Independent of the file format and dtype. Empty for a blank image, which anyone may have."""
    if pixels.min() == pixels.max():
        return ()
    hasher, values, step = hashlib.sha256(), pixels.reshape(-1), 2**16  # a step fits the cache
    for start in range(0, values.size, step):
        hasher.update(values[start : start + step].astype("<f4"))
    return (hasher.hexdigest()[:32],)


def write_store(path: Path, cases: Iterable[PackedCase], **catalog_fields: Any) -> Catalog:
    """Write cases in any order. If `cases` raises, no file remains."""
    with open_store_writer(path) as writer:
        for packed in cases:
            writer.add_case(packed)
        return writer.write_catalog(**catalog_fields)


class _DeferredErrorFile(io.FileIO):
    """Hides a failed write from HDF5, which could then neither close the file nor exit cleanly."""

    write_error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = buffer = memoryview(data).cast("B")
        with self._defer_error():
            while rest and not self.write_error:
                rest = rest[super().write(rest) :]
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        with self._defer_error():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _defer_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.write_error = self.write_error or error


class StoreWriter:
    def __init__(self, file: h5py.File, raw_file: _DeferredErrorFile) -> None:
        self._file, self._raw_file = file, raw_file
        self._written: list[tuple[Case, dict[int, int], tuple[str, str, str]]] = []
        self._cases, self._channels = file.create_group("cases"), 0

    @property
    def labels(self) -> tuple[int, ...]:
        return (0, *sorted({label for _, classes, _ in self._written for label in classes}))

    def add_case(self, packed: PackedCase) -> None:
        case = packed.case.model_copy(update={"group": f"cases/{len(self._written)}"})
        _write_arrays(h5py.h5g.create(self._cases.id, str(len(self._written)).encode()), packed)
        if self._raw_file.write_error:
            raise self._raw_file.write_error
        self._written.append((case, packed.classes, packed.digests))
        assert self._channels in (0, packed.image.shape[1]), "channel counts differ"
        self._channels = packed.image.shape[1]

    def write_catalog(self, **catalog_fields: Any) -> Catalog:
        written = sorted(self._written, key=lambda entry: (entry[0].subject, entry[0].id))
        assert len({case.id for case, _, _ in written}) == len(written) > 0, "duplicate ids"
        labels = self.labels
        _check_class_count(len(labels) - 1)
        indices = {label: index for index, label in enumerate(labels)}
        digests = [
            case_digests
            if classes.items() <= indices.items()
            else (case_digests[0], *_renumber_classes(self._file[case.group], classes, indices))
            for case, classes, case_digests in written
        ]
        cases = tuple(case for case, _, _ in written)
        catalog = Catalog(cases=cases, channels=self._channels, labels=labels, **catalog_fields)
        self._file["catalog"] = np.frombuffer(catalog.model_dump_json().encode(), np.uint8)
        self._file.attrs.update(
            format=FORMAT_NAME,
            format_version=catalog.format_version,
            content_hash=compute_content_hash(catalog, digests),
        )
        return catalog


@contextmanager
def open_store_writer(path: Path) -> Iterator[StoreWriter]:
    """The file is renamed to `path` when the block ends, which must follow `write_catalog`."""
    with atomic_path(path) as temporary_path, _DeferredErrorFile(temporary_path, "w+") as raw_file:
        # Arrays are aligned, so that other programs can map them into memory.
        file = h5py.File(raw_file, "w", alignment_threshold=1, alignment_interval=8)
        try:
            yield StoreWriter(file, raw_file)
            file.close()
        finally:
            with suppress(Exception):  # the file is already closed, or will be removed
                file.close()
            if raw_file.write_error:
                raise DataError(
                    f"{path} could not be written: {raw_file.write_error.strerror}. Free space, "
                    "choose another disk, or make the store smaller with --crop or --size."
                ) from raw_file.write_error


def update_catalog(path: Path, **fields: Any) -> None:
    """Replace `fields`, none of which may be in the content hash. Open readers are unaffected."""
    path = path.resolve()  # a symbolic link must keep pointing at the store
    original = path.stat()
    with atomic_path(path) as temporary_path:
        temporary_path.touch(0o600)  # the default mode could expose a private store
        shutil.copyfile(path, temporary_path)
        with h5py.File(temporary_path, "r+", locking=False) as file:
            # As JSON, since `Catalog` would drop the fields of a later release.
            content = json.loads(file["catalog"][()].tobytes()) | fields
            del file["catalog"]
            file["catalog"] = np.frombuffer(json.dumps(content).encode(), np.uint8)
        with suppress(PermissionError):
            os.chown(temporary_path, -1, original.st_gid)
            os.chown(temporary_path, original.st_uid, -1)  # only root may change the owner
    path.chmod(original.st_mode)


def _check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise DataError(
            f"The masks have {count} labels, over the limit of {MAX_CLASSES}. "
            "Select some with --label, or merge them with --threshold."
        )


def _write_arrays(group: h5py.h5g.GroupID, packed: PackedCase) -> None:
    # What training reads stays uncompressed, so that a slice is one read at a known offset.
    _write_uncompressed(group, b"image", packed.image)
    _write_uncompressed(group, b"mask", packed.mask)
    if packed.truth is None:
        group.links.create_hard(b"truth", group, b"mask")
        return
    shape = packed.case.original_shape
    truth = h5py.Group(group).create_dataset(
        "truth", (len(packed.truth), *shape), np.uint8, chunks=(1, *shape), compression=1
    )
    for index, deflated in enumerate(packed.truth):
        truth.id.write_direct_chunk((index, 0, 0), deflated)


def _write_uncompressed(group: h5py.h5g.GroupID, name: bytes, array: NDArray[Any]) -> None:
    """`group[name] = array`, in a third of the time for a small volume."""
    datatype, space = h5py.h5t.py_create(array.dtype), h5py.h5s.create_simple(array.shape)
    dataset = h5py.h5d.create(group, name, datatype, space)
    dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, array, datatype)


def _translate_bytes(array: NDArray[np.uint8], table: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """`table[array]`, without converting each index to 8 bytes."""
    return np.frombuffer(array.tobytes().translate(table.data), np.uint8).reshape(array.shape)


def _renumber_classes(
    group: h5py.Group, classes: dict[int, int], indices: dict[int, int]
) -> tuple[str, str]:
    """Convert a case's class indices to the store's, and return the new digests."""
    table = np.arange(256, dtype=np.uint8)
    table[list(classes.values())] = [indices[label] for label in classes]
    mask, truth = (_translate_bytes(group[name][()], table) for name in ("mask", "truth"))
    group["mask"][()], group["truth"][()] = mask, truth
    return compute_digest(mask), compute_digest(truth)
