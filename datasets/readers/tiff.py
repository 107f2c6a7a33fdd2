"""TIFF files, including OME-TIFF and ImageJ hyperstacks."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.layers import RasterLayers
from normsweep.datasets.readers.scan import ScanHeader, get_mm_per_unit
from normsweep.datasets.readers.validation import check_size
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list

TIFF_SIGNATURES = (b"II", b"MM")
_CHANNEL_AXES = "CS"  # tifffile's codes: channel, and sample of a pixel
_SPATIAL_STACK_AXES = "ZIQ"  # depth, and the two codes for an undeclared axis
_MAX_UNCALIBRATED_MM = 0.01  # coarser plain resolution tags are print settings, such as 300 dpi


def read_tiff_header(path: Path) -> ScanHeader:
    """The header of one time point, if the file is a time series of volumes."""
    with _open_tiff(path) as tiff:
        (series, *_), header = _read_layout(path, tiff)
        return replace(
            header,
            spacing=_get_spacing(series, "ZYX" if header.is_regular else "?YX"),
            orientation=int(series.keyframe.tags.valueof("Orientation", 1)) or 1,
            orientation_applied=False,
            is_planar_array=series.kind == "shaped" and series.axes == "SYX",
        )


def read_tiff_layers(path: Path, time_index: int | None = None) -> RasterLayers:
    """`time_index` selects one volume of a time series."""
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

    with _open_tiff(path) as tiff:
        series, header = _read_layout(path, tiff)
        page, axes = series[0].keyframe, "I" + series[0].axes
        if page.photometric == PHOTOMETRIC.SEPARATED:
            raise DataError(f"{path} is CMYK. Save it as RGB.")
        if time_index is None:
            samples = np.stack([each.asarray(maxworkers=1) for each in series])
        else:
            samples = _read_time_point(path, series[0], time_index)
            axes = series[0].axes.replace("T", "")
        last = [axes.index(axis) for axis in "CSYX" if axis in axes]
        samples = np.moveaxis(samples, last, range(-len(last), 0))
        samples = samples.reshape(-1, header.channels, *header.shape[1:])
        palette = alpha = white = None
        if page.photometric == PHOTOMETRIC.PALETTE and samples.shape[1] == 1:
            is_16_bit = page.colormap.max() > 255
            palette = (page.colormap >> 8 if is_16_bit else page.colormap).T.astype(np.uint8)
    if page.extrasamples and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED:
        samples, alpha = samples[:, :-1], samples[:, -1]
    if page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype.kind in "bu":
        white = 2**page.bitspersample - 1
    return RasterLayers(samples, palette, alpha, page.compression == COMPRESSION.JPEG, white)


def _open_tiff(path: Path) -> Any:
    import tifffile

    return tifffile.TiffFile(path, _multifile=False)  # OME metadata can name other files


def _read_layout(path: Path, tiff: Any) -> tuple[list[Any], ScanHeader]:
    """The series and the shape of one time point. A stack may have a series for each page."""
    series = [s for s in tiff.series if not s.keyframe.is_reduced] or tiff.series  # no thumbnails
    # tifffile only logs a broken chain of pages, and reads a cut stack as a shorter one.
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("its last pages are missing")
    if len(kinds := sorted({f"{s.shape} {s.dtype}" for s in series})) > 1:
        message = f"{path} holds images of several sizes or dtypes: {format_list(kinds)}."
        raise DataError(f"{message} Save each separately.")
    sizes = list(zip(series[0].axes, series[0].shape, strict=True))
    stack_sizes = [(axis, n) for axis, n in sizes if n != 1 and axis not in _CHANNEL_AXES + "YX"]
    stack_axes = "".join(axis for axis, n in stack_sizes if n > 1)
    if len(series) > 1:  # the series of an OME file are separate images
        stack_axes = ("R" if series[0].kind == "ome" else "I") + stack_axes
    time_count = dict(sizes)["T"] if stack_axes in ("TZ", "ZT") else 1
    if len(stack_axes) > 1 and time_count == 1:
        raise DataError(
            f"{path} holds {len(series)} series of shape {series[0].shape} with axes "
            f"{series[0].axes}, which is more than one stack. Save one volume per file, or one "
            "series with its axes declared, as in tifffile's metadata={'axes': 'TZYX'} or 'ZCYX'."
        )
    frame_count = len(series) * math.prod(n for _, n in stack_sizes) // time_count
    channel_count = math.prod(n for axis, n in sizes if axis in _CHANNEL_AXES)
    shape = frame_count, dict(sizes)["Y"], dict(sizes)["X"]
    check_size(path, (frame_count, channel_count, *shape[1:]))
    is_volume = time_count > 1 or stack_axes in _SPATIAL_STACK_AXES
    header = ScanHeader(shape, channel_count, is_regular=is_volume, time_point_count=time_count)
    return series, replace(header, time_axis=0 if stack_axes == "T" else None)


def _get_spacing(series: Any, axes: str) -> tuple[float | None, ...]:
    """In mm. tifffile collects it from OME, ImageJ and vendor metadata, or the resolution tags."""
    scales, units = series.coord_scales, series.coord_units
    is_calibrated = series.kind == "imagej" and "unit" in series.parent.imagej_metadata
    spacing = []
    for axis in axes:
        unit = units.get(axis, "")
        mm = scales.get(axis, math.nan) * get_mm_per_unit(unit)
        is_print_setting = unit in ("inch", "centimeter") and mm > _MAX_UNCALIBRATED_MM
        is_known = 0 < mm < math.inf and (is_calibrated or not is_print_setting)
        spacing.append(mm if is_known else None)
    return tuple(spacing)


def _read_time_point(path: Path, series: Any, time_index: int) -> NDArray[Any]:
    """Reads only that volume, so that a whole time series is read once."""
    time_axis = series.axes.index("T")
    if series.dataoffset is not None:  # ImageJ may write no pages beyond the first
        dtype = series.dtype.newbyteorder(series.parent.byteorder)
        voxels = np.memmap(path, dtype, "r", series.dataoffset, series.shape)
        return np.asarray(voxels.take(time_index, time_axis), series.dtype)
    page_shape = series.keyframe.shape
    page_indices = np.arange(len(series)).reshape(series.shape[: -len(page_shape)])
    page_indices = page_indices.take(time_index, time_axis)
    pages = series.parent.asarray(key=page_indices.ravel().tolist(), series=series, maxworkers=1)
    return np.reshape(pages, (*page_indices.shape, *page_shape))
