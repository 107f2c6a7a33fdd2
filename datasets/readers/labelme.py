"""LabelMe annotations: the shapes of one image, drawn with Pillow as LabelMe's export does."""

import base64
import io
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO, NotRequired, TypedDict

import numpy as np
from PIL import Image, ImageDraw
from pydantic import ConfigDict, TypeAdapter, with_config

from normsweep.datasets.readers.annotations import AnnotationScan, validate_document
from normsweep.datasets.readers.raster import RASTER_SUFFIXES, RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.segmented import VOID_SEGMENT, Segment, SegmentRegion
from normsweep.datasets.readers.text import MAX_JSON_BYTES, read_text
from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.utils.errors import DataError

_BACKGROUND = "_background_"
_LINE_WIDTH, _POINT_RADIUS = 10, 5  # pixels


class _Shape(TypedDict):
    label: str
    points: list[tuple[float, float]]
    shape_type: NotRequired[str | None]
    mask: NotRequired[str | None]  # a PNG file in base64


@with_config(ConfigDict(coerce_numbers_to_str=True, defer_build=True))
class _Document(TypedDict):
    shapes: list[_Shape]
    imagePath: str
    imageHeight: NotRequired[int | None]
    imageWidth: NotRequired[int | None]


_DOCUMENT = TypeAdapter(_Document)


@dataclass(eq=False)
class EmbeddedScan(RasterScan):
    """The `imageData` of a LabelMe file, named as an image beside it. It is read when needed."""

    document_path: Path = field(kw_only=True)

    def _open_file(self) -> BinaryIO:
        with wrap_decode_errors(self.document_path):
            content = json.loads(read_text(self.document_path, MAX_JSON_BYTES).text)
            image_data = base64.b64decode(content["imageData"])
            if not image_data.startswith((b"\x89PNG", b"\xff\xd8")):
                raise ValueError("its imageData is neither PNG nor JPEG")
        return io.BytesIO(image_data)


@dataclass(eq=False)
class LabelMeScan(AnnotationScan):
    shapes: list[_Shape]
    has_image_data: bool = False
    format_name = "LabelMe"
    follows_orientation_tag = True

    def _list_segments(self) -> list[Segment]:
        labels = dict.fromkeys(shape["label"] for shape in self.shapes)
        return [Segment(label) for label in labels if label != _BACKGROUND]

    def read_regions(self, names: Collection[str]) -> Iterator[SegmentRegion]:
        """A `_background_` or `__ignore__` shape erases the shapes that were drawn before it."""
        _, height, width = self.header.shape
        for name in sorted(names):
            canvas = Image.new("L", (width, height))
            erasers = {_BACKGROUND, *(names if name == VOID_SEGMENT else {VOID_SEGMENT} & {*names})}
            for shape in self.shapes:
                if shape["label"] == name or shape["label"] in erasers:
                    self._draw_shape(ImageDraw.Draw(canvas), shape, int(shape["label"] == name))
            yield SegmentRegion(name, np.asarray(canvas).view(bool)[None])

    def _draw_shape(self, draw: ImageDraw.ImageDraw, shape: _Shape, value: int) -> None:
        points, kind = shape["points"], shape.get("shape_type") or "polygon"
        array = self.parse_points(points)
        match kind, len(points):
            case "polygon", 0 | 1 | 2:
                pass  # it has no area; LabelMe saves one after its vertices were deleted
            case ("polygon", _) | ("oriented_rectangle" | "rotation", 4):
                draw.polygon(points, fill=value, outline=value)
            case "rectangle", 2 | 4:
                draw.rectangle([*array.min(axis=0), *array.max(axis=0)], fill=value)
            case ("circle", 2) | ("point", 1):
                radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
                draw.ellipse([*(array[0] - radius), *(array[0] + radius)], fill=value)
            case ("line" | "linestrip", _):
                draw.line(points, fill=value, width=_LINE_WIDTH, joint="curve")
            case "mask", 2:
                content = io.BytesIO(base64.b64decode(shape.get("mask") or ""))
                with Image.open(content, formats=["PNG"]) as image:
                    patch = np.asarray(image) != 0
                if (array % 1 == 0).all():  # then the second point is the last pixel
                    columns, rows = (array[1] - array[0] + 1).astype(int)
                    patch = patch[:rows, :columns]
                draw.bitmap(array[0].round().tolist(), Image.fromarray(patch), fill=value)
            case _, point_count:
                raise DataError(
                    f"{self.path}: {shape['label']!r} is a {kind!r} of {point_count} points, which "
                    "has no known area. Draw it again, or drop its label with --segment NAME=0."
                )


def open_labelme(path: Path, name: str, content: Any) -> LabelMeScan:
    document = validate_document(_DOCUMENT, content, path, "LabelMe")
    # After both files were renamed, imagePath is stale. LabelMe also opens an image's namesake.
    namesake = path.with_name(path.stem + PureWindowsPath(document["imagePath"]).suffix)
    is_present = namesake != path and namesake.is_file()
    shape = document.get("imageHeight"), document.get("imageWidth")
    image_path = namesake.name if is_present else document["imagePath"]
    has_image_data = bool(content.get("imageData"))
    return LabelMeScan(path, name, image_path, shape, document["shapes"], has_image_data)


def open_embedded_images(scans: Sequence[Scan]) -> list[Scan]:
    """The images of the LabelMe files in `scans` that have no image file, and now refer to these.

    An image in another directory may have been moved there, unless that has its own LabelMe files.
    """
    documents = [scan for scan in scans if isinstance(scan, LabelMeScan)]
    directories = {document.path.parent for document in documents}
    files = [scan.path for scan in scans if documents and isinstance(scan, RasterScan)]
    known = {(path.parent if path.parent in directories else None, path.stem) for path in files}
    images: list[Scan] = []
    for document in documents:
        path, reference = document.path, PurePosixPath(document.referenced_path)
        keys = product((path.parent, None), (path.stem, reference.stem))
        if document.has_image_data and known.isdisjoint(keys):
            suffix = reference.suffix if reference.suffix.lower() in RASTER_SUFFIXES else ".png"
            name = PurePosixPath(document.name).with_suffix(suffix)
            images.append(EmbeddedScan(path.with_suffix(suffix), str(name), document_path=path))
            document.image_path = name.name
    return images
