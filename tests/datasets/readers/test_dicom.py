"""DICOM series with a mask volume, and with Sunnybrook's contour files."""

import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.encaps import encapsulate
from scans import (
    create_scan,
    get_import_error,
    import_and_open,
    list_cases,
    save_scan,
    save_series,
    truncate_file,
)

from normsweep import import_store

IMAGE, MASK = create_scan(0, dtype=np.uint16)
# Pixel centres inside it, counted from 0: rows 4 to 7, columns 9 to 14.
CONTOUR = "9.50 4.50\n15.50 4.50\n15.50 8.50\n9.50 8.50\n"
FILLED = np.pad(np.ones((4, 6)), ((4, 12), (9, 9)))


def save_series_with_mask(root, volume=IMAGE, **tags):
    save_series(root / "p1/dicom", volume, **tags)
    save_scan(root / "p1/mask.nii.gz", MASK)
    return root


def read_only_image(store):
    (case,) = store.catalog.cases
    return store.image(case)[:, 0]


def test_a_series_is_ordered_by_position_and_rescaled_as_itk_does(tmp_path):
    tags = {"Modality": "CT", "RescaleSlope": 2, "RescaleIntercept": -1024}
    root = save_series_with_mask(tmp_path / "data", names=["B", "C", "A"], **tags)
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(root / "p1/dicom"))
    reference = SimpleITK.ReadImage(files)
    mask = SimpleITK.GetImageFromArray(MASK)
    mask.CopyInformation(reference)
    SimpleITK.WriteImage(SimpleITK.Flip(mask, [False, True, True]), root / "p1/mask.nii.gz")
    store = import_and_open(root)
    (case,) = store.catalog.cases
    np.testing.assert_array_equal(read_only_image(store), SimpleITK.GetArrayFromImage(reference))
    np.testing.assert_array_equal(store.truth(case), MASK)
    assert store.catalog.hounsfield and case.volume
    assert (case.pixel_mm, case.slice_mm, case.positions) == ((1.5, 1.25), 5, (-10, -5, 0))
    assert case.sources == ("p1/dicom/B", "p1/dicom/C", "p1/dicom/A")


def test_monochrome1_is_inverted(tmp_path):
    tags = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
    store = import_and_open(save_series_with_mask(tmp_path / "data", 4095 - IMAGE, **tags))
    np.testing.assert_array_equal(read_only_image(store), IMAGE)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, None),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k")),
        (uid.JPEGLosslessSV1, lambda a: imagecodecs.ljpeg_encode(a, bitspersample=16)),
        (uid.JPEGBaseline8Bit, lambda a: imagecodecs.jpeg8_encode(a, 100)),
    ],
)
def test_compressed_syntaxes(tmp_path, syntax, encode):
    def compress(file, plane):
        if encode is None:
            return file.compress(syntax)
        file.file_meta.TransferSyntaxUID = syntax
        file.PixelData = encapsulate([bytes(encode(plane))])
        file["PixelData"].VR = "OB"
        return None

    lossy = syntax == uid.JPEGBaseline8Bit
    image = create_scan(0)[0] if lossy else IMAGE
    root = save_series_with_mask(tmp_path / "data", image, compress=compress)
    np.testing.assert_allclose(read_only_image(import_and_open(root)), image, atol=2 * lossy)
    truncate_file(root / "p1/dicom/2.dcm")
    assert "2.dcm is truncated" in get_import_error(root)


def test_one_file_of_several_frames(tmp_path):
    root = save_series_with_mask(tmp_path / "data", IMAGE[:1])
    file = pydicom.dcmread(path := root / "p1/dicom/1.dcm")
    file.set_pixel_data(IMAGE[::-1].copy(), "MONOCHROME2", 16)
    file.PerFrameFunctionalGroupsSequence = [pydicom.Dataset() for _ in IMAGE]
    for group, z in zip(file.PerFrameFunctionalGroupsSequence, (0, -5, -10), strict=True):
        group.PlanePositionSequence = [pydicom.Dataset()]
        group.PlanePositionSequence[0].ImagePositionPatient = [-30, -40, z]
    file.save_as(path)
    np.testing.assert_array_equal(read_only_image(import_and_open(root)), IMAGE)


@pytest.mark.parametrize("kept", [0, 140, 400, 1000])
def test_a_truncated_slice_is_not_skipped(tmp_path, kept):
    path = save_series_with_mask(tmp_path / "data") / "p1/dicom/2.dcm"
    path.write_bytes(path.read_bytes()[:kept])
    assert "2.dcm is truncated" in get_import_error(tmp_path / "data")


def test_a_mask_finds_its_series_by_position(tmp_path):
    root = save_series_with_mask(tmp_path / "data")
    save_series(root / "p1/dicom", IMAGE[:2] + 1, names=["scout1", "scout2"])
    np.testing.assert_array_equal(read_only_image(import_and_open(root)), IMAGE)


def test_a_mask_without_position_must_be_trusted(tmp_path):
    save_series(tmp_path / "data/p1", IMAGE)
    save_scan(tmp_path / "data/p1_gt.hdr", MASK)
    assert "--mask-axes p1=z,y,x (by index" in get_import_error(tmp_path / "data")
    assert list_cases(import_and_open(tmp_path / "data", trust_grid=["*"])) == [("p1", "p1", 3)]


def test_slices_with_png_masks(tmp_path):
    for seed, subject in enumerate("ab"):
        save_series(tmp_path / f"data/{subject}/dicom", IMAGE + seed)
        for name in (3, 1):
            save_scan(tmp_path / f"data/{subject}/masks/{name}.png", MASK[3 - name])
    store = import_and_open(tmp_path / "data")
    np.testing.assert_array_equal(store.image(store.catalog.cases[0])[:, 0], IMAGE[[0, 2]])
    np.testing.assert_array_equal(store.truth(store.catalog.cases[0]), MASK[[0, 2]])


@pytest.mark.parametrize("subject", [None, "([^/]+)/"])
def test_the_store_keeps_no_identifier_even_from_file_names(tmp_path, subject):
    root = tmp_path / "Quillfeather"
    tags = {
        "PatientName": "Quillfeather^Zeb",
        "PatientID": "8675309",
        "PatientBirthDate": "19510203",
    }
    directory = save_series(
        root / "QUILLFEATHER_8675309/19510203", IMAGE, ["{uid}.dcm"] * 3, **tags
    )
    save_scan(root / "QUILLFEATHER_8675309/mask.nii", MASK)
    store = import_and_open(root, subject=subject)
    content = store.path.read_bytes().lower()
    for secret in ("quillfeather", "8675309", "19510203", *(p.stem for p in directory.iterdir())):
        assert secret.encode() not in content
    assert import_and_open(root, subject=subject).hash == store.hash
    assert b"QUILLFEATHER_8675309" in import_and_open(root, keep_names=True).path.read_bytes()


def test_one_patient_in_two_directories(tmp_path):
    for seed, (directory, patient) in enumerate([("a", "P1"), ("b", "P1"), ("c", "P2")]):
        save_series(tmp_path / f"data/{directory}", IMAGE + seed, PatientID=patient)
        save_scan(tmp_path / f"data/{directory}/mask.nii", MASK)
    assert "one DICOM patient" in get_import_error(tmp_path / "data")


def save_official_layout(root, contour=CONTOUR):
    subject = root / "SCD_IMAGES_01/SCD0000101"
    instances = [20, 40, 48]
    for seed, series in enumerate(("CINESAX_300", "CINELAX_301")):
        names = [f"IM-000{3 + seed}-{n:04}.dcm" for n in instances]
        save_series(subject / series, IMAGE + seed, names, instances)
    directory = root / "SCD_ManualContours/SC-HF-I-01/contours-manual/IRCCI-expert"
    directory.mkdir(parents=True)
    for name in ("0020-i", "0048-i", "0048-o", "0048-p1"):
        path = directory / f"IM-0001-{name}contour-manual.txt"
        path.write_bytes(contour if isinstance(contour, bytes) else contour.encode())
    (root / "scd_patientdata.csv").write_text("PatientID,OriginalID,Age\nSCD0000101,SC-HF-I-1,53\n")
    return root


@pytest.mark.parametrize(
    "contour",
    [
        CONTOUR,
        (CONTOUR.replace("\n", " \r\n") + "\r\n").encode("utf-8-sig"),
        CONTOUR.replace(" ", "\t").encode("utf-16"),
        CONTOUR.replace(" ", ","),
        CONTOUR.replace(" ", ";").replace(".", ","),
    ],
)
def test_the_official_sunnybrook_layout(tmp_path, contour):
    store = import_and_open(save_official_layout(tmp_path / "data", contour))
    (case,) = store.catalog.cases
    assert case.subject == "SC-HF-I-01" and not case.volume
    np.testing.assert_array_equal(read_only_image(store), IMAGE[[0, 2]])
    np.testing.assert_array_equal(store.truth(case), [FILLED, FILLED])


def test_outer_contours_from_a_directory_of_their_own(tmp_path):
    root = save_official_layout(tmp_path / "data")
    store = import_and_open(
        root / "SCD_IMAGES_01", masks=root / "SCD_ManualContours", contour="outer"
    )
    np.testing.assert_array_equal(read_only_image(store), IMAGE[[2]])


def test_the_table_of_ids_may_be_beside_the_archives(tmp_path):
    root = save_official_layout(tmp_path / "data")
    images, contours = (
        shutil.make_archive(root / name, "zip", root, name)
        for name in ("SCD_IMAGES_01", "SCD_ManualContours")
    )
    catalog = import_store(images, tmp_path / "s.h5", masks=contours).catalog
    assert catalog.subject_ids == ["SC-HF-I-01"]


LATE_THREAD = """
import sys, threading, time
from pathlib import Path
from types import SimpleNamespace
from normsweep.datasets.readers.contours import ContourScan
from normsweep.datasets.readers.scan import ScanHeader

contour = ContourScan(Path(sys.argv[1]), "", SimpleNamespace(header=ScanHeader((1, 20, 24))))
threading.Thread(target=contour.load_pixels).start()
while not hasattr(sys.modules.get("matplotlib.path"), "Path"):
    time.sleep(0.001)
print(contour.load_pixels().sum())
"""


def test_a_contour_is_read_while_another_thread_is_importing_matplotlib(tmp_path):
    (path := tmp_path / "contour.txt").write_text(CONTOUR)
    output = subprocess.check_output([sys.executable, "-c", LATE_THREAD, path], timeout=300)
    assert int(output) == FILLED.sum()


def test_a_contour_that_fits_several_series(tmp_path):
    root = save_official_layout(tmp_path / "data")
    save_series(root / "SCD_IMAGES_01/SCD0000101/CINESAX_302", IMAGE + 5, None, [20, 40, 48])
    message = get_import_error(root)
    assert "CINESAX_300" in message and "CINESAX_302" in message and "--manifest" in message
    store = import_and_open(root, images="CINESAX_302")
    np.testing.assert_array_equal(read_only_image(store), IMAGE[[0, 2]] + 5)
    (tmp_path / "series.csv").write_text("subject,series\nSC-HF-I-1,CINESAX_302\n")
    store = import_and_open(root, manifest=tmp_path / "series.csv")
    np.testing.assert_array_equal(read_only_image(store), IMAGE[[0, 2]] + 5)


@pytest.mark.parametrize(
    ("contour", "expected"),
    [
        ("", "has 0 points"),
        (CONTOUR + "9.5\n", "line 5"),
        (CONTOUR.replace("15.50", "150.5"), "extends beyond the 20x24 pixels"),
        ("".join(f"{x} {x // 2}\n" for x in range(2, 16)), "pixels from its first"),
    ],
)
def test_broken_contours(tmp_path, contour, expected):
    assert expected in get_import_error(save_official_layout(tmp_path / "data", contour))


def test_a_copied_contour_must_be_removed(tmp_path):
    root = save_official_layout(tmp_path / "data")
    (path,) = root.rglob("*0020-icontour*")
    (copy := path.with_name(path.name.replace("0001", "0002"))).write_text(CONTOUR)
    assert "Remove the copies" in get_import_error(root)
    copy.unlink()
    assert list_cases(import_and_open(root))[0][2] == 2


def test_contours_without_the_table_of_ids(tmp_path):
    (save_official_layout(tmp_path / "data") / "scd_patientdata.csv").unlink()
    assert "scd_patientdata.csv" in get_import_error(tmp_path / "data")
