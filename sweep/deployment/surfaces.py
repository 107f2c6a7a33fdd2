"""A mask's surface as an STL file."""

from pathlib import Path

import numpy as np
import scipy
from numpy.typing import NDArray

from normsweep.datasets.readers.scan import Affine
from normsweep.utils.atomic_write import write_atomically

_HEADER = b"normsweep SPACE=RAS".ljust(80)  # without it, 3D Slicer assumes LPS
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("unused", "<u2")])
# At exactly a half, voxels that meet along an edge are a tie, which can leave holes.
_ISO_LEVEL = 0.499


def write_surface(path: Path, mask: NDArray[np.bool_], affine: Affine) -> None:
    """A closed surface that faces outwards, half-way between the voxels inside and outside."""
    from skimage.measure import marching_cubes

    (box,) = scipy.ndimage.find_objects(mask.view(np.uint8))
    assert box is not None  # None only for a label below the maximum, which is 1
    # Padded, so that it also closes where the mask meets the image's border.
    vertices, faces, _, _ = marching_cubes(  # type: ignore[no-untyped-call]
        np.pad(mask[box], 1), _ISO_LEVEL, gradient_direction="ascent"
    )
    indices = vertices.astype(np.float64) + [side.start - 1 for side in box]
    world = indices @ affine[:3, :3].T + affine[:3, 3]
    corners = world[faces[:, ::-1] if np.linalg.det(affine) < 0 else faces]  # if reflected
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    facets = np.zeros(len(faces), _FACET)
    facets["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    facets["corners"] = corners
    write_atomically(path, _HEADER + len(faces).to_bytes(4, "little") + facets.tobytes())
