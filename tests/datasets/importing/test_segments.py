"""Named, overlapping and cropped masks become one class for each voxel."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from phantom_scans import create_phantom, read_truths
from PIL import Image
from scans import AFFINE, get_import_error, import_and_open, save_scan

from normsweep import score
from normsweep.datasets import DataError
from normsweep.datasets.geometry import Preprocessing
from normsweep.datasets.importing.dataset_json import DatasetJson
from normsweep.datasets.importing.options import ImportOptions, PackSettings
from normsweep.datasets.importing.overlaps import ClassRegion, merge_regions
from normsweep.datasets.readers.arrays import ArrayScan

MASK = create_phantom(0, 2)[1]
BODY = np.pad(np.ones((6, 36, 40), bool), ((0, 0), (2, 2), (2, 6)))
NESTED = {"Body": BODY, "Liver": MASK > 0, "Tumor": MASK == 2}
BOX = np.s_[0:6, 3:30, 4:34]  # of the foreground of MASK
PATTERNS = {"images": "{subject}/ct.nii", "masks": "{subject}/parts/{label}.nii"}


def parse_hint(message, option):
    words = shlex.split(re.search(rf"(--{option} ('[^']*'|\S+) ?)+", message)[0])
    return words[1::2]


def shift_affine(x, y, z):
    affine = AFFINE.copy()
    affine[:, 3] = AFFINE @ [x, y, z, 1]
    return affine


def save_layers(root, index, layers, affine=AFFINE):
    """A Slicer file with a layer for each name, and its image."""
    save_scan(root / f"p{index}.nrrd", create_phantom(index, 2)[0])
    voxels = np.stack(list(layers.values()), -1).astype(np.uint8)
    path = save_scan(
        root / f"p{index}.seg.nrrd", voxels.squeeze(-1) if len(layers) == 1 else voxels, affine
    )
    volume = SimpleITK.ReadImage(path)
    for number, name in enumerate(layers):
        if isinstance(name, str):
            volume.SetMetaData(f"Segment{number}_Name", name)
    SimpleITK.WriteImage(volume, path)
    return root


def save_parts(root, index, parts):
    save_scan(root / f"p{index}/ct.nii", create_phantom(index, 2)[0])
    for name, voxels in parts.items():
        save_scan(root / f"p{index}/parts/{name}.nii", voxels.astype(np.uint8))
    return root


def read_named_masks(store, index=0):
    truth, catalog = read_truths(store)[index], store.catalog
    return {name: truth == catalog.labels.index(n) for n, name in catalog.class_names.items()}


@pytest.mark.parametrize("seed", range(20))
def test_merging_agrees_with_a_voxelwise_choice(seed):
    rng = np.random.default_rng(seed)
    planes = rng.random((4, 3, 5, 6)) < rng.random((4, 1, 1, 1))
    order = (rng.permutation(4)[: rng.integers(5)] + 1).tolist()
    options = ImportOptions(priority=tuple(map(str, order)))
    settings = PackSettings(options, Preprocessing(), DatasetJson(), {}, None)
    regions = [ClassRegion(n + 1, planes[n, z:], (z, 0, 0)) for n in range(4) for z in (0, 1)]
    mask = ArrayScan(Path("mask"), "mask", "", (3, 5, 6))
    merged, overlap = merge_regions(mask, regions, settings)
    is_ranked = planes[[n - 1 for n in order]].any(axis=0)
    is_contested = ~is_ranked & (planes.sum(axis=0) > 1)
    assert (overlap.voxel_count if overlap else 0) == is_contested.sum()
    order += [n for n in range(1, 5) if n not in order]
    expected = np.select([planes[n - 1] for n in order], order)
    np.testing.assert_array_equal(merged[~is_contested], expected[~is_contested])


@pytest.mark.parametrize(("save", "options"), [(save_layers, {}), (save_parts, PATTERNS)])
def test_an_overlap_is_one_error_and_its_remedies_work(tmp_path, save, options):
    for index in range(4):
        root = save(tmp_path / "data", index, NESTED)
    message = get_import_error(root, **options)
    assert message.count("Segments overlap") == 1
    assert f"in {4 * np.count_nonzero(MASK):,} voxels" in message
    assert parse_hint(message, "priority") == ["tumor", "liver", "body"]
    expected = {"Body": BODY & (MASK == 0), "Liver": MASK == 1, "Tumor": MASK == 2}
    for priority in (parse_hint(message, "priority"), ["*"]):
        store = import_and_open(root, priority=priority, **options)
        np.testing.assert_equal(read_named_masks(store), expected)
    assert store.catalog.provenance.options["priority"] == ["*"]
    store = import_and_open(root, segment=["LIVER"], **options)
    np.testing.assert_equal(read_named_masks(store), {"Liver": MASK > 0})


def test_a_partial_priority_leaves_the_other_overlaps_refused(tmp_path):
    root = save_layers(tmp_path / "data", 0, NESTED)
    message = get_import_error(root, priority=["tumor"])
    assert f"in {np.count_nonzero(MASK == 1)} voxels" in message
    store = import_and_open(root, priority=["tumor", *parse_hint(message, "priority")])
    np.testing.assert_array_equal(read_named_masks(store)["Liver"], MASK == 1)
    assert "They declare body" in get_import_error(root, priority=["kidney"])


def test_a_class_that_is_dropped_or_joined_overlaps_nothing(tmp_path):
    root = save_parts(tmp_path / "data", 0, NESTED)
    store = import_and_open(root, label=[2], **PATTERNS)
    np.testing.assert_equal(read_named_masks(store), {"Liver": MASK > 0})
    store = import_and_open(root, segment=["*r=1", "body=0"], **PATTERNS)
    np.testing.assert_equal(read_named_masks(store), {"Liver + Tumor": MASK > 0})


def test_a_selected_segment_must_be_in_every_mask(tmp_path):
    root = save_parts(tmp_path / "data", 0, {"liver": MASK == 1, "body": BODY})
    save_parts(root, 1, {"Leber": MASK == 1, "body": BODY})
    assert "lacks liver=1, and has" in get_import_error(root, segment="liver", **PATTERNS)
    store = import_and_open(root, segment=["liver", "liver=1", "leber=1"], **PATTERNS)
    np.testing.assert_array_equal(read_truths(store), [MASK == 1] * 2)
    store = import_and_open(root, segment=["liver?"], **PATTERNS)
    np.testing.assert_array_equal(read_truths(store), [MASK == 1, 0 * MASK])
    assert len(import_and_open(root, segment="liver", exclude="p1", **PATTERNS).catalog.cases) == 1


def test_the_threshold_applies_to_each_labelled_file(tmp_path):
    blurred = {"a": 200 * (MASK == 1) + 9 * BODY, "b": 255 * (MASK == 2)}
    root = save_parts(tmp_path / "data", 0, blurred)
    assert "several values" in get_import_error(root, **PATTERNS)
    store = import_and_open(root, threshold=128, **PATTERNS)
    np.testing.assert_equal(read_named_masks(store), {"a": MASK == 1, "b": MASK == 2})


def test_labelled_files_can_be_cropped_and_flipped(tmp_path):
    root = save_parts(tmp_path / "data", 0, {"a": MASK == 1})
    flipped = shift_affine(33, 17, 0) @ np.diag([-1, 1, 1, 1])
    save_scan(root / "p0/parts/b.nii", (MASK == 2)[:, 17:30, 33:17:-1].astype(np.uint8), flipped)
    np.testing.assert_array_equal(read_truths(import_and_open(root, **PATTERNS)), [MASK])


def test_layered_cropped_and_empty_slicer_files_without_names(tmp_path):
    root = save_layers(tmp_path / "data", 0, {0: MASK == 1, 1: 2 * (MASK == 2)})
    save_layers(root, 1, {0: MASK == 1, 1: MASK == 2})
    save_layers(root, 2, {0: MASK[BOX]}, shift_affine(4, 3, 0))
    save_layers(root, 3, {0: np.zeros((1, 1, 1))}, np.eye(4))
    np.testing.assert_array_equal(read_truths(import_and_open(root)), [MASK] * 3 + [0 * MASK])


@pytest.mark.parametrize("seed", range(6))
def test_any_extent_and_axis_order_of_a_slicer_file(tmp_path, seed):
    rng = np.random.default_rng(seed)
    before, after = rng.integers(0, 9, (2, 3))
    voxels = np.pad(MASK[BOX], np.transpose([before, after])).T  # (x, y, z)
    affine, order = shift_affine(*([4, 3, 0] - before[::-1])), rng.permutation(3)
    affine[:, 3] += affine[:, 0] * (len(voxels) - 1)
    affine[:, 0] *= -1
    voxels = voxels[::-1].transpose(order).T
    root = save_layers(
        tmp_path / "data", 0, {"a": voxels == 1, "b": voxels == 2}, affine[:, [*order, 3]]
    )
    np.testing.assert_array_equal(read_truths(import_and_open(root)), [MASK])


def test_a_box_is_not_padded_unless_its_outside_is_known_to_be_background(tmp_path):
    root = save_layers(tmp_path / "data", 0, {"a": MASK[BOX] > 0}, shift_affine(30, 3, 0))
    assert "foreground outside their image" in get_import_error(root)
    save_layers(root, 0, {"a": MASK[BOX] > 0}, shift_affine(4.5, 3, 0))
    assert "differ in shape" in get_import_error(root)
    (root / "p0.seg.nrrd").unlink()
    save_scan(root / "p0_seg.nii", MASK[:5])
    assert "differ in shape" in get_import_error(root)


@pytest.mark.parametrize("values", [(0, 255, 0), (0, 1, 2), (0, 200, 100)])
def test_a_grey_gif_keeps_its_values(tmp_path, values):
    labels = np.array(values, np.uint8)[MASK[0]]
    save_scan(tmp_path / "data/p1/a.jpg", create_phantom(0)[0][0].astype(np.uint8))
    save_scan(tmp_path / "data/p1/a_mask.gif", labels)
    store = import_and_open(tmp_path / "data", subject="(p1)")
    np.testing.assert_array_equal(np.take(store.catalog.labels, read_truths(store)[0][0]), labels)


def test_an_animated_gif_is_refused(tmp_path):
    save_scan(tmp_path / "data/p1/a.png", MASK[0])
    frames = [Image.fromarray(100 * plane) for plane in MASK]
    frames[0].save(tmp_path / "data/p1/a_mask.gif", save_all=True, append_images=frames[1:])
    assert "animated GIF" in get_import_error(tmp_path / "data")


def test_score_applies_the_priority_of_the_store(tmp_path):
    root = save_layers(tmp_path / "data", 0, NESTED)
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/p0.nrrd").write_bytes((root / "p0.seg.nrrd").read_bytes())
    assert (score(tmp_path / "masks", import_and_open(root, priority="*").path).dsc == 1).all()
    save_layers(root, 0, {"Body": BODY & (MASK == 0), "Liver": MASK == 1, "Tumor": MASK == 2})
    with pytest.raises(DataError, match="Segments overlap"):
        score(tmp_path / "masks", import_and_open(root).path)
