"""COCO annotations: polygons and run-length encodings, for many images in one file."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, TypeAdapter, with_config

from normsweep.datasets.readers.annotations import AnnotationScan, validate_document
from normsweep.datasets.readers.segmented import Segment, SegmentRegion
from normsweep.utils.errors import DataError

_MAX_CATEGORY_VALUE = 65_534  # higher ids are database keys
_MAX_PERIMETER = 10**7  # pixels; pycocotools allocates 80 bytes for each
_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # 1, 1.0 and "1" are equal


class _Image(TypedDict):
    id: _Id
    file_name: str
    height: NotRequired[int | None]
    width: NotRequired[int | None]


class _Annotation(TypedDict):
    image_id: _Id
    category_id: _Id
    segmentation: NotRequired[Any]


class _Category(TypedDict):
    id: _Id
    name: str


@with_config(ConfigDict(coerce_numbers_to_str=True, defer_build=True))
class _Document(TypedDict):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


_DOCUMENT = TypeAdapter(_Document)


@dataclass(eq=False)
class CocoScan(AnnotationScan):
    """The annotations of one image. A crowd region belongs to its category like any other."""

    segmentations: Mapping[Segment, list[Any]]
    format_name = "COCO"

    def _list_segments(self) -> Collection[Segment]:
        return self.segmentations.keys()

    def read_regions(self, names: Collection[str]) -> Iterator[SegmentRegion]:
        from pycocotools.mask import merge

        for (name, _), segmentations in self.segmentations.items():
            if name not in names:
                continue
            if not all(each and any(each) for each in segmentations):  # also [[]]
                raise DataError(
                    f"{self.path}: a {name!r} in {self.image_path} has a box but no segmentation. "
                    "Outline it, drop its category with --segment NAME=0, or --exclude the subject."
                )
            if encodings := [rle for each in segmentations for rle in self._encode_runs(each)]:
                counts = decode_counts(merge(encodings)["counts"])
                yield _expand_columns(name, counts, self.header.shape[1])

    def _encode_runs(self, segmentation: Any) -> list[Any]:
        """As compressed RLEs. pycocotools does not check its input, and can crash on it."""
        from pycocotools.mask import frPyObjects

        _, height, width = self.header.shape
        if isinstance(segmentation, dict):
            counts = segmentation["counts"]
            runs = (
                decode_counts(counts.encode()) if isinstance(counts, str) else np.array(counts, int)
            )
            is_complete = runs.sum() == height * width and 0 <= runs.min() <= runs.max() < 2**31
            if not is_complete or list(map(int, segmentation["size"])) != [height, width]:
                raise ValueError(f"an RLE of {self.image_path} is not {height}x{width} pixels")
            return [frPyObjects({"size": [height, width], "counts": runs}, height, width)]
        is_flat = not isinstance(segmentation[0], list) or {*map(len, segmentation)} == {2}
        polygons = map(self.parse_points, [segmentation] if is_flat else segmentation)
        rings = [points.ravel() for points in polygons if len(points) > 2]  # others have no area
        for ring in rings:
            may_exceed = len(ring) * max(height, width) > _MAX_PERIMETER / 8
            if may_exceed and np.abs(ring[2:] - ring[:-2]).sum() > _MAX_PERIMETER:
                raise ValueError(f"a polygon is longer than {_MAX_PERIMETER:,} pixels")
        return list(frPyObjects(rings, height, width)) if rings else []


def list_coco_scans(path: Path, name: str, content: Any) -> list[CocoScan]:
    """One for each image of the parsed file. An image without annotations is background."""
    document = validate_document(_DOCUMENT, content, path, "COCO")
    for key in ("images", "categories"):
        ids = Counter(entry["id"] for entry in document[key])
        if repeated := [each for each, count in ids.items() if count > 1]:
            raise DataError(
                f"{path} has several {key} with id {repeated[0]}. Give each its own id."
            )
    names = {category["id"]: category["name"] for category in document["categories"]}
    used_ids = {annotation["category_id"] for annotation in document["annotations"]}
    if unknown := sorted(map(str, used_ids - names.keys())):
        raise DataError(f"{path} uses category_id {unknown[0]}. Add that id to its categories.")
    # Mask value 0 is the background, but some tools number their categories from 0.
    shift = int(0 in used_ids and names[0].casefold() != "background")
    has_values = all(isinstance(n, int) and 0 <= n <= _MAX_CATEGORY_VALUE for n in used_ids)
    segments = {
        n: Segment(names[n] or str(n), int(n) + shift if has_values else None) for n in used_ids
    }
    by_image: dict[_Id, dict[Segment, list[Any]]] = {each["id"]: {} for each in document["images"]}
    for annotation in document["annotations"]:
        if (groups := by_image.get(annotation["image_id"])) is not None:  # else it is a subset
            group = groups.setdefault(segments[annotation["category_id"]], [])
            group.append(annotation.get("segmentation"))
    return [
        CocoScan(path, name, i["file_name"], (i.get("height"), i.get("width")), by_image[i["id"]])
        for i in document["images"]
    ]


def decode_counts(text: bytes) -> NDArray[np.int64]:
    """The run lengths of a compressed RLE, which pycocotools only decodes to a whole image.

    A character holds 5 bits of a signed number, and a sixth if more follow. From the fourth on,
    each number is the difference from the length two runs earlier.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32) + 1
    starts = np.concatenate([[0], ends[:-1]])
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(ends - starts))
    digits = np.where(codes < 32, (codes ^ 16) - 16, codes - 32)
    counts: NDArray[np.int64] = np.add.reduceat(digits << shifts, starts)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts


def _expand_columns(name: str, counts: NDArray[np.int64], height: int) -> SegmentRegion:
    """Runs go down the columns, from background. The empty columns at either side are left out."""
    left, counts[0] = divmod(int(counts[0]), height)
    if len(counts) % 2:
        counts[-1] %= height
    columns = (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(-1, height)
    return SegmentRegion(name, columns.T[None], (0, 0, left))
