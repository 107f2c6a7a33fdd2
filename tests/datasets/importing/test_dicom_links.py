"""Which images a SEG or RTSTRUCT labels, in exports as clinics make them."""

import numpy as np
import pydicom
import pytest
import SimpleITK
from dicom_files import build_item, create_grid, edit_file, save_ct, save_rtstruct, save_seg
from scans import get_import_error, import_and_open

from normsweep.datasets.catalog import IGNORE_INDEX
from normsweep.datasets.readers import dicom_annotation, dicom_elements

SHAPE = (4, 11, 13)
MASK = np.zeros(SHAPE, bool)
MASK[1:3, 2:7, 3:9] = True
OTHER = np.roll(MASK, (3, 2), axis=(1, 2)) & ~MASK


def save_images(directory, seed=0, patient="P1", shape=SHAPE, **tags):
    """Every pixel's hundreds are `seed`."""
    image = 100 * seed + np.random.default_rng(seed).integers(0, 100, shape)
    return save_ct(directory, create_grid(image.astype(np.int16)), patient, **tags)


def read_masks(root, **options):
    """By the seed of each case's image."""
    store = import_and_open(root, **options)
    return {int(store.image(case).max()) // 100: store.truth(case) for case in store.catalog.cases}


def join_structure_sets(target, first, second):
    """`second` is listed first."""
    dataset, other = pydicom.dcmread(first), pydicom.dcmread(second)
    for roi, item in zip(other.StructureSetROISequence, other.ROIContourSequence, strict=True):
        roi.ROINumber = item.ReferencedROINumber = 9
    for keyword in ("ReferencedFrameOfReference", "StructureSetROI", "ROIContour"):
        dataset[f"{keyword}Sequence"].value[:0] = other[f"{keyword}Sequence"].value
    first.unlink(), second.unlink()
    target.parent.mkdir(exist_ok=True)
    dataset.save_as(target)
    return target


def test_contours_go_to_their_own_series_of_those_that_a_file_lists(tmp_path):
    root = tmp_path / "data"
    ct, mr = save_images(root / "p1/ct"), save_images(root / "p1/mr", 1)
    for rois, expected in (({}, {0: MASK}), ({"a": OTHER}, {0: MASK, 1: OTHER})):
        paths = (
            save_rtstruct(tmp_path / "a", ct, {"a": MASK}),
            save_rtstruct(tmp_path / "b", mr, rois),
        )
        path = join_structure_sets(root / "p1/RS.dcm", *paths)
        np.testing.assert_equal(read_masks(root), expected)
    np.testing.assert_equal(read_masks(root / "p1/mr", masks=path), {1: OTHER})


def test_a_manifest_cannot_move_an_annotation_to_other_coordinates(tmp_path):
    root, manifest = tmp_path / "data", tmp_path / "pairs.csv"
    first = save_images(root / "first")
    save_images(root / "later", 1)
    save_images(root / "pet", 2, FrameOfReferenceUID=first.datasets[0].FrameOfReferenceUID)
    save_rtstruct(root / "RS.dcm", first, {"a": MASK})
    manifest.write_text("image,mask,subject\nlater,RS.dcm,a\n")
    assert "drawn on another series" in get_import_error(root, manifest=manifest)
    manifest.write_text("image,mask,subject\npet,RS.dcm,a\n")
    np.testing.assert_equal(read_masks(root, manifest=manifest), {2: MASK})


def test_the_draft_proposes_a_series_for_broken_references(tmp_path):
    root = tmp_path / "data"
    for seed, mask in enumerate((MASK, OTHER)):
        original = save_images(tmp_path / "original", seed, f"id{seed}x")
        save_rtstruct(root / f"p{seed}/RS.dcm", original, {"a": mask})
        save_images(root / f"p{seed}/ct", seed, f"id{seed}x")
        save_images(root / f"p{seed}/mr", 5 + seed, f"id{seed}x", (3, 11, 13))
    assert "not in SOURCE" in get_import_error(root)
    draft = tmp_path / "rejected.draft.csv"
    assert "id0x" not in draft.read_text()
    np.testing.assert_equal(read_masks(root, manifest=draft), {0: MASK, 1: OTHER})


def test_a_series_that_continues_in_another_directory(tmp_path):
    series = save_images((root := tmp_path / "data") / "p1/0001")
    save_rtstruct(root / "p1/RS.dcm", series, {"a": MASK})
    (root / "p1/0002").mkdir()
    series.paths[3].rename(root / "p1/0002/CT0.dcm")
    np.testing.assert_equal(read_masks(root), {0: MASK})


def test_each_labelled_phase_is_a_case_even_with_separate_masks(tmp_path):
    first = save_images(root := tmp_path / "data/p1")
    tags = {k: first.datasets[0].get(k) for k in ("SeriesInstanceUID", "FrameOfReferenceUID")}
    save_images(root, 1, prefix="middle", InstanceNumber=8, **tags)
    last = save_images(root, 2, prefix="late", InstanceNumber=9, **tags)
    paths = [
        save_rtstruct(tmp_path / name, series, {"a": mask})
        for name, series, mask in (("a", first, MASK), ("b", last, OTHER))
    ]
    path = join_structure_sets(tmp_path / "masks/RS.dcm", *paths)
    np.testing.assert_equal(read_masks(root.parent, masks=path.parent), {0: MASK, 2: OTHER})


def test_a_radiograph_that_no_annotation_lists_is_not_background(tmp_path):
    series = save_images(root := tmp_path / "data", shape=(2, 11, 13))
    path = save_seg(
        root / "s.dcm", series, series.place_array(MASK[[1, 0]] * np.uint8(1)), {1: "a"}
    )
    seg, sources = pydicom.dcmread(path), [series.build_reference(0)]
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = seg.SourceImageSequence = sources
    seg.save_as(path)
    for path in series.paths:
        edit_file(path, ImagePositionPatient=None)
    np.testing.assert_equal(read_masks(root), {0: MASK[1:2]})


def test_files_that_label_no_voxel_are_skipped(tmp_path):
    root = tmp_path / "data"
    save_rtstruct(root / "p1/RS.dcm", save_images(root / "p1/ct"), {"a": MASK})
    cbct = save_images(root / "p1/cbct", 1)
    save_rtstruct(root / "p1/RS2.dcm", cbct, {"isocentre": [(1, [(3, 3)])], "a": []})
    surface = {"Modality": "SEG", "SOPClassUID": pydicom.uid.SurfaceSegmentationStorage}
    dataset = build_item(**surface, SOPInstanceUID="1.2", PatientID="P1")
    dataset.save_as(root / "p1/mesh.dcm", implicit_vr=True)
    np.testing.assert_equal(read_masks(root), {0: MASK})


def test_a_corrupt_annotation_is_an_error_only_if_it_is_used(tmp_path):
    root = tmp_path / "data"
    path = save_rtstruct(root / "p1/RS.dcm", series := save_images(root / "p1"), {"a": MASK})
    edit_file(path, ROIContourSequence=None)
    assert "RS.dcm is truncated" in get_import_error(root)
    SimpleITK.WriteImage(series.place_array(np.uint8(MASK)), root / "p1/mask.nii.gz")
    np.testing.assert_equal(read_masks(root), {0: MASK})


def test_files_without_a_preamble_or_an_extension(tmp_path):
    save_rtstruct(tmp_path / "in/RS.dcm", save_images(tmp_path / "in"), {"a": MASK})
    for path in list((tmp_path / "in").iterdir()):
        dataset = build_item(**{e.keyword: e.value for e in pydicom.dcmread(path)})
        dataset.save_as(path.rename(path.with_suffix(".v2")), implicit_vr=True)
    np.testing.assert_equal(read_masks(tmp_path / "in"), {0: MASK})


def test_structures_that_a_patient_lacks_or_spells_differently(tmp_path):
    root = tmp_path / "data"
    for seed, rois in enumerate([{"Heart": MASK, "Lung_L": OTHER}, {"HEART": MASK, "lt": OTHER}]):
        save_rtstruct(
            root / f"p{seed}/RS.dcm", save_images(root / f"p{seed}", seed, f"{seed}"), rois
        )
    assert "all have: heart" in (message := get_import_error(root)) and "lacks lt" in message
    for segment, values in ((["heart"], (0, 0)), (["lung_l=2", "lt=2"], (2, 2)), (["*?"], (3, 2))):
        expected = {seed: MASK + value * OTHER for seed, value in enumerate(values)}
        np.testing.assert_equal(read_masks(root, segment=segment), expected)


def test_slices_that_an_roi_skips_are_not_background(tmp_path):
    striped, seeds = np.zeros((2, 9, 11, 13), bool)
    striped[1::2], seeds[[0, 2, 4, 6], 9, [1, 4, 7, 10]] = MASK[1], True
    series = save_images(root := tmp_path / "data", shape=striped.shape)
    save_rtstruct(root / "RS.dcm", series, {"a": striped, "b": seeds})
    assert "a skips 3 slices" in get_import_error(root)
    np.testing.assert_equal(read_masks(root, segment=["a=0"]), {0: seeds})
    expected = striped + 2 * seeds
    expected[2:7:2][~seeds[2:7:2]] = IGNORE_INDEX
    np.testing.assert_equal(read_masks(root, ignore_label=255), {0: expected})


def test_a_missing_thin_slice_among_thick_ones_is_detected(tmp_path):
    series = save_images(root := tmp_path / "data", shape=(5, 11, 13))
    edit_file(series.paths[4], ImagePositionPatient=[-31.5, 12.25, 108])  # 0.5 mm after slice 3
    ring = np.array([(1.5, 1.5), (5.5, 1.5), (5.5, 5.5)])
    save_rtstruct(root / "RS.dcm", series, {"a": [(3.2, ring), (3.4, ring + 1)]})
    assert "in no slice" in get_import_error(root)


@pytest.mark.parametrize("is_seg", [False, True])
def test_the_voxels_of_all_segments_are_limited(tmp_path, monkeypatch, is_seg):
    series = save_images(root := tmp_path / "data")
    if is_seg:
        labels = series.place_array(np.uint8(MASK + 2 * OTHER))
        save_seg(root / "s.dcm", series, labels, {1: "a", 2: "b"})
    else:
        save_rtstruct(root / "s.dcm", series, {"a": MASK, "b": OTHER})
    monkeypatch.setattr(dicom_annotation, "_MAX_REGION_VOXELS", 100)
    assert "Select fewer with --segment" in get_import_error(root)
    np.testing.assert_equal(read_masks(root, segment=["a"]), {0: MASK})


def test_the_size_of_a_deflated_file_is_limited(tmp_path, monkeypatch):
    series = save_images(root := tmp_path / "data")
    syntax, labels = pydicom.uid.DeflatedExplicitVRLittleEndian, series.place_array(np.uint8(MASK))
    save_seg(root / "s.dcm", series, labels, {1: "a"}, syntax=syntax)
    monkeypatch.setattr(dicom_elements, "_MAX_INFLATED_BYTES", 10_000)
    np.testing.assert_equal(read_masks(root), {0: MASK})
    edit_file(root / "s.dcm", PixelData=bytes(10_000))
    assert "inflates to over 10,000 bytes" in get_import_error(root)


def test_no_uid_in_a_file_name_reaches_the_store(tmp_path):
    uid = "1.2.840.113619.2.55.3.279772750.996"
    series = save_images(root := tmp_path / "data", prefix=f"CT.{uid}.")
    path = save_rtstruct(tmp_path / f"RS.{uid}.dcm", series, {"a": MASK})
    assert b"279772750" not in import_and_open(root, masks=path).path.read_bytes()
