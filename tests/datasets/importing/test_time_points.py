"""Only the labelled time points of a 4D scan become cases."""

import re

import nibabel
import numpy as np
import pytest
import SimpleITK
from phantom_scans import assert_masks_match_images, create_phantom
from scans import create_scan, get_import_error, import_and_open, list_cases, save_scan, save_series
from threshold_models import create_block_scan, write_threshold_model

from normsweep import import_store, predict, score
from normsweep.datasets import Store
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.unlabelled_images import find_images, read_case


def create_cine(seed, frame_count, labelled, class_count=2):
    """(t, z, y, x). The structures move by one column in each frame."""
    phantoms = [
        create_phantom(100 * seed + t, class_count, (3, 40, 48)) for t in range(frame_count)
    ]
    images, masks = (
        np.stack([np.roll(volume, t % 5, axis=2) for t, volume in enumerate(volumes)])
        for volumes in zip(*phantoms, strict=True)
    )
    masks[[t not in labelled for t in range(frame_count)]] = 0
    return images, masks


def save_cine(path, voxels):
    if path.suffix in (".gz", ".nii"):
        save_scan(path, voxels)
    elif path.suffix == ".tif":
        save_scan(path, voxels, metadata={"axes": "TZYX"})
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_vector = path.suffix == ".nrrd"  # as 3D Slicer saves a sequence
        voxels = np.moveaxis(voxels, 0, -1) if is_vector else voxels
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels, isVector=is_vector), path)


@pytest.mark.parametrize(
    ("extension", "frame_count", "class_count"),
    [(".nii.gz", 20, 2), (".nii", 3, 1), (".nrrd", 5, 1), (".mha", 4, 2), (".tif", 3, 2)],
)
def test_unlabelled_time_points_are_skipped(tmp_path, extension, frame_count, class_count):
    root, labelled = tmp_path / "data", {"A1": (0, 2), "B2": (1,), "C3": ()}
    for seed, (subject, indices) in enumerate(labelled.items()):
        images, masks = create_cine(seed, frame_count, indices, class_count)
        save_cine(root / f"{subject}/{subject}_sa{extension}", images)
        save_cine(root / f"{subject}/{subject}_sa_gt{extension}", masks)
    result = import_store(root, tmp_path / "store.h5", axis=2 if extension != ".tif" else None)
    store = Store(result.store)
    cases = [(subject, int(name.split("_t")[1])) for name, subject, _ in list_cases(store)]
    assert cases == [("A1", 0), ("A1", 2), ("B2", 1)]
    assert_masks_match_images(store)
    assert len(result.skipped["time point without labels"]) == 3 * frame_count - 3
    catalog = store.catalog
    with find_images(root, catalog.reading, catalog.slice_axis, ImportDiagnostics()) as new_cases:
        assert len(new_cases) == 3 * frame_count
        for _ in range(2):
            np.testing.assert_array_equal(read_case(new_cases[2], 1), store.image(catalog.cases[1]))


def test_a_long_series_needs_a_mask_with_its_time_points(tmp_path):
    root, (images, masks) = tmp_path / "data", create_cine(0, 20, [4])
    save_cine(root / "p1.nii", images)
    save_cine(root / "p1_gt.nii", masks[4])
    assert "p1.nii has 20" in get_import_error(root)
    save_cine(root / "p1_gt.nii", 0 * masks)
    assert "No time point is labelled" in get_import_error(root)
    save_cine(root / "p1_gt.nii", masks)
    assert list_cases(import_and_open(root)) == [("p1_t04", "p1", 3)]
    assert len(list_cases(import_and_open(root, empty="keep"))) == 20


def test_channels_with_class_planes_are_no_time_series(tmp_path):
    root, (images, masks) = tmp_path / "data", create_cine(0, 3, [0])
    save_cine(root / "p1.nii", images)
    save_cine(root / "p1_gt.nii", np.uint8([masks[0] == n for n in range(3)]))
    catalog = import_and_open(root).catalog
    assert (catalog.channels, catalog.labels) == (3, (0, 1, 2))
    save_cine(root / "p1_gt.nii", np.uint8([masks[0] > 0, masks[0] == 1, masks[0] == 2]))
    assert "several channels or frames" in get_import_error(root)


@pytest.mark.slow
def test_each_time_point_is_predicted_and_the_labelled_ones_are_scored(tmp_path):
    images, masks = map(np.stack, zip(*map(create_block_scan, range(20)), strict=True))
    save_cine(tmp_path / "data/p1_sa.nii.gz", images)
    save_cine(tmp_path / "data/p1_sa_gt.nii.gz", masks * (np.arange(20) == 4)[:, None, None, None])
    store = import_and_open(tmp_path / "data")
    predict(write_threshold_model(tmp_path / "model"), tmp_path / "data", tmp_path / "out")
    for index, mask in enumerate(masks):
        written = nibabel.load(tmp_path / f"out/p1_sa_t{index}.nii.gz")
        np.testing.assert_array_equal(np.asarray(written.dataobj).T, mask)
    assert (score(tmp_path / "out", store.path, skip_extra=True).dsc == 1).all()


def save_frames(path, frames, is_mask):
    """A 2D time series, (t, y, x). Only the image declares its time axis."""
    if path.suffix == ".tif" or is_mask:
        metadata = {} if is_mask else {"axes": "TYX"}
        save_scan(path.with_suffix(".tif"), frames, metadata=metadata)
    elif path.suffix == ".nrrd":
        sizes = " ".join(map(str, frames.shape[::-1]))
        fields = f"type: uint8\ndimension: 3\nsizes: {sizes}\nkinds: domain domain time"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(f"NRRD0004\n{fields}\nencoding: raw\n\n".encode() + frames.tobytes())
    else:
        tags = {"Modality": "US", "ImagePositionPatient": None, "ImageOrientationPatient": None}
        save_series(path.with_suffix(""), frames, instances=range(1, len(frames) + 1), **tags)


@pytest.mark.parametrize("extension", [".tif", ".nrrd", ".dcm"])
def test_unlabelled_frames_of_a_2d_series_are_skipped(tmp_path, extension):
    root, scans = tmp_path / "data", [create_scan(n, (5, 20, 24), classes=2) for n in range(3)]
    labelled = [(1, 3), range(5), ()]
    scans[0][1][3] &= 2  # a frame with only a dropped label is labelled
    for index, (image, mask) in enumerate(scans):
        save_frames(root / f"images/p{index}{extension}", image, is_mask=False)
        save_scan(tmp_path / f"predictions/p{index}.tif", mask & 1)
        mask[[t not in labelled[index] for t in range(5)]] = 0
        save_frames(root / f"masks/p{index}{extension}", mask, is_mask=True)
    result = import_store(root, tmp_path / "store.h5", label=1, mask_axes="*=z,y,x")
    store = Store(result.store)
    assert list_cases(store) == [("p0", "p0", 2), ("p1", "p1", 5)]
    assert len(result.skipped["time point without labels"]) == 8
    case = store.catalog.cases[0]
    np.testing.assert_array_equal(store.image(case)[:, 0], scans[0][0][[1, 3]])
    np.testing.assert_array_equal(store.truth(case), scans[0][1][[1, 3]] == 1)
    assert set(score(tmp_path / "predictions", result.store, skip_extra=True).dsc) == {1}


def test_unlabelled_frames_need_slices_along_time(tmp_path):
    root, (image, mask) = tmp_path / "data", create_scan(0, (5, 20, 24))
    save_frames(root / "p1.nrrd", image, is_mask=False)
    save_frames(root / "p1_mask.nrrd", mask | 1, is_mask=False)
    assert "No frame is labelled" in get_import_error(root, large_label=1)
    save_frames(root / "p1_mask.nrrd", mask * np.uint8([0, 1, 0, 0, 0])[:, None, None], False)
    assert "Pass --axis 2" in get_import_error(root, axis=0)
    assert list_cases(import_and_open(root, axis=2)) == [("p1", "p1", 1)]
    assert list_cases(import_and_open(root, empty="keep")) == [("p1", "p1", 5)]


def test_subject_patterns_are_offered_for_files_and_not_for_time_points(tmp_path):
    root = tmp_path / "data"
    for seed, subject in enumerate(["A0S9", "A1D0", "B2C8"]):
        for suffix, voxels in zip(("", "_gt"), create_cine(seed, 5, [0, 2]), strict=True):
            save_cine(root / f"{subject}/{subject}_sa{suffix}.nii", voxels)
    offers = re.findall(r"(\d+) subjects? .*--subject '(.*)'", get_import_error(root))
    assert offers
    for count, pattern in offers:
        cases = import_and_open(root, subject=pattern).catalog.cases
        assert len({case.subject for case in cases}) == int(count)
