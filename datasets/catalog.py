"""The metadata of a store and its cases, and its content hash."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, JsonValue

from normsweep.datasets.geometry import Preprocessing, Shape, Window
from normsweep.datasets.orientation import AxisMap, Directions
from normsweep.utils.text import format_count

FORMAT_NAME = "normsweep-store"
FORMAT_VERSION = 2  # the highest; see `Catalog.format_version`
IGNORE_INDEX = 255  # the class index of padding and unlabelled pixels


class SourceGrid(BaseModel, frozen=True):
    """The grid of a source image, which masks that were predicted for it share."""

    affine: tuple[tuple[float, ...], ...] | None = None  # from (x, y, z) indices to RAS mm
    axis_map: AxisMap = AxisMap()  # from its (z, y, x) to the stored axes


class CaseMetadata(BaseModel, frozen=True):
    """A case's subject, geometry and source files."""

    id: str
    subject: str
    volume: bool = False  # the slices are neighbours in space, in order
    pixel_mm: tuple[float, float] | None = None  # between rows, between columns
    slice_mm: float | None = None
    fold: int | None = None  # from 1
    stratum: str | None = None
    holdout: bool = False  # the data set's own test split
    sources: tuple[str, ...] = ()  # relative paths: one file, or one for each slice
    positions: tuple[float, ...] = ()  # of each slice along the slicing axis
    # Of each original, uncropped image that is not blank: a volume, or each 2D file.
    image_digests: tuple[str, ...] = ()
    source_shapes: tuple[Shape, ...] = ()  # of each slice, if they differ; centred in the largest
    directions: Directions | None = None  # of the stored slice, row and column axes
    skipped_frames: tuple[int, ...] = ()  # the unlabelled ones of a 2D time series, by index
    source_grids: tuple[SourceGrid, ...] = ()  # of each source scan, if any has directions


class Case(CaseMetadata, frozen=True):
    group: str = ""  # the HDF5 group that holds the arrays
    slices: int
    original_shape: Shape
    window: Window  # the part of the original slices that `image` shows
    shape: Shape  # of `image` and `mask`
    foreground_pixels: int  # at the original resolution
    cut_pixels: int = 0  # those of them outside `window`

    @property
    def source_slice_count(self) -> int:
        return self.slices + len(self.skipped_frames)

    @property
    def source_pixel_count(self) -> int:
        """Without the padding between 2D files of different sizes."""
        shapes = self.source_shapes or [self.original_shape] * self.slices
        return sum(height * width for height, width in shapes)

    def count_ignored_pixels(self, truth: NDArray[np.uint8]) -> int:
        """Without that padding, which has the same class index."""
        return int(np.count_nonzero(truth == IGNORE_INDEX)) - (truth.size - self.source_pixel_count)


class ReaderSettings(BaseModel, frozen=True):
    """How the images were found and read. New images must be read the same way."""

    images: str | None = None  # the pattern that selected the files
    subject: str | None = None  # the pattern that extracted their subjects
    image_key: str | None = None  # in HDF5 and NPZ files
    channel_axis: int | None = None  # of arrays: 0 or -1
    channel_files: bool = False  # one file a channel, numbered _0000 and up
    channel_names: tuple[str, ...] = ()  # of files that a path pattern or a manifest joined
    time_axis: bool = False  # the fourth axis of an image is time, not channels
    unnamed_masks: bool = False  # SOURCE held masks with no mask word in their path
    manifest: bool = False  # a manifest grouped 2D files into cases


class Provenance(BaseModel, frozen=True):
    """The information needed to repeat an import."""

    options: dict[str, JsonValue] = {}  # those not at their default; None for a withheld value
    from_arrays: bool = False
    file_digests: dict[str, str] = {}  # SHA-256, for each option that names a file
    spacing_overridden: bool = False  # a manifest replaced the spacing in a header
    segment_values: dict[str, int] = {}  # the mask value of each Slicer segment name


class Catalog(BaseModel, frozen=True):
    cases: tuple[Case, ...]  # sorted by subject, then id
    channels: int
    labels: tuple[int, ...]  # the original mask value of each class; the first is background
    class_names: dict[int, str] = {}  # by entry of `labels`; a class may have none
    ignore_label: int | None = None
    background: int = 0  # in the files; swapped with 0 in `labels`
    preprocessing: Preprocessing = Preprocessing()
    slice_axis: int | None = None  # of the source volumes
    hounsfield: bool = False
    synthetic: bool = False
    reading: ReaderSettings = ReaderSettings()
    # The (slice, row, column) directions that scans were oriented to, the most common first.
    planes: tuple[Directions, ...] = ()
    provenance: Provenance | None = None

    @property
    def format_version(self) -> int:
        """The lowest whose readers interpret this store correctly."""
        return 2 if self.preprocessing.resizes_each else 1

    @property
    def subject_ids(self) -> list[str]:
        return sorted({case.subject for case in self.cases})

    @property
    def holdout_subjects(self) -> list[str]:
        """The subjects of the data set's own test split."""
        return sorted({case.subject for case in self.cases if case.holdout})

    @property
    def segment_values(self) -> dict[str, int]:
        return self.provenance.segment_values if self.provenance else {}

    @property
    def is_crop_requested(self) -> bool:
        """False for `--size` alone, which sets `crop` to the longest side of any case."""
        steps = self.preprocessing
        if not (steps.size and steps.crop):
            return steps.crop is not None
        if self.provenance:
            return "crop" in self.provenance.options
        resampling = Preprocessing(spacing=steps.spacing)
        shapes = (resampling.compute_window(c.original_shape, c.pixel_mm)[1] for c in self.cases)
        return steps.crop != max(map(max, shapes))

    @property
    def canvas_shape(self) -> Shape:
        """The shape that every slice is padded to."""
        if side := self.preprocessing.size or self.preprocessing.crop:
            return side, side
        return max(c.shape[0] for c in self.cases), max(c.shape[1] for c in self.cases)


def count_foreground(mask: NDArray[np.uint8]) -> int:
    return int(np.count_nonzero(mask) - np.count_nonzero(mask == IGNORE_INDEX))


def describe_cut_foreground(cases: Iterable[Case]) -> list[str]:
    """A sentence on the foreground outside the windows of `cases`, if there is any."""
    cut_counts, total = Counter[str](), 0
    for case in cases:
        cut_counts[case.subject] += case.cut_pixels
        total += case.foreground_pixels
    if not (cut_count := cut_counts.total()):
        return []
    percent = np.format_float_positional(100 * cut_count / total, 2, fractional=False, trim="-")
    return [
        f"The crop cuts off {cut_count:,} of {total:,} foreground pixels ({percent}%), in "
        f"{len(+cut_counts)} of {format_count(len(cut_counts), 'subject')}. Scores are computed on "
        "the uncropped masks, where the network misses these pixels."
    ]


def compute_digest(array: NDArray[Any]) -> str:
    hasher = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()


# Listed explicitly, because a field added later must not change the hash of an existing store.
_HASHED_FIELDS = (
    *("id", "subject", "volume", "pixel_mm", "slice_mm"),
    *("fold", "stratum", "holdout", "window"),
)


def compute_content_hash(catalog: Catalog, digests: Iterable[tuple[str, str, str]]) -> str:
    """Hash all that can affect a result, given each case's image, mask and truth digests."""
    header = [catalog.canvas_shape, len(catalog.labels), catalog.hounsfield]
    hasher = hashlib.sha256(json.dumps(header).encode())
    for case, arrays in zip(catalog.cases, digests, strict=True):
        hasher.update(json.dumps([[getattr(case, f) for f in _HASHED_FIELDS], arrays]).encode())
    return hasher.hexdigest()
