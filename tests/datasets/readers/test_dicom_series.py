"""Series with files that are not their slices, and the decoding of slices."""

import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
from dicom_files import edit_file
from pydicom import uid
from pydicom.encaps import encapsulate
from scans import create_scan, get_import_error, import_and_open, save_scan, save_series

from normsweep import import_store
from normsweep.datasets import Store
from normsweep.datasets.readers.dicom import HeaderReader, join_series

IMAGE, MASK = create_scan(0, dtype=np.uint16)
CORONAL = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
NO_PLANE = {"ImageOrientationPatient": None, "ImagePositionPatient": None}


@pytest.fixture
def directory(tmp_path):
    save_scan(tmp_path / "data/p1/mask.nii.gz", MASK)
    return save_series(tmp_path / "data/p1", IMAGE)


def add_file(directory, **tags):
    tags |= {"SOPInstanceUID": uid.generate_uid(), "InstanceNumber": 99}
    return edit_file(directory / "1.dcm", directory / "extra.dcm", **tags)


def check_import(directory, expected=IMAGE, tolerance=0):
    result = import_store(directory.parent, directory.parents[1] / "store.h5", overwrite=True)
    (case,) = result.catalog.cases
    np.testing.assert_allclose(Store(result.store).image(case)[:, 0], expected, atol=tolerance)
    return [name for names in result.skipped.values() for name in names]


@pytest.mark.parametrize(
    "tags",
    [
        CORONAL,
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], "SeriesInstanceUID": "2.25.1"},
        NO_PLANE | {"Rows": 10},
        {"Modality": "RTDOSE"},
    ],
)
def test_a_file_that_is_no_slice_is_skipped(directory, tags):
    add_file(directory, **tags)
    assert check_import(directory) == ["p1/extra.dcm"]


def test_copies_are_skipped(directory):
    shutil.copy(directory / "2.dcm", directory / "2 (1).dcm")
    edit_file(directory / "3.dcm", directory / "again.dcm", SOPInstanceUID=uid.generate_uid())
    assert check_import(directory) == ["p1/2 (1).dcm", "p1/again.dcm"]


@pytest.mark.parametrize(
    "tags", [{}, {"Rows": 10}, {"PixelSpacing": [2, 2]}, {"ImagePositionPatient": [0, 0, 70]}]
)
def test_a_file_that_may_be_a_slice_is_named(directory, tags):
    path = add_file(directory, **tags)
    message = get_import_error(directory.parent)
    assert "extra.dcm" in message and "Move" in message
    is_size = "a directory of their own" in message
    (target := directory / "other" if is_size else directory.parents[1] / "outside").mkdir()
    path.rename(target / path.name)
    check_import(directory)


def test_the_neighbours_of_a_missing_slice_are_named(tmp_path):
    image, mask = create_scan(0, (6, 20, 24), np.uint16)
    save_scan(tmp_path / "data/p1/mask.nii.gz", mask)
    directory = save_series(tmp_path / "data/p1", image)
    moved = (directory / "3.dcm").rename(tmp_path / "3.dcm")
    assert "at an uneven gap: 4.dcm, 2.dcm" in get_import_error(directory.parent)
    moved.rename(directory / "3.dcm")
    check_import(directory, image)


def test_a_slice_in_another_plane_can_have_its_own_mask(directory):
    add_file(directory, **CORONAL)
    (directory / "mask.nii.gz").unlink()
    save_scan(directory / "extra_mask.png", MASK[0])
    (case,) = import_and_open(directory.parent, subject="(p1)").catalog.cases
    assert case.sources == ("p1/extra.dcm",)


@pytest.mark.parametrize(
    ("syntax", "encode", "tolerance"),
    [
        (uid.JPEGExtended12Bit, lambda a: imagecodecs.jpeg8_encode(a, 100, bitspersample=12), 2),
        (uid.HTJ2KLossless, lambda a: imagecodecs.htj2k_encode(a, reversible=True), 0),
        (uid.MPEG2MPML, np.ndarray.tobytes, None),
    ],
)
def test_syntaxes_that_gdcm_lacks(directory, syntax, encode, tolerance):
    def save_compressed(length=None):
        def compress(file, plane):
            file.file_meta.TransferSyntaxUID = syntax
            file.PixelData = encapsulate([bytes(encode(plane))[:length]])
            file["PixelData"].VR = "OB"

        save_series(directory, IMAGE, compress=compress, BitsStored=12, HighBit=11)

    save_compressed()
    if tolerance is None:
        assert "transfer syntax 'MPEG2" in get_import_error(directory.parent)
        return
    check_import(directory, tolerance=tolerance)
    save_compressed(500)
    assert "is truncated" in get_import_error(directory.parent)


def test_random_uncompressed_slices_decode_as_by_pydicom(tmp_path):
    random = np.random.default_rng(0)
    for dtype in ("u1", "i1", "u2", "i2") * 3:
        volume = random.integers(0, 2**16, (2, 5, 7)).astype(dtype)
        bits = 8 * volume.itemsize - int(random.integers(0, 5))
        paths = sorted(save_series(tmp_path, volume, BitsStored=bits).iterdir(), reverse=True)
        expected, files, reader = [], [], HeaderReader()
        for path in paths:
            slope, intercept = random.choice([1, 1, 0.5]), random.choice([0, -1024, -32768, 0.25])
            edit_file(path, RescaleSlope=slope, RescaleIntercept=intercept)
            expected.append(pydicom.dcmread(path).pixel_array * float(slope) + intercept)
            files.append(reader.read_file(path, path.name))
        scan = join_series([files[0].tags], [file.frames[0] for file in files], [])
        np.testing.assert_array_equal(scan.load_pixels()[0], np.float32(expected))
