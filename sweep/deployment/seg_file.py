"""Writing a mask as a binary DICOM Segmentation of its series (PS3.3, A.51)."""

from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.readers.dicom import DicomFrame, DicomScan
from normsweep.datasets.readers.dicom_elements import (
    PIXEL_KEYWORDS,
    get_frame_items,
    get_numbers,
    read_dataset,
)
from normsweep.datasets.readers.validation import wrap_decode_errors
from normsweep.utils.atomic_write import atomic_path

# An archive files the SEG by these. They must be present, even if empty.
_REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL_KEYWORDS = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod"),
    *("LossyImageCompressionRatio", "LossyImageCompressionMethod"),
)
_MAX_LABEL_BYTES = 64


def write_seg(
    path: Path, scan: DicomScan, classes: NDArray[np.uint8], names: Sequence[str]
) -> None:
    """`classes` is (z, y, x). Class `i` is segment `i`, named `names[i - 1]`."""
    import pydicom

    with wrap_decode_errors(scan.path), scan.frames[0].path.open("rb") as stream:
        source = read_dataset(stream, PIXEL_KEYWORDS)
        dataset = _build_header(source, scan, names)
    present = np.array([np.bincount(p[p > 0], minlength=len(names) + 1) for p in classes]).T
    # Empty frames are omitted, but a file needs at least one.
    frames = np.argwhere(present).tolist() or [[1, 0]]
    _add_frame_groups(dataset, source, scan, frames)
    dataset.NumberOfFrames = len(frames)
    # Frames are not padded to whole bytes, so any eight of them are packed together.
    dataset.PixelData = b"".join(
        np.packbits(
            [classes[z] == number for number, z in frames[start : start + 8]], bitorder="little"
        ).tobytes()
        for start in range(0, len(frames), 8)
    )
    dataset["PixelData"].VR = "OB"
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    with atomic_path(path) as temporary_path:
        dataset.save_as(temporary_path, enforce_file_format=True)


def _build_header(source: Any, scan: DicomScan, names: Sequence[str]) -> Any:
    from pydicom.uid import SegmentationStorage, generate_uid

    date, time = datetime.now().strftime("%Y%m%d %H%M%S").split()
    tissue = _build_code("85756007", "SCT", "Tissue")
    return _build_item(
        SpecificCharacterSet="ISO_IR 192",
        **{keyword: str(source.get(keyword) or "") for keyword in _REQUIRED_KEYWORDS},
        **{keyword: source[keyword].value for keyword in _OPTIONAL_KEYWORDS if keyword in source},
        StudyInstanceUID=source.get("StudyInstanceUID") or generate_uid(None),
        SOPClassUID=SegmentationStorage,
        SOPInstanceUID=generate_uid(None),
        SeriesInstanceUID=generate_uid(None),
        Modality="SEG",
        SeriesNumber=300,
        SeriesDescription="normsweep segmentation",
        InstanceNumber=1,
        ContentDate=date,
        ContentTime=time,
        ContentLabel="NORMSWEEP",
        ContentDescription="",
        ContentCreatorName="",
        Manufacturer="normsweep",
        ManufacturerModelName="normsweep",
        DeviceSerialNumber="0",
        SoftwareVersions=version("normsweep"),
        ImageType=["DERIVED", "PRIMARY"],
        LossyImageCompression=source.get("LossyImageCompression") or "00",
        Rows=scan.header.shape[1],
        Columns=scan.header.shape[2],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        PixelRepresentation=0,
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        SegmentationType="BINARY",
        SegmentsOverlap="NO",
        SegmentSequence=[
            _build_item(
                SegmentNumber=number,
                SegmentLabel=_to_label(name),
                SegmentAlgorithmType="AUTOMATIC",
                SegmentAlgorithmName="normsweep U-Net",
                SegmentedPropertyCategoryCodeSequence=tissue,
                SegmentedPropertyTypeCodeSequence=tissue,
                RecommendedDisplayCIELabValue=_get_display_colour(number),
            )
            for number, name in enumerate(names, 1)
        ],
        ReferencedSeriesSequence=_build_sequence(
            SeriesInstanceUID=scan.tags.uid,
            ReferencedInstanceSequence=[
                _build_item(ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=uid)
                for uid in dict.fromkeys(frame.uid for frame in scan.frames)
            ],
        ),
    )


def _add_frame_groups(
    dataset: Any, source: Any, scan: DicomScan, frames: Sequence[Sequence[int]]
) -> None:
    """`frames` has the segment number and slice index of each."""
    from pydicom.uid import generate_uid

    dimensions = {"ReferencedSegmentNumber": "SegmentIdentificationSequence"}
    first, shared = scan.frames[0], _build_item()
    has_positions = all(f.corner and f.orientation and f.pixel_mm for f in scan.frames)
    has_one_orientation = len({frame.orientation for frame in scan.frames}) == 1
    if has_positions:
        dimensions["ImagePositionPatient"] = "PlanePositionSequence"
        dataset.FrameOfReferenceUID = scan.tags.frame_of_reference or generate_uid(None)
        dataset.PositionReferenceIndicator = ""
        items = get_frame_items(source, 0, "PixelMeasuresSequence")
        slice_mm = scan.header.spacing[0]
        thickness = [slice_mm] if slice_mm else get_numbers(items, "SliceThickness") or [1]
        shared.PixelMeasuresSequence = _build_sequence(
            PixelSpacing=_format_numbers(first.pixel_mm),
            SliceThickness=_format_numbers(thickness),
            **({"SpacingBetweenSlices": _format_numbers([slice_mm])} if slice_mm else {}),
        )
        if has_one_orientation:
            shared.PlaneOrientationSequence = _build_orientation(first)
    else:
        dataset.PatientOrientation = source.get("PatientOrientation") or ""
    derivation = _build_code("113076", "DCM", "Segmentation")
    purpose = _build_code("121322", "DCM", "Source image for image processing operation")
    ranks = {z: rank for rank, z in enumerate(sorted({z for _, z in frames}), 1)}
    groups = []
    for number, z in frames:
        frame = scan.frames[z]
        reference = _build_sequence(
            ReferencedSOPClassUID=source.SOPClassUID,
            ReferencedSOPInstanceUID=frame.uid,
            **({"ReferencedFrameNumber": frame.index + 1} if "NumberOfFrames" in source else {}),
            SpatialLocationsPreserved="YES",
            PurposeOfReferenceCodeSequence=purpose,
        )
        group = _build_item(
            DerivationImageSequence=_build_sequence(
                SourceImageSequence=reference, DerivationCodeSequence=derivation
            ),
            FrameContentSequence=_build_sequence(
                DimensionIndexValues=[number, ranks[z]][: len(dimensions)]
            ),
            SegmentIdentificationSequence=_build_sequence(ReferencedSegmentNumber=number),
        )
        if has_positions:
            position = _format_numbers(frame.corner)
            group.PlanePositionSequence = _build_sequence(ImagePositionPatient=position)
            if not has_one_orientation:
                group.PlaneOrientationSequence = _build_orientation(frame)
        groups.append(group)
    dataset.SharedFunctionalGroupsSequence = [shared]
    dataset.PerFrameFunctionalGroupsSequence = groups
    uid = generate_uid(None)
    dataset.DimensionOrganizationSequence = _build_sequence(DimensionOrganizationUID=uid)
    dataset.DimensionIndexSequence = [
        _build_item(
            DimensionOrganizationUID=uid,
            DimensionIndexPointer=keyword,
            FunctionalGroupPointer=sequence,
            DimensionDescriptionLabel=keyword,
        )
        for keyword, sequence in dimensions.items()
    ]


def _build_item(**values: Any) -> Any:
    from pydicom import Dataset

    item = Dataset()
    item.update(values)  # type: ignore[arg-type]
    return item


def _build_sequence(**values: Any) -> list[Any]:
    return [_build_item(**values)]


def _build_code(value: str, scheme: str, meaning: str) -> list[Any]:
    return _build_sequence(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)


def _build_orientation(frame: DicomFrame) -> list[Any]:
    return _build_sequence(ImageOrientationPatient=_format_numbers(frame.orientation))


def _format_numbers(values: Sequence[float] | None) -> list[str]:
    from pydicom.valuerep import format_number_as_ds

    return [format_number_as_ds(float(value)) for value in values or ()]


def _to_label(name: str) -> str:
    """A backslash would separate two values."""
    return name.replace("\\", "/").encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")


def _get_display_colour(number: int) -> list[int]:
    """CIELab, scaled to 16 bits. Hues are a golden angle apart."""
    hue = 2.4 * number
    lab = np.array([65, 128 + 50 * np.cos(hue), 128 + 50 * np.sin(hue)])
    return list((lab / (100, 255, 255) * 0xFFFF).astype(int).tolist())
