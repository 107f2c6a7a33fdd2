"""Crops that cut foreground, padding, and images of different resolutions."""

import re

import h5py
import numpy as np
import pytest
from scans import get_import_error, import_and_open, save_scan, save_volumes

from normsweep import import_store, inspect
from normsweep.datasets import Store
from normsweep.datasets.geometry import Preprocessing


def save_photographs(root, shapes, subjects=None):
    """One field of view, whose middle three fifths are foreground."""
    for index, (height, width) in enumerate(shapes):
        mask = np.zeros((height, width), np.uint8)
        mask[height // 5 : height * 4 // 5, width // 5 : width * 4 // 5] = 255
        noise = np.random.default_rng(index).integers(0, 30, mask.shape, np.uint8)
        name = f"p{subjects[index] if subjects else index}/{index}.png"
        save_scan(root / "images" / name, mask // 3 + noise)
        save_scan(root / "masks" / name, mask)
    return root


def import_notes(root, **options):
    result = import_store(root, root.with_suffix(".h5"), overwrite=True, **options)
    return " ".join(result.notes), result.catalog


def get_format_version(path):
    with h5py.File(path) as file:
        return file.attrs["format_version"]


@pytest.mark.parametrize("spacing", [None, 1.0])
def test_the_crop_that_a_note_advises_is_the_smallest_that_cuts_nothing(tmp_path, spacing):
    root = save_volumes(tmp_path / "data")
    notes, _ = import_notes(root, crop=12, spacing=spacing)
    crop = int(re.search(r"--crop (\d+) keeps all", notes)[1])
    assert "cuts off" in import_notes(root, crop=crop - 1, spacing=spacing)[0]
    notes, catalog = import_notes(root, crop=crop, spacing=spacing)
    assert "cuts off" not in notes and not any(case.cut_pixels for case in catalog.cases)


def test_cut_pixels_are_counted_without_ignored_ones_and_stay_in_the_truth(tmp_path):
    mask = np.zeros((2, 20, 20), np.uint8)
    mask[:, 8:12, 3:12], mask[:, 0] = 1, 9
    image = np.random.default_rng(0).random(mask.shape)
    arrays = {"a": (image, mask), "b": (image + 1, np.roll(mask, 3, 2))}
    result = import_store(arrays, tmp_path / "s.h5", crop=10, ignore_label=9)
    [note] = [note for note in result.notes if "crop" in note]
    assert "16 of 144 foreground pixels (11%), in 1 of 2 subjects" in note
    assert "a (16 of 72)" in note and get_format_version(result.store) == 1
    assert inspect(result.store).cut_pixels.tolist() == [16, 0]
    with Store(result.store) as store:
        assert np.array_equal(store.truth(store.catalog.cases[0]) == 1, mask == 1)


def test_a_crop_that_leaves_no_foreground_is_an_error_with_a_remedy(tmp_path):
    root = save_volumes(tmp_path / "data")
    crop = re.search(r"every foreground pixel. --crop (\d+)", get_import_error(root, crop=2))[1]
    assert "cuts off" not in import_notes(root, crop=int(crop))[0]


def test_padding_is_a_note_whose_options_remove_it(tmp_path):
    root = save_photographs(tmp_path / "data", [(20, 30)] * 7 + [(100, 150)])
    notes, catalog = import_notes(root)
    assert "84% of the 100x150 canvas is padding" in notes and catalog.canvas_shape == (100, 150)
    assert "--crop 90 keeps all" in notes and "--size 30 --resize each" in notes
    assert "cuts off" not in import_notes(root, crop=90)[0]
    assert "padding" not in import_notes(root, size=30, resize="each")[0]


def test_no_message_advises_a_crop_of_1(tmp_path):
    root = tmp_path / "data"
    for index, side in enumerate([1, 3, 3, 3, 41]):
        mask = np.pad(np.ones((1, 1), np.uint8), side // 2)
        save_scan(root / f"images/p{index}/0.png", mask * (index + 1))
        save_scan(root / f"masks/p{index}/0.png", mask)
    assert "--crop 16 keeps" in import_notes(root, large_label=1)[0]
    save_scan(root / "masks/p4/0.png", np.zeros((2, 2), np.uint8))
    assert "--crop" not in get_import_error(root)


@pytest.mark.parametrize(
    ("largest", "resize", "expected", "version"),
    [
        (4, None, [(24, 32)] * 4, 2),
        (4, "common", [(6, 8)] * 3 + [(24, 32)], 1),
        (4 / 3, None, [(18, 24)] * 3 + [(24, 32)], 1),
        (4 / 3, "each", [(24, 32)] * 4, 2),
    ],
)
def test_size_scales_each_image_or_all_alike(tmp_path, largest, resize, expected, version):
    shapes = [(45, 60)] * 3 + [(round(45 * largest), round(60 * largest))]
    root = save_photographs(tmp_path / "data", shapes)
    notes, catalog = import_notes(root, size=32, resize=resize)
    assert [case.shape for case in catalog.cases] == expected
    assert [case.original_shape for case in catalog.cases] == shapes
    assert get_format_version(root.with_suffix(".h5")) == version
    assert resize or f"pass --resize {'each' if version == 1 else 'common'}" in notes


def test_one_subjects_images_form_a_case_for_each_shape(tmp_path):
    shapes = [(20, 30), (80, 40), (20, 30), (10, 10)]
    root = save_photographs(tmp_path / "data", shapes, subjects=[1, 1, 1, 2])
    store = import_and_open(root, size=30, resize="each")
    assert [(c.id, c.subject, c.shape, c.sources) for c in store.catalog.cases] == [
        ("p1_20x30", "p1", (20, 30), ("images/p1/0.png", "images/p1/2.png")),
        ("p1_80x40", "p1", (30, 15), ("images/p1/1.png",)),
        ("p2", "p2", (30, 30), ("images/p2/3.png",)),
    ]
    for case in store.catalog.cases:
        assert store.mask(case).mean() == pytest.approx(0.36, abs=0.01)


@pytest.mark.parametrize("options", [{}, {"size": 8, "crop": 8}, {"size": 8, "spacing": 1}])
def test_resize_each_conflicts_with_other_scales(tmp_path, options):
    assert "--resize each" in get_import_error(tmp_path / "data", resize="each", **options)


def test_the_longest_side_becomes_size_and_the_aspect_ratio_is_kept():
    for height, width, size in np.random.default_rng(0).integers(1, 3000, (300, 3)).tolist():
        window, shape = Preprocessing(size=size).compute_window((height, width), None)
        assert window == (0, 0, height, width) and max(shape) == size and min(shape) >= 1
        assert abs(min(shape) - size * min(height, width) / max(height, width)) <= 1
