"""NIfTI and Analyze volumes."""

import logging
import math
import zlib
from io import BufferedIOBase, BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from normsweep.datasets.readers.layers import is_alpha_a_channel
from normsweep.datasets.readers.scan import Affine, Scan, ScanHeader, build_volume_header
from normsweep.utils.errors import DataError

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI's codes for metres and microns
_QFORM_FIELDS = ("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z")
_MAX_HEADER_BYTES = 540
_SMALL_FILE_BYTES = 2**18  # decompresses to at most 270 MB
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_REPAIR_LOGGER = logging.Logger(__name__, logging.CRITICAL)  # nibabel logs each header repair


class NiftiScan(Scan):
    """nibabel reads the header. The voxels bypass it, since ISA-L inflates them twice as fast."""

    _fields: Any = None  # the nibabel header, once `header` is read

    @property
    def format_name(self) -> str:
        return "Analyze" if self._has_voxel_file else "NIfTI"

    @property
    def _has_voxel_file(self) -> bool:
        return self.path.name.lower().endswith((".hdr", ".hdr.gz"))

    @property
    def qform_fields(self) -> tuple[float, ...] | None:
        """The raw qform, which is much cheaper to compare than to convert. None if it is unset."""
        has_affine, fields = self.header.affine is not None, self._fields
        if not (has_affine and hasattr(fields, "get_qform") and fields["qform_code"]):
            return None
        return (*fields["pixdim"][:4].tolist(), *(float(fields[name]) for name in _QFORM_FIELDS))

    @property
    def quantization_step(self) -> float:
        """The difference between neighbouring values of scaled integer voxels; otherwise 0."""
        _ = self.header
        is_integer = self._fields.get_data_dtype().kind in "iu"
        return float(abs(self._fields.get_slope_inter()[0] or 0)) if is_integer else 0.0

    def get_qform(self) -> Affine | None:
        """The qform in mm. `header.affine` is the sform if the file has both."""
        if self.qform_fields is None:
            return None
        try:
            affine: Affine = self._fields.get_qform()
        except ValueError:  # its quaternion is no rotation
            return None
        affine[:3] *= self.header.mm_per_unit
        return affine if np.isfinite(affine).all() else None

    def _read_header(self) -> ScanHeader:
        self._fields = fields = _parse_header(_read_header_bytes(self.path))
        handedness, *pixdim = fields["pixdim"][:4].tolist()
        # The repairs cost as much as inflating a small volume, and only these ones matter.
        if abs(handedness) != 1 or min(pixdim) <= 0:
            fields.check_fix(logger=_REPAIR_LOGGER)
        affine, steps, unit = None, fields["pixdim"][1:4].tolist(), 1.0
        if hasattr(fields, "get_sform"):
            unit = _MM_PER_UNIT.get(int(fields["xyzt_units"]) % 8, 1.0)
            if fields["sform_code"] or fields["qform_code"]:
                affine = fields.get_best_affine()
                norms = [math.hypot(*column) for column in affine[:3, :3].T.tolist()]
                # Some files give only directions here, and sizes in pixdim.
                if all(map(_is_one, norms)):
                    affine[:3, :3] *= steps
                else:
                    steps = norms
                affine[:3] *= unit
        elif self.path.with_suffix(".mat").exists():  # where SPM keeps an Analyze volume's affine
            import nibabel

            affine = nibabel.Spm2AnalyzeImage.from_filename(self.path).affine
        # A pixdim of 0 means unknown, and the repair has replaced it with 1.
        spacing = tuple(
            math.nan if declared == 0 and _is_one(step) else step * unit
            for declared, step in zip(pixdim, steps, strict=True)
        )
        colours = 3 if fields.get_data_dtype().names else 1
        size = fields.get_data_shape()
        time_count = size[3] if len(size) == 4 and colours == 1 else 1
        return build_volume_header(
            size, spacing, affine, colours, mm_per_unit=unit, time_point_count=time_count
        )

    def _read_pixels(self) -> NDArray[Any]:
        fields = self._fields
        voxels = np.empty(math.prod(fields.get_data_shape()), fields.get_data_dtype())
        offset = fields.get_data_offset()
        with _open_file(self._find_voxel_file() if self._has_voxel_file else self.path) as file:
            file.seek(offset if self._has_voxel_file else max(offset, fields.sizeof_hdr + 4))
            if file.readinto(voxels.view(np.uint8).data) < voxels.nbytes:
                raise EOFError("its last voxels are missing")
            file.read(1)  # gzip compares its checksum only on reaching the end
        if voxels.dtype.names:
            has_alpha = "A" in voxels.dtype.names
            is_rgba = has_alpha and is_alpha_a_channel(voxels["A"], 3, self.channel_count)
            return np.stack([voxels[colour] for colour in ("RGBA" if is_rgba else "RGB")])
        slope, intercept = fields.get_slope_inter()
        if slope in (None, 1) and not intercept:
            return voxels
        return np.asarray(voxels * np.float32(slope) + np.float32(intercept or 0), np.float32)

    def _find_voxel_file(self) -> Path:
        stem = self.path.name[: self.path.name.lower().rindex(".hdr")]
        for suffix in (".img", ".img.gz", ".IMG", ".IMG.GZ"):
            if (path := self.path.with_name(stem + suffix)).exists():
                return path
        raise DataError(f"{self.path} has no {stem}.img beside it. Copy both files.")


def _is_one(length: float) -> bool:
    return abs(length - 1) < 1e-6  # the rounding error of a float32 rotation


def _read_header_bytes(path: Path) -> bytes:
    if path.suffix.lower() == ".gz":  # a gzip reader would inflate a hundred times as much
        with path.open("rb", buffering=0) as compressed:
            head = zlib.decompressobj(_GZIP_WBITS).decompress(
                compressed.read(2048), _MAX_HEADER_BYTES
            )
        if len(head) == _MAX_HEADER_BYTES:
            return head
    with _open_file(path) as file:
        return file.read(_MAX_HEADER_BYTES)


def _open_file(path: Path) -> BufferedIOBase:
    if path.suffix.lower() != ".gz":
        return path.open("rb")
    if path.stat().st_size <= _SMALL_FILE_BYTES:  # one call reduces contention for the GIL
        return BytesIO(igzip.decompress(path.read_bytes()))  # type: ignore[no-untyped-call]
    return igzip.IGzipFile(path, "rb")  # type: ignore[no-untyped-call]


def _parse_header(block: bytes) -> Any:
    import nibabel

    header_class: Any
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header, nibabel.Spm2AnalyzeHeader):
        if header_class.may_contain_header(block):
            return header_class(block[: header_class.sizeof_hdr], check=False)
    raise ValueError("it has no NIfTI or Analyze header")
