"""DICOM images, and the series that they form."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse, pairwise, permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.grouping import group_values
from normsweep.datasets.readers.dicom_elements import (
    PIXEL_KEYWORDS,
    get_frame_items,
    get_numbers,
    get_tags,
    read_dataset,
)
from normsweep.datasets.readers.dicom_pixels import NativeLayout, decode_frames, find_native_layout
from normsweep.datasets.readers.scan import LPS_TO_RAS, Affine, Scan, ScanHeader
from normsweep.datasets.readers.validation import check_size, wrap_decode_errors
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
MIN_GAP_MM = 1e-3  # slices that are closer are at the same position
_MAX_COSINE_ERROR = 1e-2
_CENTIMETRES = 3  # the unit code of an ultrasound region; Doppler and M-mode regions have others
_SERIES_IDENTIFIERS = (
    *("PatientID", "OtherPatientIDs", "AccessionNumber", "StudyID"),
    *("StudyInstanceUID", "SeriesInstanceUID"),
)
_PERSON_NAMES = ("PatientName", "OtherPatientNames", "PatientBirthName", "PatientMotherBirthName")
_GENERIC_NAME = re.compile(r"anon|(patient|subject|case|name|none|unknown|removed)\b", re.I)
_AUXILIARY_TYPE = re.compile(r"LOCALIZER|SCREEN ?(SAVE|SHOT)|DOSE")
# Without a preamble, as GE's workstations save it: an early tag of group 8, and a short length.
_FIRST_ELEMENT = re.compile(rb"\x08\0[\0\1\5\x08\x12\x16]\0(.\0\0\0|(UL|CS|DA|UI).\0)", re.S)
_STOP_KEYWORDS = (*PIXEL_KEYWORDS, "SegmentationType", "StructureSetLabel")
_META_KEYWORDS = ("MediaStorageSOPClassUID", "TransferSyntaxUID")
_GROUP_KEYWORDS = ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence")
_SHARED_KEYWORDS = (
    *("SpecificCharacterSet", *_SERIES_IDENTIFIERS, *_PERSON_NAMES, "OtherPatientIDsSequence"),
    *("PatientBirthDate", "StudyDate", "SeriesNumber", "SeriesDescription", "FrameOfReferenceUID"),
    *("SOPClassUID", "Modality", "ImageType", "NumberOfFrames", "Rows", "Columns"),
    *("PhotometricInterpretation", "SamplesPerPixel", "BitsAllocated", "BitsStored"),
    *("PixelRepresentation", "ModalityLUTSequence", "RescaleSlope", "RescaleIntercept"),
    *("ImageOrientationPatient", "PixelSpacing", "ImagerPixelSpacing"),
    *("EstimatedRadiographicMagnificationFactor", "NominalScannedPixelSpacing"),
    "SequenceOfUltrasoundRegions",
)
# Nothing else is read from a header, so that `HeaderReader` compares all that matters.
_HEADER_KEYWORDS = (
    *(*_SHARED_KEYWORDS, *_GROUP_KEYWORDS),
    *("SOPInstanceUID", "InstanceNumber", "ImagePositionPatient"),
)


@dataclass(frozen=True, slots=True)
class DicomFrame:
    """One slice of a DICOM file."""

    path: Path
    name: str
    shape: tuple[int, int]
    pixel_mm: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    corner: tuple[float, ...] | None
    index: int = 0  # within the file
    instance_number: int | None = None
    channels: int = 1
    rescale: tuple[float, float] = (1.0, 0.0)
    uid: str = ""
    is_auxiliary: bool = False  # declared as a localizer, screenshot or dose report
    layout: NativeLayout | None = None  # None if pydicom must decode it
    pixel_offset: int = 0  # of the file's PixelData element

    @property
    def position_mm(self) -> float | None:
        """Millimetres along the slice's normal."""
        if not (self.orientation and self.corner):
            return None
        a, b, c, d, e, f = self.orientation  # np.cross takes 30 times as long
        x, y, z = self.corner
        return (b * f - c * e) * x + (c * d - a * f) * y + (a * e - b * d) * z


@dataclass(frozen=True)
class SeriesTags:
    """Held in memory to group files and to recognise identifiers. Never stored."""

    uid: str
    frame_of_reference: str
    number: str
    description: str
    modality: str
    is_hounsfield: bool
    patient_id: str
    birth_date: str
    identifiers: frozenset[str]
    person_names: frozenset[str]  # the identifiers that are names, rather than codes


class DicomFile(NamedTuple):
    modality: str
    tags: SeriesTags
    frames: list[DicomFrame]  # none unless it is an image


def has_dicom_signature(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or bool(_FIRST_ELEMENT.match(start))


class HeaderReader:
    """Parses only once what the files of a series have in common, which is most of the work."""

    def __init__(self) -> None:
        self._parsed: dict[tuple[object, ...], DicomFile] = {}

    def read_file(self, path: Path, name: str) -> DicomFile:
        with wrap_decode_errors(path), path.open("rb") as stream:
            dataset = read_dataset(stream, _STOP_KEYWORDS, _HEADER_KEYWORDS)
            key = _get_shared_values(dataset)
            if not (key and (file := self._parsed.get(key))):
                file = _parse_file(path, name, dataset, stream.tell())
                if key and len(file.frames) == 1:
                    self._parsed[key] = file
                return file
            frame = replace(
                file.frames[0],
                path=path,
                name=name,
                pixel_offset=stream.tell(),
                **_parse_instance(dataset, [dataset]),
            )
            return file._replace(frames=[frame])


def _get_shared_values(dataset: Any) -> tuple[object, ...] | None:
    """The unparsed values that are not specific to one instance. None if it has frame groups."""
    elements = {int(tag): element for tag, element in dataset.items()}
    if not get_tags(_GROUP_KEYWORDS).isdisjoint(elements):
        return None
    shared = map(elements.get, get_tags(_SHARED_KEYWORDS))
    meta = map(dataset.file_meta.get, _META_KEYWORDS)
    return *meta, *(each and (each.value if each.is_raw else each.to_json()) for each in shared)


def _parse_file(path: Path, name: str, dataset: Any, pixel_offset: int) -> DicomFile:
    sop_class = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.SOPClassUID
    modality = str(dataset.get("Modality") or "")
    if "Surface" in sop_class.name:  # its modality is SEG, but it is a mesh
        modality = ""
    if modality in ("SEG", "RTDOSE") or (
        "Rows" not in dataset and "Image Storage" not in sop_class.name
    ):
        return DicomFile(modality, _parse_series_tags(dataset), [])
    count = int(dataset.get("NumberOfFrames") or 1)
    check_size(path, (count, dataset.Rows, dataset.Columns))
    frames = [_parse_frame(path, name, dataset, index, pixel_offset) for index in range(count)]
    return DicomFile(modality, _parse_series_tags(dataset), frames)


def _parse_series_tags(tags: Any) -> SeriesTags:
    name = str(tags.get("PatientName") or "")
    datasets = [tags, *tags.get("OtherPatientIDsSequence", [])]
    ids = [value for dataset in datasets for value in _get_values(dataset, _SERIES_IDENTIFIERS)]
    # "=" separates the alphabetic, ideographic and phonetic forms of a name.
    names = [form for value in _get_values(tags, _PERSON_NAMES) for form in value.split("=")]
    # PatientIdentityRemoved is not consulted: anonymisers set it even if identifiers remain.
    identifiers = {value for value in ids if len(value) >= 4}.union(*map(_split_name, names))
    # A digit in the family or given name marks a code. One in a suffix, as in 3rd, does not.
    names = ["^".join(n.split("^")[:2]) if re.search(r"\d", n) else n for n in names]
    person_names = {part for n in names if not re.search(r"\d", n) for part in _split_name(n)}
    for keyword in ("PatientBirthDate", "StudyDate"):
        if date := re.fullmatch(r"(\d{4})(\d\d)(\d\d)", str(tags.get(keyword) or "")):
            identifiers |= {date.expand(order) for order in (r"\1 \2 \3", r"\3 \2 \1", r"\2 \3 \1")}
    return SeriesTags(
        uid=str(tags.get("SeriesInstanceUID") or ""),
        frame_of_reference=str(tags.get("FrameOfReferenceUID") or ""),
        number=str(tags.get("SeriesNumber") or ""),
        description=str(tags.get("SeriesDescription") or ""),
        modality=str(tags.get("Modality") or ""),
        is_hounsfield=tags.get("Modality") == "CT"
        and tags.get("PhotometricInterpretation") == "MONOCHROME2",
        patient_id=str(tags.get("PatientID") or name),
        birth_date=str(tags.get("PatientBirthDate") or ""),
        identifiers=frozenset(identifiers),
        person_names=frozenset(filterfalse(_GENERIC_NAME.match, person_names)),
    )


def _get_values(tags: Any, keywords: Sequence[str]) -> list[str]:
    elements = [tags[keyword] for keyword in keywords if tags.get(keyword)]
    return [str(v) for e in elements for v in (e.value if e.VM > 1 else [e.value])]


def _split_name(name: str) -> set[str]:
    """The parts of a person's name that are long enough to identify them."""
    words = re.findall(r"[^\W_]+", name)
    # Li Wu is recognised only as a whole. A wide (CJK) character counts twice.
    full_names = {f"{a} {b}" for a, b in permutations(words[:2], 2) if _measure_width(a + b) >= 4}
    return full_names | {word for word in words if _measure_width(word) >= 3}


def _measure_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) == "W" else 1 for letter in text)


def _parse_instance(dataset: Any, position_items: Sequence[Any]) -> dict[str, Any]:
    number = get_numbers([dataset], "InstanceNumber")
    corner = get_numbers(position_items, "ImagePositionPatient")
    if corner and len(corner) != 3:
        raise ValueError(f"ImagePositionPatient has {len(corner)} values")
    return {
        "uid": str(dataset.get("SOPInstanceUID") or ""),
        "instance_number": int(number[0]) if number else None,
        "corner": corner,
    }


def _parse_frame(path: Path, name: str, tags: Any, index: int, pixel_offset: int) -> DicomFrame:
    def get_frame_numbers(sequence: str, keyword: str) -> tuple[float, ...] | None:
        return get_numbers(get_frame_items(tags, index, sequence), keyword)

    (slope,) = get_frame_numbers("PixelValueTransformationSequence", "RescaleSlope") or (1.0,)
    (offset,) = get_frame_numbers("PixelValueTransformationSequence", "RescaleIntercept") or (0.0,)
    pixel_mm = get_frame_numbers("PixelMeasuresSequence", "PixelSpacing")
    pixel_mm = pixel_mm or _get_modality_spacing(tags)
    orientation = get_frame_numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    if orientation and len(orientation) != 6:
        raise ValueError(f"ImageOrientationPatient has {len(orientation)} values")
    return DicomFrame(
        path=path,
        name=name,
        index=index,
        shape=(tags.Rows, tags.Columns),
        channels=1 if tags.PhotometricInterpretation.startswith("MONOCHROME") else 3,
        pixel_mm=pixel_mm if pixel_mm and len(pixel_mm) == 2 and min(pixel_mm) > 0 else None,
        orientation=orientation,
        rescale=(slope, offset),
        is_auxiliary=bool(_AUXILIARY_TYPE.search(str(tags.get("ImageType") or ""))),
        layout=find_native_layout(tags),
        pixel_offset=pixel_offset,
        **_parse_instance(tags, get_frame_items(tags, index, "PlanePositionSequence")),
    )


def _get_modality_spacing(tags: Any) -> tuple[float, ...] | None:
    """(row, column) spacing in mm of modalities that have no PixelSpacing."""
    if detector_mm := tags.get("ImagerPixelSpacing"):
        magnification = float(tags.get("EstimatedRadiographicMagnificationFactor") or 1)
        return tuple((np.ravel(detector_mm).astype(float) / magnification).tolist())
    if scanned_mm := tags.get("NominalScannedPixelSpacing"):
        return tuple(np.ravel(scanned_mm).astype(float).tolist())
    region_spacings = {
        (10 * abs(region.get("PhysicalDeltaY") or 0), 10 * abs(region.get("PhysicalDeltaX") or 0))
        for region in tags.get("SequenceOfUltrasoundRegions", [])
        if region.get("PhysicalUnitsXDirection") == _CENTIMETRES
        and region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    return region_spacings.pop() if len(region_spacings) == 1 else None


@dataclass(eq=False)
class DicomScan(Scan):
    """A series, or one slice of it."""

    tags: SeriesTags
    frames: Sequence[DicomFrame]
    inverts_monochrome1: bool = True  # not for a mask, whose stored values are its labels
    other_frames: Sequence[DicomFrame] = ()  # localizers and such, which only `split_frames` has
    format_name = "DICOM"

    def __post_init__(self) -> None:
        self.frames = sorted(self.frames, key=get_frame_key)

    @property
    def source_names(self) -> tuple[str, ...]:
        return tuple(frame.name for frame in self.frames)

    @property
    def uids(self) -> frozenset[str]:
        return self._uids

    @cached_property
    def _uids(self) -> frozenset[str]:
        own = (self.tags.uid, self.tags.frame_of_reference)
        return frozenset(filter(None, (*own, *(frame.uid for frame in self.frames))))

    def split_frames(self) -> list["DicomScan"]:
        frames = (*self.frames, *self.other_frames)
        return [DicomScan(frame.path, frame.name, self.tags, [frame]) for frame in frames]

    def _read_header(self) -> ScanHeader:
        first, count = self.frames[0], len(self.frames)
        self._check_uniform()
        positions = [p for frame in self.frames if (p := frame.position_mm) is not None]
        gaps = np.diff(positions)
        is_stacked = is_stack(self.frames)
        is_regular = is_stacked and count > 1 and bool(np.ptp(gaps) < 0.1 * gaps.mean())
        return ScanHeader(
            shape=(count, *first.shape),
            channels=first.channels,
            spacing=(float(gaps.mean()) if is_regular else None, *(first.pixel_mm or (None, None))),
            affine=self._compute_affine() if is_stacked else None,
            positions=tuple(positions) if len(positions) == count else (),
            is_regular=is_regular,
        )

    def _check_uniform(self) -> None:
        groups = group_values(((f.shape, f.channels, f.pixel_mm), f) for f in self.frames)
        largest = max(groups.values(), key=lambda group: (bool(group[0].pixel_mm), len(group)))
        if others := [frame for frame in self.frames if not _has_same_size(frame, largest[0])]:
            files = dict.fromkeys(f"{f.path.name} ({_format_size(f)})" for f in others)
            raise DataError(
                f"{self.path}: {format_list(list(files))} differ in size or pixel spacing from "
                f"the other slices of their series ({_format_size(largest[0])}). Move them to a "
                "directory of their own."
            )

    def describe_irregular_files(self) -> str:
        """Which files keep the series from being one evenly spaced stack, if any."""
        slices = max(group_by_orientation(self.frames), key=len)
        positions = [frame.position_mm or 0 for frame in slices]
        gaps = np.diff(positions)
        step = np.median(gaps[gaps > MIN_GAP_MM]) if (gaps > MIN_GAP_MM).any() else 0
        neighbours = list(zip(pairwise(slices), gaps, strict=True))
        reasons = {
            "in another plane": [f for f in self.frames if not is_parallel(f, slices[0])],
            "at the same position": [
                frame for pair, gap in neighbours if gap <= MIN_GAP_MM for frame in pair
            ],
            "at an uneven gap": [
                frame
                for pair, gap in neighbours
                if gap > MIN_GAP_MM and abs(gap - step) > 0.1 * step
                for frame in pair
            ],
        }
        return "; ".join(
            f"{reason}: {format_list(list(dict.fromkeys(f.path.name for f in frames)), 6)}"
            for reason, frames in reasons.items()
            if frames and slices[0].position_mm is not None
        )

    def _compute_affine(self) -> Affine | None:
        first, last = self.frames[0], self.frames[-1]
        if not (first.pixel_mm and first.orientation and first.corner and last.corner):
            return None
        x_axis, y_axis = np.reshape(first.orientation, (2, 3))
        steps = len(self.frames) - 1
        step = np.subtract(last.corner, first.corner) / steps if steps else np.cross(x_axis, y_axis)
        row_mm, column_mm = first.pixel_mm
        affine = np.eye(4)
        affine[:3].T[:] = x_axis * column_mm, y_axis * row_mm, step, first.corner
        return LPS_TO_RAS @ affine if np.linalg.det(affine) else None

    def _read_pixels(self) -> NDArray[Any]:
        """As int16 if that holds every value, else as float32."""
        pixels: NDArray[Any] = np.empty((self.header.channels, *self.header.shape), np.int16)
        indices_by_path = group_values((frame.path, z) for z, frame in enumerate(self.frames))
        for path, indices in indices_by_path.items():
            frames = [self.frames[z] for z in indices]
            with wrap_decode_errors(path), path.open("rb") as stream:
                planes = decode_frames(stream, frames, self.inverts_monochrome1)
                for z, plane in zip(indices, planes, strict=True):
                    pixels = pixels.astype(np.result_type(pixels, plane), copy=False)
                    pixels[:, z] = plane
        return pixels


def join_series(
    tags: Sequence[SeriesTags], frames: Sequence[DicomFrame], others: Sequence[DicomFrame]
) -> DicomScan:
    """`tags` are of all related files, the series' own last. An anonymiser may have missed any."""
    identifiers = frozenset(value for each in set(tags) for value in each.identifiers)
    names = frozenset(name for each in set(tags) for name in each.person_names)
    path = frames[0].path if len({frame.name for frame in frames}) == 1 else frames[0].path.parent
    joined = replace(tags[-1], identifiers=identifiers, person_names=names)
    return DicomScan(path, frames[0].name, joined, frames, other_frames=others)


def get_frame_key(frame: DicomFrame) -> tuple[float, int, int]:
    return round(frame.position_mm or 0, 2), frame.instance_number or 0, frame.index


def is_stack(frames: Collection[DicomFrame]) -> bool:
    """Whether they are parallel, with one at each position. A cine has several at a position."""
    positions = sorted(p for frame in frames if (p := frame.position_mm) is not None)
    return (
        len(positions) == len(frames)
        and bool((np.diff(positions) > MIN_GAP_MM).all())
        and bool(np.ptp([frame.orientation or () for frame in frames], 0).max() < _MAX_COSINE_ERROR)
    )


def group_by_orientation(frames: Iterable[DicomFrame]) -> list[list[DicomFrame]]:
    """Frames without a position form one group."""

    def get_key(frame: DicomFrame) -> tuple[float, ...]:
        return tuple(round(c, 2) for c in frame.orientation or ()) if frame.corner else ()

    return list(group_values((get_key(frame), frame) for frame in frames).values())


def is_parallel(frame: DicomFrame, other: DicomFrame) -> bool:
    if not (frame.corner and frame.orientation and other.orientation):
        return False
    cosines = zip(frame.orientation, other.orientation, strict=True)
    return all(abs(a - b) < _MAX_COSINE_ERROR for a, b in cosines)


def _has_same_size(frame: DicomFrame, other: DicomFrame) -> bool:
    spacings = zip(frame.pixel_mm or (), other.pixel_mm or (), strict=False)
    is_same_shape = (frame.shape, frame.channels) == (other.shape, other.channels)
    return is_same_shape and all(abs(a - b) <= 1e-3 * b for a, b in spacings)


def _format_size(frame: DicomFrame) -> str:
    text = "x".join(map(str, frame.shape)) + (" colour" if frame.channels > 1 else "")
    return f"{text} at {frame.pixel_mm[0]:g}x{frame.pixel_mm[1]:g} mm" if frame.pixel_mm else text
