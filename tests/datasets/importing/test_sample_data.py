"""The public sample sets import with their known counts."""

import re
from pathlib import Path

import numpy as np
import pytest
from scans import read_raster

from normsweep import import_store
from normsweep.datasets import Store

DATA = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(
    not DATA.is_dir(), reason="the sample data is not in ../shared/data"
)


def get_counts(catalog):
    return len(catalog.subject_ids), len(catalog.cases), sum(case.slices for case in catalog.cases)


def test_sunnybrook_png(tmp_path):
    root = DATA / "sunnybrook-png"
    options = {"masks": root / "i_labels", "subject": "(SC-.*)-IM-", "crop": 128}
    catalog = import_store(root / "images", tmp_path / "s.h5", **options).catalog
    assert get_counts(catalog) == (45, 45, 805)
    assert sum(case.foreground_pixels for case in catalog.cases) == 904_587


def test_sunnybrook_contours_are_the_png_masks_one_pixel_up_and_left(tmp_path):
    outer = import_store(DATA / "sunnybrook-dicom", tmp_path / "o.h5", contour="outer")
    assert get_counts(outer.catalog) == (3, 3, 28)
    import_store(DATA / "sunnybrook-dicom", tmp_path / "s.h5")
    store = Store(tmp_path / "s.h5")
    assert get_counts(store.catalog) == (3, 3, 56)
    assert b"SCD0000" not in store.path.read_bytes()
    actual, expected = [], []
    for case in store.catalog.cases:
        subject = re.sub(r"-(\d)$", r"-0\1", case.subject)
        for source, mask in zip(case.sources, store.truth(case), strict=True):
            name = f"{subject}-IM-0001-{int(Path(source).stem):04}.dcm.png"
            expected.append(read_raster(DATA / "sunnybrook-png/i_labels" / name)[0, 0] > 0)
            actual.append(mask > 0)
    actual, expected = np.array(actual), np.array(expected)
    dsc = {
        (down, right): 2 * (np.roll(actual, (down, right), (1, 2)) & expected).sum()
        / (actual.sum() + expected.sum())
        for down in range(-1, 3)
        for right in range(-1, 3)
    }  # fmt: skip
    assert max(dsc, key=dsc.get) == (1, 1) and dsc[1, 1] > 0.975


@pytest.mark.slow
def test_acdc(tmp_path):
    import_store(DATA / "acdc-h5", tmp_path / "s.h5", label=[1], crop=224, size=64)
    store = Store(tmp_path / "s.h5")
    assert get_counts(store.catalog) == (37, 74, 666)
    assert sum(store.truth(case).any(axis=(1, 2)).sum() for case in store.catalog.cases) == 544
    assert len({case.original_shape for case in store.catalog.cases}) == 17


def test_hippocampus_with_a_manifest_that_pairs_the_sides(tmp_path):
    names = [path.name for path in (DATA / "Task04_Hippocampus/labelsTr").glob("h*")]
    people = {name: (int(name[12:15]) + 1) // 2 for name in names}
    rows = "".join(f"{name},person{person}\n" for name, person in people.items())
    (tmp_path / "m.csv").write_text("file,subject\n" + rows)
    result = import_store(
        DATA / "Task04_Hippocampus", tmp_path / "s.h5", manifest=tmp_path / "m.csv"
    )
    assert get_counts(result.catalog) == (len(set(people.values())), 260, 9270)
    assert result.catalog.labels == (0, 1, 2)


def test_aorta(tmp_path):
    catalog = import_store(DATA / "aorta-ct-png", tmp_path / "s.h5", subject=r"(\d+)_").catalog
    assert get_counts(catalog) == (1, 1, 36) and catalog.canvas_shape == (512, 512)


def test_selecting_one_subject_leaves_the_other_contours_out(tmp_path):
    chosen = import_store(DATA / "sunnybrook-dicom", tmp_path / "one.h5", images="SCD0000201")
    assert chosen.catalog.subject_ids == ["SC-HF-I-2"]
