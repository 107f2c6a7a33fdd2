"""Decoding and rescaling the frames of a DICOM file."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.dicom_elements import read_dataset
from normsweep.utils.errors import DataError

if TYPE_CHECKING:
    from normsweep.datasets.readers.dicom import DicomFrame

_PIXEL_DATA_TAG = b"\xe0\x7f\x10\x00"
# The length of an element's header, by transfer syntax: implicit and explicit VR little endian.
_HEADER_LENGTHS = {"1.2.840.10008.1.2": 8, "1.2.840.10008.1.2.1": 12}
_JPEG_EXTENDED = "1.2.840.10008.1.2.4.51"
# The functions of imagecodecs for what GDCM and Pillow cannot decode.
_CODECS = {
    _JPEG_EXTENDED: "jpeg8_decode",
    **{f"1.2.840.10008.1.2.4.{number}": "jpeg2k_decode" for number in (201, 202, 203)},  # HTJ2K
}


class NativeLayout(NamedTuple):
    """Uncompressed greyscale pixels, which are read without parsing the header again."""

    dtype: str
    bits_stored: int
    header_length: int


def find_native_layout(dataset: Any) -> NativeLayout | None:
    header_length = _HEADER_LENGTHS.get(dataset.file_meta.TransferSyntaxUID)
    bits, bits_stored = dataset.get("BitsAllocated"), dataset.get("BitsStored") or 0
    kind = {0: "u", 1: "i"}.get(dataset.get("PixelRepresentation"))
    is_grey = dataset.PhotometricInterpretation == "MONOCHROME2"
    is_plain = dataset.get("SamplesPerPixel") == 1 and "ModalityLUTSequence" not in dataset
    has_valid_depth = bits in (8, 16) and 0 < bits_stored <= bits
    if header_length and kind and is_grey and is_plain and has_valid_depth:
        return NativeLayout(f"<{kind}{bits // 8}", bits_stored, header_length)
    return None


def decode_frames(
    stream: BinaryIO, frames: Sequence["DicomFrame"], inverts_monochrome1: bool
) -> Iterator[NDArray[Any]]:
    """Each as (channels, rows, columns), rescaled, with high values bright."""
    from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

    dataset = None
    for frame in frames:
        if (stored := _read_native_frame(stream, frame)) is not None:
            yield _rescale_values(stored[None], *frame.rescale)
            continue
        if dataset is None:
            dataset = read_dataset(stream)
        stored = decode_stored_values(dataset, frame.index)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            stored = apply_color_lut(stored, dataset)
        if stored.ndim == 3:
            yield _rescale_values(np.moveaxis(stored, -1, 0)[:3], 1.0, 0.0)
            continue
        if "ModalityLUTSequence" in dataset:
            stored = apply_modality_lut(stored, dataset)
        if inverts_monochrome1 and dataset.PhotometricInterpretation == "MONOCHROME1":
            stored = (-1.0 if dataset.PixelRepresentation else 2.0**dataset.BitsStored - 1) - (
                stored.astype(np.float64)
            )
        yield _rescale_values(stored[None], *frame.rescale)


def decode_stored_values(dataset: Any, index: int) -> NDArray[Any]:
    """One frame of a whole dataset, as (rows, columns) or (rows, columns, samples)."""
    import imagecodecs
    from pydicom.encaps import get_frame
    from pydicom.pixels.decoders.base import get_decoder
    from pydicom.pixels.utils import pixel_array

    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in _CODECS and (syntax != _JPEG_EXTENDED or dataset.BitsStored > 8):
        count = int(dataset.get("NumberOfFrames") or 1)
        encoded = get_frame(dataset.PixelData, index, number_of_frames=count)
        if b"\xff\xd9" not in encoded[-16:]:  # libjpeg would fill in the missing rows
            raise ValueError("its frame has no end marker")
        values = getattr(imagecodecs, _CODECS[syntax])(encoded)
        if values.shape[:2] != (dataset.Rows, dataset.Columns):
            raise ValueError(f"its frame has the shape {values.shape}")
        values = values.astype(f"{'ui'[dataset.PixelRepresentation]}{values.itemsize}")
        return _clear_unused_bits(values, dataset.BitsStored)
    try:
        is_supported = get_decoder(syntax).is_available
    except NotImplementedError:
        is_supported = False
    if not is_supported:
        raise DataError(
            f"{dataset.filename} has the transfer syntax {syntax.name!r}, which is unsupported. "
            "Export it uncompressed."
        )
    return pixel_array(dataset, index=index)


def _read_native_frame(stream: BinaryIO, frame: "DicomFrame") -> NDArray[Any] | None:
    """None if anything is unusual, so that pydicom decodes or rejects it."""
    if not (layout := frame.layout):
        return None
    values = np.empty(frame.shape, layout.dtype)
    stream.seek(frame.pixel_offset)
    header = stream.read(layout.header_length)
    length, start = int.from_bytes(header[-4:], "little"), frame.index * values.nbytes
    is_explicit = header[4:8] in (b"OW\0\0", b"OB\0\0")
    if header[:4] != _PIXEL_DATA_TAG or is_explicit != (layout.header_length == 12):
        return None
    stream.seek(start, 1)
    if not start + values.nbytes <= length < 2**32 - 1:  # the maximum marks encapsulated data
        return None
    if stream.readinto(values) != values.nbytes:  # type: ignore[attr-defined]
        return None
    return _clear_unused_bits(values, layout.bits_stored)


def _clear_unused_bits(values: NDArray[Any], bits_stored: int) -> NDArray[Any]:
    """They may hold an overlay. Shifting back extends the sign."""
    if (shift := 8 * values.itemsize - bits_stored) > 0:
        values <<= shift
        values >>= shift
    return values


def _rescale_values(stored: NDArray[Any], slope: float, intercept: float) -> NDArray[Any]:
    """As int16 if that holds every value, else as float32."""
    if stored.dtype.kind in "iu" and slope == 1 and intercept.is_integer():
        low, high = int(stored.min()) + intercept, int(stored.max()) + intercept
        if low >= -(2**15) and high < 2**15:  # then overflows in between cancel
            values = stored.astype(np.int16, copy=False)
            return values + np.int64(intercept).astype(np.int16) if intercept else values
    values = (stored.astype(np.float64) * slope + intercept).astype(np.float32)
    with np.errstate(invalid="ignore"):
        compact = values.astype(np.int16)
    return compact if np.array_equal(compact, values) else values
