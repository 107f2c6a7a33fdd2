"""The maps from one scan's axes to another's voxel grid that their headers allow."""

from dataclasses import dataclass, field
from itertools import compress, product

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.nifti import NiftiScan
from normsweep.datasets.readers.raster import get_upright_map
from normsweep.datasets.readers.scan import LPS_TO_RAS, Affine, Scan, ScanHeader

_TOLERANCE = 0.45  # voxels: below a half, resampling the mask would change nothing
_CORNERS = np.array(list(product((0, 1), repeat=3))).T
_SHAPE_ERROR = "Image and mask differ in shape. Export the mask on the grid of its image."
_IRREGULAR_SERIES_ERROR = (
    "Image and mask differ in shape, and these series are not evenly spaced stacks. Move the files "
    "that are not slices of the volume out of SOURCE, and restore any missing slice."
)
POSITION_ERROR = (
    "Image and mask differ in position. Export the mask on the grid of its image or, if they do "
    "match voxel for voxel, pass --trust-grid CASE ('*' for all)."
)
_NO_POSITION_ERROR = (
    "The image or the mask has no position, so the headers cannot exclude a flip. Check each in a "
    "viewer, then pass the correct --mask-axes ('*' as the case, for all), or export the mask on "
    "its image's grid."
)
_SLICE_ORDER_ERROR = (
    "These masks have no position, and the InstanceNumber of their series decreases with slice "
    "position. If a mask's slices ascend by position, pass --mask-axes CASE=z,y,x; if they ascend "
    "by InstanceNumber, pass --mask-axes CASE=-z,y,x ('*' for all cases)."
)
_CHANNEL_GRID_ERROR = (
    "The channel files of these cases have conflicting grids. Export them on one grid."
)


@dataclass(frozen=True)
class AxisCandidates:
    """The maps from a mask's axes to its image's that the two headers allow."""

    sources: dict[AxisMap, str] = field(default_factory=lambda: {AxisMap(): "by index"})
    is_inferred: bool = False  # positions do not confirm them, so the pixels must not contradict
    untrusted_error: str | None = None  # raised unless --trust-grid names the case
    trusted_map: AxisMap | None = None  # what --trust-grid selects if the pixels select none


def find_alignment(image: Scan, other: Scan, *, trusted: bool) -> AxisMap:
    """The map of `other` onto `image`. Raises InputError unless the headers allow exactly one."""
    candidates = list_candidates(image, other)
    error = None if trusted else candidates.untrusted_error
    if error or len(candidates.sources) > 1:
        is_offset = error == POSITION_ERROR and len(candidates.sources) == 1
        message = POSITION_ERROR if is_offset else _CHANNEL_GRID_ERROR
        raise InputError(message, f"{image.path}, {other.path}")
    return next(iter(candidates.sources))


def list_candidates(image: Scan, mask: Scan) -> AxisCandidates:
    """Raises InputError if the shapes allow no map."""
    if mask.header is image.header:  # an annotation, drawn on the image's grid
        return AxisCandidates()
    if image.header.affine is None or mask.header.affine is None:
        candidates = _match_indices(image, mask)
    else:
        candidates = _match_positions(image, mask) or _match_directions(image.header, mask.header)
    if not candidates.sources:
        shapes = (f"{scan.path} is {scan.header.format_shape()}" for scan in (image, mask))
        if isinstance(image, DicomScan) and (files := image.describe_irregular_files()):
            raise InputError(_IRREGULAR_SERIES_ERROR, f"{', '.join(shapes)}; {files}")
        raise InputError(_SHAPE_ERROR, ", ".join(shapes))
    return candidates


def _match_indices(image: Scan, mask: Scan) -> AxisCandidates:
    target, moving = image.header, mask.header
    is_series = isinstance(image, DicomScan) and not target.is_2d
    is_tagged = max(target.orientation, moving.orientation) > 1
    if is_tagged and not (is_series or target.axes or moving.axes):
        return _match_orientation_tags(target, moving)
    if target.shape != moving.shape:
        return AxisCandidates({})
    sources, error = {AxisMap(): "by index"}, None
    has_one_affine = (target.affine is None) != (moving.affine is None)
    if is_series and isinstance(image, DicomScan):
        first, last = (image.frames[index].instance_number or 0 for index in (0, -1))
        error = _SLICE_ORDER_ERROR if first > last else _NO_POSITION_ERROR
    elif (target.axes == "xyz") != (moving.axes == "xyz"):
        error = _NO_POSITION_ERROR
        # An array from nibabel has (x, y, z) axes, and one from SimpleITK (z, y, x).
        reversal = AxisMap((0, 2, 1) if target.shape[0] == 1 else (2, 1, 0))
        has_array = "zyx" in (target.axes, moving.axes)
        if has_array and reversal.permute_axes(moving.shape) == target.shape:
            sources[reversal] = "in nibabel's axis order"
    elif target.orientation != moving.orientation or (has_one_affine and not target.is_2d):
        error = _NO_POSITION_ERROR
    return AxisCandidates(sources, bool(error), error)


def _match_orientation_tags(image: ScanHeader, mask: ScanHeader) -> AxisCandidates:
    """Some labelling tools obey EXIF and TIFF orientation tags, and some ignore them."""
    to_image, to_mask = get_upright_map(image.orientation), get_upright_map(mask.orientation)
    # Each is from the mask as it is read to the image as it is read.
    as_stored = compose_maps(
        to_mask.invert() if mask.orientation_applied else AxisMap(),
        to_image if image.orientation_applied else AxisMap(),
    )
    as_displayed = compose_maps(
        AxisMap() if mask.orientation_applied else to_mask,
        AxisMap() if image.orientation_applied else to_image.invert(),
    )
    sources = {as_stored: "ignoring the orientation tags", as_displayed: "by the orientation tags"}
    sources = {m: text for m, text in sources.items() if m.permute_axes(mask.shape) == image.shape}
    return AxisCandidates(sources, trusted_map=AxisMap() if AxisMap() in sources else None)


def compose_maps(first: AxisMap, second: AxisMap) -> AxisMap:
    flips = [(a in second.flipped) != (second.order[a] in first.flipped) for a in range(3)]
    return AxisMap(second.permute_axes(first.order), tuple(compress(range(3), flips)))


def _match_positions(image: Scan, mask: Scan) -> AxisCandidates | None:
    """The maps that put each mask voxel on an image voxel. A NIfTI file has two transforms."""
    target, moving = image.header, mask.header
    assert target.affine is not None and moving.affine is not None
    if target.shape == moving.shape and np.array_equal(target.affine, moving.affine):
        image_qform = image.qform_fields if isinstance(image, NiftiScan) else None
        if isinstance(mask, NiftiScan) and mask.qform_fields in (None, image_qform):
            return AxisCandidates()
    transforms = {"by sform": (target.affine, moving.affine)}
    qforms = [s.get_qform() if isinstance(s, NiftiScan) else None for s in (image, mask)]
    if any(qform is not None for qform in qforms):
        transforms["by qform"] = (
            target.affine if qforms[0] is None else qforms[0],
            moving.affine if qforms[1] is None else qforms[1],
        )
    if target.mm_per_unit != moving.mm_per_unit and 1 in (target.mm_per_unit, moving.mm_per_unit):
        # ITK and most scripts copy an image's numbers to its mask, but not their unit.
        scale = np.diag([target.mm_per_unit / moving.mm_per_unit] * 3 + [1])
        transforms["in the same unit"] = (target.affine, scale @ moving.affine)
    sources: dict[AxisMap, str] = {}
    for source, affines in transforms.items():
        match = _compare_affines(target, moving, *affines)
        if match and np.abs(match[1]).max() <= _TOLERANCE:
            sources.setdefault(match[0], source)
    return AxisCandidates(sources) if sources else None


def _match_directions(image: ScanHeader, mask: ScanHeader) -> AxisCandidates:
    """For grids that do not coincide. A flip is certain only if the origin accounts for it too."""
    assert image.affine is not None and mask.affine is not None
    sources = {AxisMap(): "by index"} if image.shape == mask.shape else {}
    if match := _compare_affines(image, mask, image.affine, mask.affine):
        axis_map, offsets = match
        changed = [a for a in range(3) if a in axis_map.flipped or axis_map.order[a] != a]
        if all(abs(offsets[axis].mean()) < image.shape[axis] / 4 for axis in changed):
            sources = {axis_map: "by the affines' directions"}
        elif not sources or not any(map(_is_default_affine, (image.affine, mask.affine))):
            sources[axis_map] = "by the affines' directions"
    # A script that has no geometry writes the origin 0.
    has_positions = image.affine[:3, 3].any() and mask.affine[:3, 3].any()
    return AxisCandidates(sources, True, POSITION_ERROR if has_positions else _NO_POSITION_ERROR)


def _is_default_affine(affine: Affine) -> bool:
    """The identity of nibabel or of ITK, which a script writes if it has no geometry."""
    return np.array_equal(affine, np.eye(4)) or np.array_equal(affine, LPS_TO_RAS)


def _compare_affines(
    image: ScanHeader, mask: ScanHeader, image_affine: Affine, mask_affine: Affine
) -> tuple[AxisMap, NDArray[np.float64]] | None:
    """The nearest map that fits the shapes, and its error in voxels: (3 axes, 8 corners)."""
    onto_mask = np.linalg.solve(mask_affine, image_affine)
    linear = onto_mask[2::-1, 2::-1]  # from (z, y, x) of the image to (z, y, x) of the mask
    order = np.abs(linear).argmax(axis=0)
    if sorted(order) != [0, 1, 2] or tuple(np.take(mask.shape, order)) != image.shape:
        return None
    last = np.array(image.shape)[:, None] - 1
    flipped = (linear[order, range(3)] < 0) & (last[:, 0] > 0)
    corners = (linear @ (_CORNERS * last) + onto_mask[2::-1, 3:])[order]
    axis_map = AxisMap(tuple(order.tolist()), tuple(np.flatnonzero(flipped).tolist()))
    return axis_map, corners - (_CORNERS ^ flipped[:, None]) * last
