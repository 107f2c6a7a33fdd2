"""Compare DICOM import with rt-utils and highdicom: equal voxels, and CPU time.

pip install highdicom rt-utils
python benchmarks/dicom.py DIRECTORY

The two libraries write the annotations of a synthetic CT series, which stays in DIRECTORY.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import h5py
import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid
from rt_utils import RTStructBuilder

from normsweep import import_store
from normsweep.datasets import Store

SHAPE = (150, 512, 512)
ORGANS = [f"organ {number}" for number in range(1, 9)]


def create_labels() -> np.ndarray:
    """Ellipsoids of 30 to 100 slices, every second with a cavity."""
    labels, (z, y, x) = np.zeros(SHAPE, np.uint8), np.ogrid[: SHAPE[0], : SHAPE[1], : SHAPE[2]]
    for index in range(len(ORGANS)):
        row, column = 190 + 130 * (index // 4), 110 + 98 * (index % 4)
        radius = np.float32((z - 75) / (15 + 5 * index)) ** 2 + np.float32(
            ((y - row) / 60) ** 2 + ((x - column) / 45) ** 2
        )
        labels[(radius < 1) & (radius >= 0.2 * (index % 2))] = index + 1
    return labels


def write_files(directory: Path) -> None:
    """The header is that of a real scanner's file, from pydicom's examples."""
    labels, random, slices = create_labels(), np.random.default_rng(0), []
    series_uid, ct_directory = generate_uid(), directory / "ct"
    ct_directory.mkdir(parents=True)
    for z, plane in enumerate(labels):
        dataset = pydicom.dcmread(pydicom.examples.get_path("ct"))
        pixels = random.integers(0, 1100, plane.shape) + 20 * plane
        dataset.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
        dataset.SeriesInstanceUID, dataset.InstanceNumber = series_uid, z + 1
        dataset.ImagePositionPatient, dataset.SliceLocation = [-160, -180, 5.0 * z], 5.0 * z
        dataset.save_as(ct_directory / f"{z}.dcm")
        slices.append(dataset)
    structures = RTStructBuilder.create_new(str(ct_directory))
    for number, name in enumerate(ORGANS, 1):
        structures.add_roi((labels == number).transpose(1, 2, 0), name=name)
    structures.save(str(directory / "rtstruct.dcm"))
    tissue = codes.SCT.Tissue
    segments = [
        highdicom.seg.SegmentDescription(number, name, tissue, tissue, "MANUAL")
        for number, name in enumerate(ORGANS, 1)
    ]
    uids, equipment = (generate_uid(), 1, generate_uid(), 1), ("a", "b", "c", "d")
    seg = highdicom.seg.Segmentation(slices, labels, "BINARY", segments, *uids, *equipment)
    seg.save_as(directory / "seg.dcm")


def write_arrays(store: Path, slices: list[pydicom.Dataset], labels: np.ndarray) -> None:
    """As a conversion script would: no checks, no hash, no fsync and no compression."""
    with h5py.File(store, "w") as file:
        image = np.stack([each.pixel_array for each in slices])
        image += np.int16(slices[0].RescaleIntercept)
        file["image"], file["mask"] = image, labels


def convert_with_rt_utils(directory: Path, store: Path) -> None:
    structures = RTStructBuilder.create_from(str(directory / "ct"), str(directory / "rtstruct.dcm"))
    labels = np.zeros((*SHAPE[1:], SHAPE[0]), np.uint8)
    for number, name in enumerate(ORGANS, 1):
        labels[structures.get_roi_mask_by_name(name)] = number
    write_arrays(store, structures.series_data, labels.transpose(2, 0, 1))


def convert_with_highdicom(directory: Path, store: Path) -> None:
    slices = list(map(pydicom.dcmread, (directory / "ct").iterdir()))
    slices.sort(key=lambda each: each.ImagePositionPatient[2])
    labels = highdicom.seg.segread(directory / "seg.dcm").get_pixels_by_source_instance(
        [each.SOPInstanceUID for each in slices],
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    write_arrays(store, slices, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not (directory := arguments.directory).exists():
        write_files(directory)
    ours, theirs = directory / "normsweep.h5", directory / "baseline.h5"
    for name, convert in (("rtstruct", convert_with_rt_utils), ("seg", convert_with_highdicom)):
        options = {"masks": directory / f"{name}.dcm", "overwrite": True}
        functions = {
            partial(import_store, directory / "ct", ours, **options): [],
            partial(convert, directory, theirs): [],
        }
        for _ in range(arguments.repeats + 1):  # the first imports modules
            for function, seconds in functions.items():
                start = time.process_time()
                function()
                seconds.append(time.process_time() - start)
        own, baseline = (statistics.median(seconds[1:]) for seconds in functions.values())
        with h5py.File(theirs) as file:
            store = Store(ours)
            (case,) = store.catalog.cases
            assert np.array_equal(store.image(case)[:, 0], file["image"])
            differences = np.count_nonzero(store.truth(case) != file["mask"][:])
        print(
            f"{name}: import {own:.2f} s of CPU, {convert.__name__} {baseline:.2f} s "
            f"({baseline / own:.1f}x); {differences} of {case.foreground_pixels:,} voxels differ"
        )


if __name__ == "__main__":
    main()
