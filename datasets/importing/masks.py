"""Reading a mask's labels from any supported encoding."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.extents import PaddedScan, is_slicer_segmentation
from normsweep.datasets.importing.label_checks import (
    MAX_SMALL_LABEL,
    MaskStats,
    find_blur_labels,
    format_blur_error,
    is_palette_reordered,
)
from normsweep.datasets.importing.labels import (
    COLOUR_OFFSET,
    VOID_INDEX,
    encode_colours,
    format_label,
    parse_label,
    quote_label,
)
from normsweep.datasets.importing.mask_group import MaskGroup, align_member
from normsweep.datasets.importing.options import ImportOptions, PackSettings
from normsweep.datasets.importing.overlaps import ClassRegion, Overlap, merge_regions
from normsweep.datasets.importing.repeated_segments import check_repeated_segments
from normsweep.datasets.importing.segment_regions import (
    read_segment_regions,
    split_classes,
    transform_region,
)
from normsweep.datasets.importing.segments import normalize_name
from normsweep.datasets.readers.arrays import ArrayScan
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.datasets.readers.layers import RasterLayers
from normsweep.datasets.readers.nifti import NiftiScan
from normsweep.datasets.readers.raster import RasterScan
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.readers.segmented import VOID_SEGMENT, SegmentedScan
from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.datasets.run_length import RunLengthArray
from normsweep.datasets.store_writer import MAX_CLASSES
from normsweep.utils.text import format_list

NOT_FINITE_ERROR = (
    "These files hold NaN or infinite values. Replace those, or --exclude the subject."
)
_INTEGER_TOLERANCE = 1.001e-3  # maximum distance of a float label from an integer
_MAX_QUANTIZATION_ERROR = 0.1
_MAX_BLUR_LABELS = 16  # more in one file are blur, regardless of the other files
_MIN_BORDER_FRACTION, _MIN_FIRST_COLOUR_FRACTION = 0.6, 0.25
_VOID_RGB = [224, 224, 192]
_VOID_COLOUR = parse_label(f"#{bytes(_VOID_RGB).hex()}")


class _MaskPlanes(NamedTuple):
    values: NDArray[Any]  # (planes, z, y, x)
    palette: NDArray[Any] | None = None  # if the values are its indices
    is_jpeg: bool = False
    void: NDArray[np.bool_] | None = None  # (z, y, x), if any pixel is void
    first_colour: int = 0  # palette entry 0 as a label, if the values are colours


class DecodedMask(NamedTuple):
    runs: RunLengthArray  # (z, y, x): the file's integer values
    plane: NDArray[Any]  # before rounding and the threshold
    source: _MaskPlanes
    colours: dict[int, int]  # of each palette index in use
    has_background_plane: bool | None
    overlap: Overlap | None = None


def decode_mask(mask: Scan, settings: PackSettings) -> DecodedMask:
    """One value for each voxel, from any encoding, without the checks of a ground truth."""
    if isinstance(mask, MaskGroup) or _has_segments(mask):
        return _decode_regions(mask, settings)
    source, options = _read_planes(mask, settings), settings.options
    palette = source.palette
    plane, has_background_plane = _merge_planes(
        mask, source.values, is_thresholded=bool(options.threshold)
    )
    runs = _round_labels(RunLengthArray.from_array(plane), mask, options)
    colours = {}
    if palette is not None:
        colours = {index: int(encode_colours(palette[index])) for index in runs.count_values()}
    if is_palette_reordered(colours):
        runs = runs.map_values(colours.__getitem__, np.int32)
    return DecodedMask(runs, plane, source, colours, has_background_plane)


def read_mask(mask: Scan, settings: PackSettings) -> tuple[NDArray[Any], MaskStats]:
    """The labels (z, y, x), with 0 for background."""
    options, declared = settings.options, settings.declared
    runs, plane, source, colours, has_background_plane, overlap = decode_mask(mask, settings)
    _, palette, is_jpeg, void, first_colour = source
    if options.background:
        runs = runs.map_values(options.swap_background, np.int64)
    is_drawn = isinstance(mask, SegmentedScan)  # so neither blurred, inverted nor one-hot
    is_indexed = palette is not None or is_drawn or isinstance(mask, MaskGroup)
    void_label = None if void is None else VOID_INDEX if is_indexed else _VOID_COLOUR
    if declared.ignore_label not in (None, options.ignore_label):
        void, void_label = plane == declared.ignore_label, declared.ignore_label
    if void_label in options.label:
        void_label = None
    elif void is not None and options.ignore_label is not None:
        plane = np.where(void, np.int32(options.ignore_label), runs.to_array())
        runs = RunLengthArray.from_array(plane)
    pixel_counts = runs.count_values(excluded=(0, options.ignore_label))
    values = _expand_runs(runs)
    if len(pixel_counts) == 1 and not is_drawn:
        _check_slices_not_one_hot(mask, values, sum(pixel_counts.values()))
    may_be_blurred = not is_drawn and len(pixel_counts) > 1 and max(pixel_counts) > MAX_SMALL_LABEL
    stats = MaskStats(
        path=f"{mask.path} ({mask.referenced_path})" if mask.referenced_path else str(mask.path),
        pixel_counts=pixel_counts,
        interior_counts=_count_interior_pixels(values) if may_be_blurred else pixel_counts,
        palette=colours,
        size=values.size,
        void_label=void_label,
        has_background_plane=has_background_plane,
        enclosing_label=None
        if is_drawn
        else _find_enclosing_label(values, pixel_counts, first_colour),
        overlap=overlap,
    )
    max_blur_count = max(_MAX_BLUR_LABELS, len(pixel_counts) / 2)
    is_blurred = len(find_blur_labels([stats], settings)) > max_blur_count
    if is_blurred or (is_jpeg and _has_jpeg_noise(pixel_counts, options)):
        raise InputError(format_blur_error(max(pixel_counts), is_jpeg=is_jpeg), mask.path)
    if pixel_counts and not is_drawn:
        _check_labels(values, stats, options)
    if options.label:
        kept = {*options.kept_labels, options.ignore_label}
        values = _expand_runs(runs.map_values(lambda v: v if v in kept else 0, np.int64))
    return values, stats


def _has_jpeg_noise(labels: Collection[int], options: ImportOptions) -> bool:
    """JPEG turns a label of 1 into blocks of 0 and 1, which look like a valid mask."""
    is_faint = options.threshold is None and any(0 < n <= MAX_SMALL_LABEL for n in labels)
    return is_faint or len(labels) > 1


def _has_segments(mask: Scan) -> bool:
    if isinstance(mask, SegmentedScan):
        return True
    if mask.format_name != "NRRD" or not is_slicer_segmentation(mask):
        return False
    if mask.header.segments or mask.header.channels == 1:
        return bool(mask.header.segments)
    return compute_one_hot_coverage(mask.load_pixels()) != 1


def _decode_regions(mask: Scan, settings: PackSettings) -> DecodedMask:
    colours: dict[int, int] = {}
    if is_group := isinstance(mask, MaskGroup):
        regions = _read_member_regions(mask, settings, colours)
    else:
        regions = read_segment_regions(mask, settings)
    plane, overlap = merge_regions(mask, regions, settings)
    runs, void = RunLengthArray.from_array(plane), None
    if is_group and settings.options.background:  # `read_mask` expects the files' own background
        runs = runs.map_values(settings.options.swap_background, np.int64)
    if settings.segment_values.get(VOID_SEGMENT) == VOID_INDEX and VOID_INDEX in runs.values:
        void = plane == VOID_INDEX
    return DecodedMask(runs, plane, _MaskPlanes(plane[None], void=void), colours, None, overlap)


def _read_member_regions(
    group: MaskGroup, settings: PackSettings, colours: dict[int, int]
) -> Iterator[ClassRegion]:
    """On the grid of the first member. Adds the members' palette entries to `colours`."""
    check_repeated_segments(group, settings)
    options = settings.options
    ignored = {options.ignore_label: options.ignore_label} if options.ignore_label else {}
    for scan, label in group.members:
        value = None if label is None else settings.segment_values[normalize_name(label)]
        if value == 0:
            continue
        axis_map = align_member(group, scan)
        if _has_segments(scan):
            regions = read_segment_regions(scan, settings, value)
        else:
            decoded = decode_mask(scan, settings)
            runs = decoded.runs.map_values(options.swap_background, np.int64)
            labels = runs.count_values(excluded=(0, options.ignore_label))
            if decoded.source.is_jpeg and _has_jpeg_noise(labels, options):
                raise InputError(format_blur_error(max(labels), is_jpeg=True), scan.path)
            if len(labels) > 1 and label is not None:
                raise InputError(
                    "These files should each hold one class, but have several values. If all are "
                    "foreground, pass --threshold 1; if they are blurred, half the highest value.",
                    f"{scan.path}: {format_list(list(map(format_label, labels)), 5)}",
                )
            if len(labels) > MAX_CLASSES:
                raise InputError(format_blur_error(max(labels)), scan.path)
            if value is None:
                colours |= decoded.colours
            regions = split_classes(_expand_runs(runs), {n: value or n for n in labels} | ignored)
        yield from (transform_region(each, scan.header.shape, axis_map) for each in regions)


def _read_planes(mask: Scan, settings: PackSettings) -> _MaskPlanes:
    if isinstance(mask, RasterScan):
        return _read_raster(mask, settings)
    if isinstance(mask, DicomScan):
        return _MaskPlanes(replace(mask, inverts_monochrome1=False).load_pixels())
    return _MaskPlanes(mask.load_pixels())


def _read_raster(mask: RasterScan, settings: PackSettings) -> _MaskPlanes:
    """A palette gives indices, unless the options or the other masks require its colours."""
    options = settings.options
    max_label = max(*options.label, options.background, options.ignore_label or 0)
    by_colour = settings.by_colour or options.threshold is not None or max_label >= COLOUR_OFFSET
    layers = _remove_inversion(mask.read_layers())
    if layers.alpha is not None and layers.samples.any():
        # Writers tag the last of four one-hot planes as alpha.
        planes = np.concatenate([layers.samples.swapaxes(0, 1), layers.alpha[None]])
        if compute_one_hot_coverage(planes) == 1:
            return _MaskPlanes(planes)
    palette = None if by_colour else layers.palette
    with wrap_decode_errors(mask.path):
        planes = (layers.render_colours() if palette is None else layers.samples).swapaxes(0, 1)
    if layers.alpha is not None and layers.alpha.min() < layers.alpha.max():
        # Painted on a transparent layer. In a single colour, the alpha is the mask.
        painted = planes[:, layers.alpha > 0]
        is_uniform = (painted == painted[:, :1]).all()
        is_alpha_mask = is_uniform and (not painted.any() or len(np.unique(layers.alpha)) > 2)
        planes = layers.alpha[None] if is_alpha_mask else planes * (layers.alpha > 0)
    first_colour = 0
    if by_colour and layers.palette is not None and not options.background:
        first_colour = int(encode_colours(layers.palette[0]))
    return _MaskPlanes(planes, palette, layers.is_jpeg, _find_void(planes, palette), first_colour)


def _remove_inversion(layers: RasterLayers) -> RasterLayers:
    """WhiteIsZero and ImageJ's inverting lookup table change the display, not the labels."""
    palette = layers.palette
    if palette is None or len(palette) != 256 or (palette[0] != 255).any() or palette[255].any():
        return layers._replace(white=None)
    # An optimised palette can start with white too, but is short and padded with black.
    is_inverting = palette[254].any() or bool((layers.samples == 255).any())
    return layers._replace(palette=None) if is_inverting else layers


def _find_void(planes: NDArray[Any], palette: NDArray[Any] | None) -> NDArray[np.bool_] | None:
    """PASCAL VOC and LabelMe mark unlabelled pixels with the last entry of their palette."""
    if palette is not None and palette[VOID_INDEX:].tolist() == [_VOID_RGB]:
        void = planes[0] == VOID_INDEX
    elif len(planes) == 3 and planes.dtype == np.uint8:
        void = np.logical_and.reduce([p == v for p, v in zip(planes, _VOID_RGB, strict=True)])
    else:
        return None
    return np.asarray(void) if void.any() else None


def _round_labels(runs: RunLengthArray, mask: Scan, options: ImportOptions) -> RunLengthArray:
    values = runs.values
    if not np.isfinite(values).all():
        raise InputError(NOT_FINITE_ERROR, mask.path)
    if options.threshold is not None:
        labels = (values >= options.threshold).astype(np.int64)
        if options.ignore_label is not None:
            labels[values == options.ignore_label] = options.ignore_label
        return replace(runs, values=labels)
    is_float = values.dtype.kind == "f"
    if is_float and (error := np.abs(values - np.rint(values)).max()) > _INTEGER_TOLERANCE:
        # nibabel saves float labels in an integer type with a scale factor, which rounds them.
        step = mask.quantization_step if isinstance(mask, NiftiScan | PaddedScan) else 0
        if error > min(step / 2, _MAX_QUANTIZATION_ERROR) + _INTEGER_TOLERANCE:
            raise InputError(format_blur_error(float(values.max())), mask.path)
    if values.itemsize > 2 and max(-float(values.min()), float(values.max())) >= 2**31:
        message = "These masks hold labels of 2**31 or more. Number the classes from 1."
        raise InputError(message, mask.path)
    return replace(runs, values=np.rint(values).astype(np.int32)) if is_float else runs


def _expand_runs(runs: RunLengthArray) -> NDArray[Any]:
    fits_uint8 = runs.values.min() >= 0 and runs.values.max() <= 255
    return replace(runs, values=runs.values.astype(np.uint8 if fits_uint8 else np.int32)).to_array()


def _count_interior_pixels(values: NDArray[Any]) -> dict[int, int]:
    if 1 in values.shape[1:] and len(values) > 1:
        values = values.reshape(1, *sorted(values.shape)[1:])
    corners = values[:, :-1, :-1]
    is_interior = (corners == values[:, 1:, :-1]) & (corners == values[:, :-1, 1:])
    interior = corners[is_interior]
    return RunLengthArray.from_array(interior).count_values() if interior.size else {}


def _check_labels(values: NDArray[Any], stats: MaskStats, options: ImportOptions) -> None:
    if not options.label and len(stats.pixel_counts) > MAX_CLASSES:
        raise InputError(
            f"These masks hold more than {MAX_CLASSES} labels. Keep some with --label, join them "
            "with --threshold 1, or check that they are masks.",
            stats.path,
        )
    if not options.label and (label := min(stats.pixel_counts)) < 0:
        raise InputError(
            f"These masks hold the label {label}. If it marks unlabelled pixels, pass "
            f"--ignore-label {label}; if it is a class, list the classes with --label.",
            stats.path,
        )
    label = max(stats.pixel_counts, key=stats.pixel_counts.__getitem__)
    fraction = stats.pixel_counts[label] / values.size
    if label not in options.large_label and (
        fraction > 0.9 or (fraction > 0.5 and _compute_border_fraction(values, label) == 1)
    ):
        name = quote_label(label)
        raise InputError(
            f"Label {name} covers nearly all of these masks. If it marks unlabelled pixels, pass "
            f"--ignore-label {name}; if all masks are inverted, --background {name}; if only "
            f"these are, invert them; if it is right, --large-label {name}.",
            f"{stats.path} ({fraction:.0%})",
        )


def _find_enclosing_label(
    values: NDArray[Any], pixel_counts: dict[int, int], first_colour: int
) -> int | None:
    """A possible background: the majority label, or else palette entry 0, if on the border."""
    label = next((v for v, count in pixel_counts.items() if 2 * count > values.size), first_colour)
    fraction = _compute_border_fraction(values, label) if label in pixel_counts else 0
    minimum = _MIN_FIRST_COLOUR_FRACTION if label == first_colour else _MIN_BORDER_FRACTION
    return label if fraction > minimum else None


def _compute_border_fraction(values: NDArray[Any], label: int) -> float:
    borders = np.concatenate([values[:, [0, -1]], values[:, :, [0, -1]]], axis=None)
    return float(np.mean(borders == label))


def compute_one_hot_coverage(planes: NDArray[Any]) -> float | None:
    """The fraction of pixels set in any plane. None unless the planes are binary and disjoint."""
    set_count = np.count_nonzero(planes)
    if set_count > planes[0].size or set_count != np.count_nonzero(planes.any(axis=0)):
        return None
    if set_count and np.count_nonzero(planes == planes.max()) != set_count:
        return None
    return float(set_count / planes[0].size)


def _check_slices_not_one_hot(mask: Scan, labels: NDArray[Any], foreground_count: int) -> None:
    """Reject a (z, y, x) mask of one class that is really one-hot along one of those axes."""
    for axis, length in enumerate(labels.shape):
        is_possible = min(labels.shape) > 1 and foreground_count * length == labels.size
        if is_possible and compute_one_hot_coverage(np.moveaxis(labels, axis, 0)) == 1:
            raise InputError(
                "These masks are one-hot encoded along an axis that would be read as spatial. Save "
                "one label for each pixel (argmax) or, for arrays, pass --channel-axis first or "
                "last.",
                f"{mask.path} has {length} planes",
            )


def _merge_planes(
    mask: Scan, planes: NDArray[Any], *, is_thresholded: bool
) -> tuple[NDArray[Any], bool | None]:
    """From (planes, z, y, x) to labels, and whether plane 0 was a one-hot background plane.

    That is None if the mask has only one plane, or equal ones.
    """
    is_raster, is_array = isinstance(mask, RasterScan), isinstance(mask, ArrayScan)
    if len(planes) == 1 or (is_array and planes.any() and (planes == planes[:1]).all()):
        return np.asarray(planes[0]), None
    is_rgb = len(planes) == 3 and planes.dtype == np.uint8 and (is_raster or is_array)
    if not (is_rgb and is_raster and planes.max() > 1):  # pure red, green and blue are colours
        coverage = compute_one_hot_coverage(planes)
        if coverage == 1:
            return planes.argmax(axis=0), True
        if is_array and coverage is not None and not (is_rgb and planes.max() > 1):
            if 2 * np.count_nonzero(planes[0]) > planes[0].size:
                raise InputError(
                    "Plane 0 of these one-hot masks looks like the background, but some pixels are "
                    "set in no plane. Save one label for each pixel, with a value of its own for "
                    "--ignore-label.",
                    mask.path,
                )
            return (planes.argmax(axis=0) + 1) * planes.any(axis=0), False
    if is_rgb:
        return (planes.max(axis=0) if is_thresholded else encode_colours(planes)), False
    raise InputError(
        "These masks have several channels or frames, and are not a one-hot encoding with a "
        "background plane. Save one label for each voxel, and each frame in a separate file.",
        mask.path,
    )
