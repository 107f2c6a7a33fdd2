"""What the JSON annotations of 2D images share: validation, and the grid of their image."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from normsweep.datasets.readers.scan import Scan, ScanHeader
from normsweep.datasets.readers.segmented import SegmentedScan
from normsweep.utils.errors import DataError

_MAX_OVERHANG = 4  # in image sizes. Rasterizers take time in proportion to a shape's extent.


@dataclass(eq=False)
class AnnotationScan(SegmentedScan):
    image_path: str
    declared_shape: tuple[int | None, int | None]  # the image's height and width
    image: Scan | None = field(default=None, kw_only=True)
    omits_empty_segments = True
    follows_orientation_tag = False  # whether its tool is known to display images upright

    @property
    def is_annotation(self) -> bool:
        return True

    @property
    def referenced_path(self) -> str:
        return self.image_path.replace("\\", "/")

    def bind_image(self, image: Scan) -> Self:
        return replace(self, image=image)

    def _read_header(self) -> ScanHeader:
        grid = self.image.header if self.image else ScanHeader((1, 0, 0))
        height, width = self.declared_shape
        shape = (1, height or grid.shape[1], width or grid.shape[2])
        is_upright = self.follows_orientation_tag and grid.orientation_applied
        if not self.image or (grid.orientation > 1 and not is_upright):
            return ScanHeader(shape)  # aligned like a mask file
        if shape != grid.shape:
            raise DataError(
                f"{self.path} was drawn on {shape[1]}x{shape[2]} pixels, but {self.image.path} is "
                f"{grid.format_shape()}. Use the images that were annotated, and --size to resize."
            )
        return grid

    def parse_points(self, coordinates: Any) -> NDArray[np.float64]:
        """(n, 2) of x and y. Raises ValueError if they cannot belong to this image."""
        points = np.asarray(coordinates, np.float64).reshape(-1, 2)
        if not (extent := np.abs(points).max(initial=0)) <= _MAX_OVERHANG * max(self.header.shape):
            raise ValueError(f"the coordinate {extent:g} is far outside {self.image_path}")
        if extent <= 1 and len(points) > 2 and (points % 1).any():
            raise DataError(
                f"{self.path}: the coordinates in {self.image_path} are fractions of its size. "
                "Save them in pixels."
            )
        return points


def validate_document[T](adapter: TypeAdapter[T], document: Any, path: Path, kind: str) -> T:
    try:
        return adapter.validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"]))
        raise DataError(
            f"{path} is not valid {kind} ({location}: {first['msg']}). Export it again."
        ) from None
