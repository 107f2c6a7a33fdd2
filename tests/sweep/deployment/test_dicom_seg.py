"""`predict --dicom-seg`."""

import numpy as np
import pydicom
import pytest
from dicom_files import create_grid, edit_file, save_ct, save_rtstruct, save_seg
from scans import import_and_open, save_scan
from threshold_models import create_block_scan, write_threshold_model

import normsweep
from normsweep.cli.model import handle_predict
from normsweep.datasets import DataError

IMAGE, MASK = create_block_scan(0, (3, 21, 23), classes=2)


@pytest.fixture
def arguments(tmp_path):
    outputs = {"labels": [0, 3, 7], "background": 0, "ignore_label": None}
    outputs["class_names"] = {3: "Rückenmark"}
    model = write_threshold_model(tmp_path / "model.safetensors", outputs=outputs, classes=3)
    return model, tmp_path / "in", tmp_path / "out"


@pytest.mark.parametrize(
    "geometry", ["even", *(pytest.param(g, marks=pytest.mark.slow) for g in ("uneven", "none"))]
)
def test_a_seg_holds_the_mask_and_imports_again(arguments, geometry):
    _, source, output = arguments
    series = save_ct(source / "p1", create_grid(IMAGE), PatientName="Doe^Jo")
    if geometry == "uneven":
        edit_file(series.paths[2], ImagePositionPatient=[-31.5, 12.25, 120])
    for path in series.paths if geometry == "none" else ():
        edit_file(path, ImagePositionPatient=None)
    table = normsweep.predict(*arguments, dicom_seg=True, quiet=True)
    assert set(table.dicom_seg) == {str(output / "p1.seg.dcm")}
    seg = pydicom.dcmread(output / "p1.seg.dcm")
    assert (seg.PatientName, seg.StudyInstanceUID) == (
        "Doe^Jo",
        series.datasets[0].StudyInstanceUID,
    )
    uids, decoded = [dataset.SOPInstanceUID for dataset in series.datasets], np.zeros_like(MASK)
    for group, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        uid = group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        number = group.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        decoded[uids.index(uid)] += number * pixels
    np.testing.assert_equal(decoded, MASK)
    store = import_and_open(source, masks=output / "p1.seg.dcm")
    assert store.catalog.class_names == {1: "label 7", 2: "Rückenmark"}
    np.testing.assert_equal(store.truth(store.catalog.cases[0]), np.take([0, 2, 1], MASK))
    if geometry != "none":
        assert set(normsweep.score(output / "p1.seg.dcm", store.path, quiet=True).dsc) == {1}


def test_annotations_are_scored_on_the_grid_of_the_store(tmp_path):
    source, output, masks = tmp_path / "in", tmp_path / "out", {}
    for seed, direction in enumerate([np.eye(3), np.diag([-1, 1, -1])]):  # head and feet first
        image, mask = create_block_scan(seed, (4, 21, 23), classes=2)
        series = save_ct(source / f"p{seed}", create_grid(image, direction), f"P{seed}")
        masks[seed] = series, mask
        save_seg(source / f"p{seed}/s.dcm", series, series.place_array(mask), {1: "a", 2: "b"})
    (first, first_mask), (second, second_mask) = masks.values()
    save_seg(output / "p0.seg.dcm", first, first.place_array(first_mask), {1: "A", 2: "B"})
    rois = {"B": second_mask == 2, "A": second_mask == 1}
    save_rtstruct(output / "p1.dcm", second, rois)
    for class_name in ([], ["1=", "2="]):
        store = import_and_open(source, class_name=class_name)
        assert set(normsweep.score(output, store.path, quiet=True).dsc) == {1}
    save_rtstruct(output / "p1.dcm", second, {"B": rois["B"]})
    table = normsweep.score(output, store.path, quiet=True)
    assert sorted(table.query("level == 'case'").dsc)[-3:] == [1, 1, 1]
    second.datasets += first.datasets  # as if the series had another phase
    save_rtstruct(output / "p1.dcm", second, rois)
    with pytest.raises(DataError, match="not single volumes"):
        normsweep.score(output, store.path, quiet=True)


def test_by_default_no_output_has_an_identifier_and_no_seg_goes_stale(arguments):
    _, source, output = arguments
    save_ct(source / "p1", create_grid(IMAGE))
    assert "--dicom-seg" in " ".join(normsweep.predict(*arguments).attrs["notes"])
    assert [path.name for path in output.iterdir()] == ["p1.nii.gz"]
    normsweep.predict(*arguments, dicom_seg=True, overwrite=True)
    with pytest.raises(DataError, match="--dicom-seg with --overwrite"):
        normsweep.predict(*arguments, overwrite=True)
    normsweep.predict(*arguments, dicom_seg=True, overwrite=True)


def test_an_empty_mask_among_scans_of_other_formats(arguments, capsys):
    _, source, output = arguments
    save_scan(source / "p2.nii", IMAGE)
    with pytest.raises(DataError, match="--dicom-seg needs DICOM"):
        normsweep.predict(*arguments, dicom_seg=True)
    save_ct(source / "p1", create_grid(IMAGE // 8))
    handle_predict(*arguments, dicom_seg=True)
    names = ["p1.nii.gz", "p1.seg.dcm", "p2.nii.gz"]
    assert capsys.readouterr().out.split() == [str(output / name) for name in names]
    assert not pydicom.dcmread(output / "p1.seg.dcm").pixel_array.any()
