"""NRRD and MetaImage volumes, through SimpleITK."""

import math
import re
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.scan import (
    LPS_TO_RAS,
    Scan,
    ScanHeader,
    SlicerSegment,
    build_volume_header,
    get_mm_per_unit,
)
from normsweep.utils.errors import DataError

ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
_DATA_FILE = re.compile(rb"(?:ElementDataFile\s*[=:]|^data ?file:)[ \t]*([^\r\n]*)", re.I | re.M)
_MAX_HEADER_BYTES = 2**20
_MAX_COLOUR_COMPONENTS = 4
_NRRD_DOMAIN_KINDS = ("domain", "space", "time", "none", "???")
_METAIMAGE_POSITION_FIELDS = (
    *("TransformMatrix", "Rotation", "Orientation"),
    *("Offset", "Position", "Origin"),
)


class _DeclaredGeometry(NamedTuple):
    """What ITK omits: it ignores units, and defaults to 1 mm and to LPS axes at the origin."""

    units: list[str]  # for each of (x, y, z); empty if undeclared
    has_spacing: list[bool]
    has_position: bool
    time_axis: int | None = None  # of (z, y, x)


class ItkScan(Scan):
    @property
    def format_name(self) -> str:
        return "NRRD" if self.path.suffix.lower() in (".nrrd", ".nhdr") else "MetaImage"

    def _read_header(self) -> ScanHeader:
        with self.path.open("rb") as file:
            head = file.read(_MAX_HEADER_BYTES)
        self._check_data_file(head)
        reader = self._create_reader()
        reader.ReadImageInformation()
        size, steps = reader.GetSize(), reader.GetSpacing()
        n = min(3, len(size))
        declared = (_parse_nrrd if self.format_name == "NRRD" else _parse_metaimage)(head)
        scales = np.array([get_mm_per_unit(unit or "mm") for unit in declared.units[:n]])
        affine = np.eye(4)
        affine[:n, :n] = np.reshape(reader.GetDirection(), (len(size), -1))[:n, :n] * steps[:n]
        affine[:n, 3] = reader.GetOrigin()[:n]
        affine[:n] *= np.nan_to_num(scales, nan=1)[:, None]
        spacing = np.linalg.norm(affine[:n, :n] * np.where(scales > 0, 1, np.nan), axis=0)
        components = reader.GetNumberOfComponents()
        if len(size) == 4 and components == 1:
            time_count = size[3]
        else:  # 3D Slicer saves a sequence as components
            time_count = components if len(size) <= 3 and components > _MAX_COLOUR_COMPONENTS else 1
        return build_volume_header(
            size,
            tuple(np.where(declared.has_spacing[:n], spacing, np.nan)),
            LPS_TO_RAS @ affine if declared.has_position or min(steps) < 0 else None,
            components,
            time_point_count=time_count,
            is_regular=declared.time_axis is None,
            time_axis=declared.time_axis,
            mm_per_unit=float(np.nan_to_num(scales[0], nan=1)),
            segments=_list_segments(reader),
        )

    def _read_pixels(self) -> NDArray[Any]:
        import SimpleITK

        try:
            image = self._create_reader().Execute()
        except RuntimeError as error:  # MetaImage's own reason is a stale errno
            raise ValueError("its voxels cannot all be read") from error
        voxels: NDArray[Any] = SimpleITK.GetArrayFromImage(image)
        return np.moveaxis(voxels, -1, 0) if image.GetNumberOfComponentsPerPixel() > 1 else voxels

    def _create_reader(self) -> Any:
        import SimpleITK

        reader: Any = SimpleITK.ImageFileReader()  # type: ignore[no-untyped-call]
        reader.SetImageIO("NrrdImageIO" if self.format_name == "NRRD" else "MetaImageIO")
        reader.SetNumberOfThreads(1)  # cases are read in parallel already
        reader.SetFileName(str(self.path))
        return reader

    def _check_data_file(self, head: bytes) -> None:
        """A header can name any file on the machine as its voxels."""
        if match := _DATA_FILE.search(head):
            target = PureWindowsPath(match[1].decode(errors="replace").strip())  # either slash
            if target.anchor or ".." in target.parts or str(target).startswith("LIST"):
                raise DataError(
                    f"{self.path} points outside its directory or to a list of files ({target}). "
                    "Save it as one .nrrd or .mha file."
                )
        elif len(head) == _MAX_HEADER_BYTES and not (
            self.format_name == "NRRD" and re.search(rb"\n\r?\n", head)
        ):
            raise ValueError(f"its header exceeds {_MAX_HEADER_BYTES:,} bytes")


def _parse_nrrd(head: bytes) -> _DeclaredGeometry:
    text = _decode_header(re.split(rb"\n\r?\n", head, maxsplit=1)[0])
    fields = {
        name.lower().replace(" ", ""): value
        for name, value in re.findall(r"^([A-Za-z ]+): (.*)", text, re.M)
    }
    axis_count = int(fields["dimension"])
    kinds = fields.get("kinds", "").lower().split() or ["domain"] * axis_count
    # ITK moves the one axis of another kind into the components of a voxel.
    axes = [axis for axis, kind in enumerate(kinds) if kind in _NRRD_DOMAIN_KINDS]
    axis_units = re.findall(r'"([^"]*)"', fields.get("units", "")) or [""] * axis_count
    space_units = re.findall(r'"([^"]*)"', fields.get("spaceunits", ""))
    spacings = fields.get("spacings", "").split() or ["nan"] * axis_count
    has_position = "spacedirections" in fields
    return _DeclaredGeometry(
        units=space_units or [axis_units[axis] for axis in axes],
        has_spacing=[
            kinds[axis] != "time" and (has_position or not math.isnan(float(spacings[axis])))
            for axis in axes
        ],
        has_position=has_position,
        time_axis=next((2 - n for n, axis in enumerate(axes[:3]) if kinds[axis] == "time"), None),
    )


def _parse_metaimage(head: bytes) -> _DeclaredGeometry:
    text = _decode_header(head.partition(b"ElementDataFile")[0])
    fields = dict(re.findall(r"^\s*(\w+)\s*[=:][ \t]*(.*)", text, re.M))
    return _DeclaredGeometry(
        units=[fields.get("DistanceUnits", "").strip(" ?\r")] * 3,
        has_spacing=["ElementSpacing" in fields or "ElementSize" in fields] * 3,
        has_position=not fields.keys().isdisjoint(_METAIMAGE_POSITION_FIELDS),
    )


def _decode_header(header: bytes) -> str:
    try:
        return header.decode()
    except UnicodeDecodeError:
        return header.decode("latin-1")


def _list_segments(reader: Any) -> tuple[SlicerSegment, ...]:
    """Before version 4.11, Slicer gave each segment a layer of its own and the value 1."""
    fields = {k: reader.GetMetaData(k) for k in reader.GetMetaDataKeys() if k.startswith("Segment")}
    is_layered = reader.GetNumberOfComponents() > 1
    indices = sorted(int(m[1]) for key in fields if (m := re.fullmatch(r"Segment(\d+)_Name", key)))
    return tuple(
        SlicerSegment(
            name=fields[f"Segment{index}_Name"],
            layer=int(fields.get(f"Segment{index}_Layer", index if is_layered else 0)),
            value=int(fields.get(f"Segment{index}_LabelValue", 1)),
        )
        for index in indices
    )
