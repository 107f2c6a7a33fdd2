"""DICOM SEG and RTSTRUCT as masks."""

import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_files import (
    build_item,
    create_grid,
    edit_file,
    save_ct,
    save_rtstruct,
    save_seg,
    trace_contours,
    use_undefined_lengths,
)
from pydicom import uid
from scans import get_import_error, import_and_open, save_scan
from scipy.spatial.transform import Rotation
from skimage.measure import points_in_poly

from normsweep.datasets.readers.polygons import fill_polygons

SHAPE = (4, 11, 13)  # frames do not end on a byte boundary
LABELS = np.zeros(SHAPE, np.uint8)
LABELS[1:3, 1:9, 2:9] = 1
LABELS[1, 3:8, 3:8] = 0  # a hole
LABELS[1, 5, 5] = 1  # with an island
LABELS[2:, 8:, 10:] = 2  # on the border
LABELS[2, 0, 11] = 2
NAMES = {1: "Liver", 2: "Rückenmark"}
ROIS = {name: value == LABELS for value, name in NAMES.items()}
OBLIQUE = Rotation.from_euler("xyz", (20, -15, 10), degrees=True).as_matrix()
TILTED = [[1, 0, 0], [0, np.cos(0.3), 0], [0, np.sin(0.3), 1]]


def save_patient(directory, seed=0, direction=None, **tags):
    image = np.random.default_rng(seed).integers(-1000, 1000, SHAPE).astype(np.int16)
    return save_ct(directory, create_grid(image, direction), f"P{seed}", **tags)


def save_annotation(kind, path, series, names=NAMES):
    if kind == "RTSTRUCT":
        return save_rtstruct(path, series, {name: n == LABELS for n, name in names.items()})
    return save_seg(path, series, series.place_array(LABELS), names, kind)


def read_structures(root, **options):
    """For each case, the mask of each class name."""
    store = import_and_open(root, **options)
    catalog, structures = store.catalog, []
    for case in catalog.cases:
        truth = case.source_grids[0].axis_map.invert().transform_array(store.truth(case))
        names = catalog.class_names.items()
        structures.append({name: truth == catalog.labels.index(n) for n, name in names if n})
    return structures


@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("direction", [OBLIQUE, TILTED], ids=["oblique", "tilted"])
def test_voxels_and_names_are_kept(tmp_path, kind, direction):
    series = save_patient(tmp_path / "data/p1", direction=direction)
    save_annotation(kind, tmp_path / "data/p1/1-1.dcm", series)
    np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])


def test_files_pair_by_uid_and_classes_by_name(tmp_path):
    root, swapped = tmp_path / "data", {1: "RÜCKENMARK", 2: "liver"}
    first, second = (save_patient(root / f"p{seed}/ct", seed) for seed in (0, 1))
    save_patient(root / "p0/other", 2, FrameOfReferenceUID=first.datasets[0].FrameOfReferenceUID)
    save_annotation("RTSTRUCT", root / "export/p1.dcm", first)
    save_annotation("BINARY", root / "export/p0.dcm", second, swapped)
    expected = [ROIS, {"Liver": LABELS == 2, "Rückenmark": LABELS == 1}]
    np.testing.assert_equal(read_structures(root), expected)


@pytest.mark.parametrize("orientation", ["RAI", "PLS", "PIR", "SLA"])
def test_a_cropped_and_reoriented_seg(tmp_path, orientation):
    series = save_patient(tmp_path / "data", direction=OBLIQUE)
    padded = SimpleITK.ConstantPad(series.place_array(LABELS)[2:, :, 1:], (0, 3, 0), (2, 0, 1))
    save_seg(tmp_path / "data/s.dcm", series, SimpleITK.DICOMOrient(padded, orientation), NAMES)
    np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
def test_a_compressed_16_bit_label_map(tmp_path, syntax):
    series = save_patient(tmp_path / "data")
    labels = series.place_array(LABELS.astype(np.uint16) * 300)
    names = {0: "unlabelled"} | {300 * number: name for number, name in NAMES.items()}
    save_seg(tmp_path / "data/s.dcm", series, labels, names, "LABELMAP", syntax)
    np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])


def test_one_file_for_each_segment(tmp_path):
    series = save_patient(tmp_path / "data/p1")
    for kind, number in (("BINARY", 1), ("RTSTRUCT", 2)):
        save_annotation(kind, tmp_path / f"data/p1/{kind}.dcm", series, {number: NAMES[number]})
    np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])


def test_two_observers_are_not_merged_but_separate_lesions_are(tmp_path):
    series = save_patient((root := tmp_path / "data") / "p1/ct")
    for observer, labels in (("ann", LABELS), ("bob", np.roll(LABELS, 1, axis=1))):
        save_seg(root / f"p1/{observer}/seg.dcm", series, series.place_array(labels), NAMES)
    assert "Select one with --masks" in get_import_error(root)
    for masks in ("ann", "{subject}/a*/*.dcm"):
        np.testing.assert_equal(read_structures(root, masks=masks), [ROIS])
    for observer, number in (("ann", 1), ("bob", 2)):
        save_annotation("BINARY", root / f"p1/{observer}/seg.dcm", series, {number: "lesion"})
    np.testing.assert_equal(read_structures(root), [{"lesion": LABELS > 0}])


def test_class_names_that_resemble_the_name_of_a_patient_are_kept(tmp_path):
    root, names = tmp_path / "data", {1: "Liver", 2: "Heart"}
    for seed, name in enumerate(["Meyer^Oliver", "Ng^Art"]):
        series = save_patient(root / f"p{seed}", seed, PatientName=name)
        save_annotation("BINARY", root / f"p{seed}/s.dcm", series, names)
    catalog = import_and_open(root, segment=["Liver=1", "Heart=2"]).catalog
    assert catalog.class_names == names
    assert catalog.provenance.options["segment"] == ["Liver=1", "Heart=2"]


def test_segments_with_one_label_are_named_by_their_descriptions(tmp_path):
    path = save_annotation("BINARY", tmp_path / "data/s.dcm", save_patient(tmp_path / "data"))
    segments = [
        build_item(SegmentNumber=number, SegmentLabel="Tissue", SegmentDescription=name)
        for number, name in NAMES.items()
    ]
    edit_file(path, SegmentSequence=segments)
    np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])


@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY"])
def test_a_missing_slice_is_an_error_only_if_it_is_labelled(tmp_path, kind):
    series = save_patient(root := tmp_path / "data")
    save_annotation(kind, root / "s.dcm", series)
    moved = series.paths[2].rename(tmp_path / "moved.dcm")
    assert "Put all slices of the series in one directory" in get_import_error(root)
    moved.rename(series.paths[2])
    series.paths[0].unlink()
    np.testing.assert_equal(read_structures(root), [{n: roi[1:] for n, roi in ROIS.items()}])


@pytest.mark.parametrize(
    ("scale", "shift"),
    [((2, 2, 1), 0), ((1, 1, 2), 0), ((1, 1, 0.5), 0), ((1, 1, 1), 0.4), ((1, 1, 1), 80)],
)
def test_a_seg_on_another_lattice_is_rejected(tmp_path, scale, shift):
    series = save_patient(root := tmp_path / "data")
    labels = series.place_array(LABELS)[:, :, 1:3]
    labels.SetSpacing(np.multiply(labels.GetSpacing(), scale).tolist())
    labels.SetOrigin(np.add(labels.GetOrigin(), (shift, 0, 0)).tolist())
    save_seg(root / "s.dcm", series, labels, NAMES)
    assert "export the SEG on the series' grid" in get_import_error(root)


def test_selection_among_the_rois_of_a_clinic(tmp_path):
    series = save_patient(root := tmp_path / "data")
    rois = ROIS | {
        "BODY": np.ones(SHAPE, bool),
        "isocentre": [(1, [(3, 3)])],
        "template": [],
        "couch": [(0.5, [(0, 0), (5, 0), (5, 5)])],
    }
    save_rtstruct(root / "RS.dcm", series, rois)
    assert "ROI 'couch'" in (message := get_import_error(root)) and "--segment NAME=0" in message
    assert "overlap" in get_import_error(root, segment=["couch=0"])
    np.testing.assert_equal(read_structures(root, segment=["couch=0", "body=0"]), [ROIS])
    np.testing.assert_equal(read_structures(root, segment=["liver"]), [{"Liver": LABELS == 1}])
    assert "no mask declares it" in get_import_error(root, segment=["template"])


@pytest.mark.parametrize("scale", [(1, 1), (1.3 / 0.8, 0.8 / 1.3)], ids=["correct", "swapped"])
def test_contours_through_pixel_centres_as_rt_utils_writes_them(tmp_path, scale):
    ring, expected = np.array([(2, 1), (6, 1), (6, 4), (2, 4)]), np.zeros(SHAPE, bool)
    expected[1, 1:5, 2:7] = expected[2, 3, 5] = True
    rois = {"a": [(1.4, ring * scale), (2, np.multiply([(5, 3)], scale))]}  # as for uneven gaps
    path = save_rtstruct(tmp_path / "data/RS.dcm", save_patient(tmp_path / "data"), rois)
    edit_file(path, ManufacturerModelName="rt-utils")
    np.testing.assert_equal(read_structures(tmp_path / "data"), [{"a": expected}])


def test_a_repeated_contour_does_not_cancel_itself(tmp_path):
    rois = {name: 2 * trace_contours(roi) for name, roi in ROIS.items()}
    save_rtstruct(tmp_path / "data/RS.dcm", save_patient(tmp_path / "data"), rois)
    np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])


@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY"])
def test_the_labelled_phase_of_a_series_is_selected(tmp_path, kind):
    first = save_patient(root := tmp_path / "data")
    tags = {"SeriesInstanceUID": first.datasets[0].SeriesInstanceUID, "InstanceNumber": 9}
    second = save_patient(root, 1, prefix="late", **tags)
    save_annotation(kind, root / "s.dcm", second)
    store = import_and_open(root)
    (case,) = store.catalog.cases
    np.testing.assert_equal(store.image(case)[:, 0], SimpleITK.GetArrayFromImage(second.grid))
    first.paths.pop().unlink()
    assert "at the same position: CT0.dcm, late0.dcm" in get_import_error(root)
    for path in first.paths:
        path.unlink()
    np.testing.assert_equal(read_structures(root), [ROIS])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY"])
@pytest.mark.parametrize("has_lengths", [True, False])
def test_a_truncated_annotation_is_never_read_in_part(tmp_path, kind, has_lengths):
    path = save_annotation(kind, tmp_path / "data/s.dcm", save_patient(tmp_path / "data"))
    if not has_lengths:
        use_undefined_lengths(path)
        np.testing.assert_equal(read_structures(tmp_path / "data"), [ROIS])
    content = path.read_bytes()
    for size in np.linspace(700, len(content) - 4, 5).astype(int):
        path.write_bytes(content[:size])
        assert "s.dcm is truncated" in get_import_error(tmp_path / "data")


def test_an_annotation_of_an_absent_series_is_not_paired_by_name(tmp_path):
    root = tmp_path / "data"
    save_patient(root / "p1")
    save_annotation("BINARY", root / "p1/p1_seg.dcm", save_patient(tmp_path / "absent", 1))
    assert "p1_seg.dcm" in get_import_error(root)
    shutil.move(tmp_path / "absent", root / "p2")
    np.testing.assert_equal(read_structures(root), [ROIS])


def test_a_manifest_pairs_files_whose_uids_an_anonymiser_broke(tmp_path):
    root, manifest = tmp_path / "data", tmp_path / "pairs.csv"
    save_annotation("RTSTRUCT", root / "RS.dcm", save_patient(tmp_path / "original"))
    save_patient(root / "same")
    save_patient(root / "other", 1)
    save_scan(root / "volume.nii", LABELS)
    for image, reason in (("other", "drawn on another series"), ("volume.nii", "not DICOM")):
        manifest.write_text(f"image,mask,subject\n{image},RS.dcm,a\n")
        assert reason in get_import_error(root, manifest=manifest)
    manifest.write_text("image,mask,subject\nsame,RS.dcm,a\n")
    np.testing.assert_equal(read_structures(root, manifest=manifest), [ROIS])


@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY"])
def test_no_identifier_of_an_annotation_reaches_the_store(tmp_path, kind):
    root = tmp_path / "data"
    series = save_patient(root / "Quillfeather/ct")  # only the annotation has the name
    names = {1: "Liver", 2: "GTV Quillfeather"}
    path = save_annotation(kind, tmp_path / "s.dcm", series, names)
    own_uid = pydicom.dcmread(path).SOPInstanceUID
    edit_file(path, root / f"Quillfeather/RS.{own_uid}.dcm", PatientName="Quillfeather^Zeb")
    store = import_and_open(root, segment=names.values(), priority=[names[2]])
    content = store.path.read_bytes().lower()
    assert b"quillfeather" not in content and own_uid.encode() not in content
    assert list(store.catalog.class_names.values()) == ["Liver"]


def fill_image(rings, shape):
    box, (top, left) = fill_polygons(rings, shape)
    image = np.zeros(shape, bool)
    image[top : top + len(box), left : left + box.shape[1]] = box
    return image


def test_random_polygons_are_filled_as_by_scikit_image():
    random, shape = np.random.default_rng(0), (17, 23)
    centres = np.indices(shape)[::-1].reshape(2, -1).T
    for _ in range(100):
        rings = [random.uniform(-8, 30, (random.integers(3, 9), 2)) for _ in range(2)]
        first, second = (points_in_poly(centres, ring).reshape(shape) for ring in rings)
        np.testing.assert_equal(fill_image(rings, shape), first ^ second)
        traced = np.rint(rings[0])
        starts, ends = (p @ (1, 1j) for p in (traced, np.roll(traced, 1, axis=0)))
        points = (centres @ (1, 1j))[:, None]
        products = (starts - points) * (ends - points).conj()  # real and not positive on an edge
        is_on_edge = ((products.imag == 0) & (products.real <= 0)).any(axis=1)
        expected = (points_in_poly(centres, traced) | is_on_edge).reshape(shape)
        np.testing.assert_equal(fill_image([traced + 0.004], shape), expected)
