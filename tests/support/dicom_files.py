"""DICOM series, SEG and RTSTRUCT files on any grid. SimpleITK computes their coordinates."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK
from pydicom import uid
from skimage.measure import find_contours


def build_item(**values):
    item = pydicom.Dataset()
    item.update(values)
    return item


def save_dataset(path, dataset, syntax=uid.ExplicitVRLittleEndian):
    if "TransferSyntaxUID" not in getattr(dataset, "file_meta", ()):
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def use_undefined_lengths(path):
    """As DCMTK writes sequences."""
    dataset = pydicom.dcmread(path)
    for element in (each for each in dataset.iterall() if each.VR == "SQ"):
        element.is_undefined_length = True
        for item in element.value:
            item.is_undefined_length_sequence_item = True
    save_dataset(path, dataset)


def edit_file(path, target=None, **values):
    """Set elements, or delete those that are None."""
    dataset = pydicom.dcmread(path)
    for keyword, value in values.items():
        delattr(dataset, keyword) if value is None else setattr(dataset, keyword, value)
    return save_dataset(target or path, dataset)


def create_grid(array, direction=None, spacing=(0.8, 1.3, 2.5)):
    """A SimpleITK image of a (z, y, x) array."""
    grid = SimpleITK.GetImageFromArray(array)
    grid.SetOrigin((-31.5, 12.25, 100))
    grid.SetSpacing(spacing)
    grid.SetDirection(np.ravel(np.eye(3) if direction is None else direction).tolist())
    return grid


def get_plane(grid, z):
    return {
        "ImagePositionPatient": np.round(grid.TransformIndexToPhysicalPoint((0, 0, z)), 5).tolist(),
        "ImageOrientationPatient": (
            np.reshape(grid.GetDirection(), (3, 3)).T[:2].ravel().round(8).tolist()
        ),
        "PixelSpacing": list(grid.GetSpacing()[1::-1]),
    }


@dataclass
class Series:
    grid: SimpleITK.Image
    paths: list[Path]
    datasets: list[pydicom.Dataset]

    def place_array(self, array):
        """On this series' grid."""
        image = SimpleITK.GetImageFromArray(array)
        image.CopyInformation(self.grid)
        return image

    def build_header(self, modality, sop_class):
        shared = ("PatientID", "PatientName", "StudyInstanceUID")
        return build_item(
            **{keyword: self.datasets[0].get(keyword) for keyword in shared},
            SpecificCharacterSet="ISO_IR 192",
            Modality=modality,
            SOPClassUID=sop_class,
            SOPInstanceUID=uid.generate_uid(),
            SeriesInstanceUID=uid.generate_uid(),
        )

    def build_reference(self, z):
        return build_item(
            ReferencedSOPClassUID=self.datasets[z].SOPClassUID,
            ReferencedSOPInstanceUID=self.datasets[z].SOPInstanceUID,
        )


def save_ct(directory, grid, patient="P1", prefix="CT", **tags):
    shared = {
        keyword: uid.generate_uid()
        for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    }
    shared |= {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "PatientID": patient}
    series = Series(grid, [], [])
    for z, plane in enumerate(SimpleITK.GetArrayFromImage(grid)):
        dataset = build_item(**shared | get_plane(grid, z) | {"InstanceNumber": z + 1} | tags)
        dataset.set_pixel_data(plane, "MONOCHROME2", 8 * plane.itemsize)
        series.paths.append(save_dataset(directory / f"{prefix}{z}.dcm", dataset))
        series.datasets.append(dataset)
    return series


def trace_contours(mask):
    """(z, points as (x, y)) around each part and each hole of a (z, y, x) mask."""
    return [
        (z, ring[:-1, ::-1] - 1)
        for z, plane in enumerate(mask)
        for ring in find_contours(np.pad(plane, 1), 0.5)
    ]


def save_rtstruct(path, series, rois, contour_type="CLOSED_PLANAR"):
    """`rois` has a mask, or the result of `trace_contours`, for each name."""
    dataset = series.build_header("RTSTRUCT", uid.RTStructureSetStorage)
    dataset.StructureSetLabel = "test"
    first, slice_count = series.datasets[0], len(series.datasets)
    referenced = build_item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=list(map(series.build_reference, range(slice_count))),
    )
    dataset.ReferencedFrameOfReferenceSequence = [
        build_item(
            FrameOfReferenceUID=first.FrameOfReferenceUID,
            RTReferencedStudySequence=[build_item(RTReferencedSeriesSequence=[referenced])],
        )
    ]
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    for number, (name, roi) in enumerate(rois.items(), 1):
        contours = []
        for z, ring in trace_contours(roi) if isinstance(roi, np.ndarray) else roi:
            to_point = series.grid.TransformContinuousIndexToPhysicalPoint
            points = np.round([to_point((float(x), float(y), float(z))) for x, y in ring], 3)
            contours.append(
                build_item(
                    ContourImageSequence=[series.build_reference(int(z))],
                    ContourGeometricType="POINT" if name == "isocentre" else contour_type,
                    NumberOfContourPoints=len(points),
                    ContourData=points.ravel().tolist(),
                )
            )
        dataset.StructureSetROISequence.append(build_item(ROINumber=number, ROIName=name))
        item = build_item(ReferencedROINumber=number, ContourSequence=contours)
        dataset.ROIContourSequence.insert(0, item)
    return save_dataset(path, dataset, uid.ImplicitVRLittleEndian)


def save_seg(path, series, labels, names, kind="BINARY", syntax=uid.ExplicitVRLittleEndian):
    """`labels` is a SimpleITK image on any grid. Frames are shuffled, and empty ones omitted."""
    dataset = series.build_header("SEG", uid.SegmentationStorage)
    dataset.FrameOfReferenceUID = series.datasets[0].FrameOfReferenceUID
    dataset.ReferencedSeriesSequence = [
        build_item(
            SeriesInstanceUID=series.datasets[0].SeriesInstanceUID,
            ReferencedInstanceSequence=[*map(series.build_reference, range(len(series.datasets)))],
        )
    ]
    dataset.SegmentationType = kind
    dataset.SegmentSequence = [
        build_item(SegmentNumber=number, SegmentLabel=name) for number, name in names.items()
    ]
    array, frames = SimpleITK.GetArrayFromImage(labels), []
    for number in [None] if kind == "LABELMAP" else names:
        for z, plane in enumerate(array if number is None else array == number):
            if plane.any():
                values = get_plane(labels, z)
                position = {"ImagePositionPatient": values.pop("ImagePositionPatient")}
                group = build_item(PlanePositionSequence=[build_item(**position)])
                if number:
                    group.SegmentIdentificationSequence = [
                        build_item(ReferencedSegmentNumber=number)
                    ]
                frames.append((group, plane))
    frames = [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]
    measures = build_item(
        PixelSpacing=values.pop("PixelSpacing"), SpacingBetweenSlices=labels.GetSpacing()[2]
    )
    dataset.SharedFunctionalGroupsSequence = [
        build_item(
            PixelMeasuresSequence=[measures], PlaneOrientationSequence=[build_item(**values)]
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [group for group, _ in frames]
    pixels = np.array([plane for _, plane in frames])
    if kind == "FRACTIONAL":
        dataset.MaximumFractionalValue = 200
        pixels = np.where(pixels, 100, 99)
    pixels = pixels.astype(np.uint16 if pixels.max() > 255 else np.uint8)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    if kind == "BINARY":
        dataset.update({"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0})
        dataset.PixelData = pydicom.pixels.pack_bits(pixels)
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    return save_dataset(path, dataset)
