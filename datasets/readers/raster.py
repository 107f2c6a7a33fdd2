"""PNG, TIFF, BMP, GIF and JPEG files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, JpegImagePlugin, PngImagePlugin
from PIL.ImageFile import ImageFile

from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.layers import RasterLayers
from normsweep.datasets.readers.scan import Scan, ScanHeader
from normsweep.datasets.readers.tiff import TIFF_SIGNATURES, read_tiff_header, read_tiff_layers
from normsweep.datasets.readers.validation import check_size, wrap_decode_errors
from normsweep.utils.errors import DataError

RASTER_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg", ".gif")

# By signature, since extensions can be wrong. Not through Image.open, whose size limit is lower
# than MAX_VALUES and can only be changed for the whole process.
_PILLOW_FORMATS: dict[bytes, type[ImageFile]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GI": GifImagePlugin.GifImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
}
_PNG_BIT_DEPTH_OFFSET = 24


@dataclass(eq=False)
class RasterScan(Scan):
    time_index: int | None = None  # selects one volume of a time series

    @property
    def format_name(self) -> str:
        suffix = self.path.suffix.upper()[1:]
        return {"TIF": "TIFF", "JPG": "JPEG"}.get(suffix, suffix)

    def read_layers(self) -> RasterLayers:
        with wrap_decode_errors(self.path), self._open_file() as file:
            head = _read_signature(file)
            if head[:2] in TIFF_SIGNATURES:
                return read_tiff_layers(self.path, self.time_index)
            return _read_with_pillow(self.path, file, head)

    def _open_file(self) -> BinaryIO:
        return self.path.open("rb")

    def _read_header(self) -> ScanHeader:
        with self._open_file() as file:
            head = _read_signature(file)
            if head[:2] in TIFF_SIGNATURES:
                return read_tiff_header(self.path)
            image = _PILLOW_FORMATS[head[:2]](file)
            orientation = _get_orientation(image)
        shape = image.size if orientation > 4 else image.size[::-1]
        return ScanHeader((1, *shape), orientation=orientation)

    def _read_pixels(self) -> NDArray[Any]:
        layers = self.read_layers()
        pixels, alpha = layers.select_channels(self.channel_count), layers.alpha
        # Only an 8-bit PNG or BMP declares transparency: array writers tag any last channel so.
        if alpha is not None and not self.channel_count and alpha.min() < alpha.max():
            count = 3 if layers.palette is not None else layers.samples.shape[1]
            if pixels.shape[1] <= count and (self.format_name == "TIFF" or alpha.itemsize > 1):
                raise DataError(
                    f"Channel {count + 1} of {self.path} can be transparency or data. Pass "
                    f"--channels {count} to drop it, or --channels {count + 1} to keep it."
                )
        return pixels.swapaxes(0, 1)


def get_upright_map(orientation: int) -> AxisMap:
    """From stored to upright (z, y, x), for the value of an EXIF or TIFF orientation tag."""
    flipped = {2: (2,), 3: (1, 2), 4: (1,), 6: (2,), 7: (1, 2), 8: (1,)}.get(orientation, ())
    return AxisMap((0, 2, 1) if orientation > 4 else (0, 1, 2), flipped)


def _read_signature(file: BinaryIO) -> bytes:
    head = file.read(32)
    file.seek(0)
    if head[:2] not in (*_PILLOW_FORMATS, *TIFF_SIGNATURES):
        raise ValueError(f"signature {head[:2]!r} is not PNG, TIFF, BMP, GIF or JPEG")
    return head


def _get_orientation(image: ImageFile) -> int:
    """The EXIF orientation. Asked only if the header has EXIF, or Pillow would decode a PNG."""
    tag = int(image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1)
    return tag if 1 <= tag <= 8 else 1  # viewers ignore an undefined value


def _read_with_pillow(path: Path, file: BinaryIO, head: bytes) -> RasterLayers:
    palette = None
    with _PILLOW_FORMATS[head[:2]](file) as image:
        check_size(path, (image.height, image.width, len(image.getbands())))
        if image.format in ("PNG", "GIF") and getattr(image, "n_frames", 1) > 1:
            raise DataError(f"{path} is an animated {image.format}. Save it as a TIFF stack.")
        upright = get_upright_map(_get_orientation(image))
        is_16_bit = image.format == "PNG" and head[_PNG_BIT_DEPTH_OFFSET] == 16
        if is_16_bit and image.mode in ("RGB", "RGBA", "LA"):
            import imagecodecs  # Pillow would keep only the upper 8 bits

            file.seek(0)
            pixels = np.asarray(imagecodecs.png_decode(file.read()))
        else:
            pixels = np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)
            if image.mode == "P":
                palette = np.zeros((256, 3), np.uint8)
                entries = image.getpalette() or []
                palette.flat[: len(entries)] = entries
                if image.format == "GIF" and (palette == palette[:, :1]).all():
                    pixels, palette = palette[pixels, 0], None  # GIF has no other form of grey
    planes = upright.transform_array(np.atleast_3d(pixels).transpose(2, 0, 1))[None]
    planes = np.ascontiguousarray(planes)  # each later pass over interleaved colours is slow
    colour_count = 3 if planes.shape[1] >= 3 else 1
    alpha = planes[:, colour_count] if planes.shape[1] > colour_count else None
    return RasterLayers(planes[:, :colour_count], palette, alpha, is_jpeg=image.format == "JPEG")
