import json
import re
import shlex
import shutil
from itertools import permutations, product
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from scans import AFFINE, save_array_file, save_scan, save_series
from scipy import stats
from synthetic_sweeps import write_synthetic_sweep
from threshold_models import create_block_scan, write_threshold_model
from typer.testing import CliRunner

import normsweep
from normsweep.cli import app
from normsweep.datasets import DataError, Store
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.predicted_grids import Alignment, AxisEvidence, check_axes
from normsweep.datasets.orientation import AxisMap

IDS = ("p1", "p2", "p3")
SCANS = {name: create_block_scan(seed, classes=2) for seed, name in enumerate(IDS)}
TRUTHS = {name: mask for name, (_, mask) in SCANS.items()}


def save_masks(directory, transform=lambda mask: mask, pattern="{}.nii.gz", ids=IDS, **options):
    for name in ids:
        save_scan(directory / pattern.format(name), transform(TRUTHS[name]), **options)
    return directory


def save_slices(directory, pattern, transform=lambda mask: mask, start=0):
    for name, mask in TRUTHS.items():
        for index, plane in enumerate(transform(mask), start):
            save_scan(directory / pattern.format(name, index), np.ascontiguousarray(plane))
    return directory


def reorient_file(path, orientation):
    nibabel.load(path, mmap=False).as_reoriented(orientation).to_filename(path)


def import_scans(source, **options):
    return normsweep.import_store(source, source.with_suffix(".h5"), **options).store


def get_dsc(masks, store, **options):
    return normsweep.score(masks, store, quiet=True, **options).dsc.iloc[-1]


def get_error(masks, store, **options):
    with pytest.raises(DataError) as error:
        normsweep.score(masks, store, quiet=True, **options)
    return str(error.value)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """In nnU-Net's layout."""
    root = tmp_path_factory.mktemp("score") / "data"
    for name, (image, _) in SCANS.items():
        save_scan(root / f"imagesTr/{name}_0000.nii.gz", image)
    save_masks(root / "labelsTr")
    return import_scans(root, class_name={1: "=liver", 2: "cyst_1"})


@pytest.fixture(scope="module")
def png_store(tmp_path_factory):
    root = tmp_path_factory.mktemp("score") / "data"
    for name, (image, _) in SCANS.items():
        for index, plane in enumerate(image):
            save_scan(root / f"images/{name}/{index}.png", plane)
    save_slices(root / "masks", "{}/{}.png", lambda mask: mask * 100)
    return import_scans(root)


def test_scores_of_an_nnunet_directory_match_monai(tmp_path, store, monai):
    random = np.random.default_rng(0)
    masks = {n: np.where(random.random(t.shape) < 0.05, 2 - t, t) for n, t in TRUTHS.items()}
    for name, mask in masks.items():
        save_scan(tmp_path / f"fold_0/validation/{name}.nii.gz", mask)
        save_array_file(tmp_path / f"fold_0/validation/{name}.npz", probabilities=np.ones((3, 3)))
        save_scan(tmp_path / f"{name}.probabilities.nii.gz", mask)
    (tmp_path / "fold_0/validation/summary.json").write_text("{}")
    table = normsweep.score(tmp_path, store, quiet=True)
    pair = (torch.from_numpy(np.stack(list(each.values()))).long() for each in (masks, TRUTHS))
    one_hot = (torch.nn.functional.one_hot(each).movedim(-1, 1) for each in pair)
    counts = monai.metrics.get_confusion_matrix(*one_hot, include_background=False)
    for column, name in {"precision": "precision", "recall": "recall", "dsc": "f1 score"}.items():
        expected = monai.metrics.compute_confusion_matrix_metric(name, counts).numpy()
        np.testing.assert_allclose(table[column][:6], expected.ravel(), rtol=1e-6)
        assert table[column].iloc[-1] == pytest.approx(expected.mean())
    assert table.class_name[:2].tolist() == ["=liver", "cyst_1"]


def test_a_missed_class_has_precision_0(tmp_path, store):
    table = normsweep.score(save_masks(tmp_path, lambda m: m % 2), store, quiet=True)
    assert table.precision[:2].tolist() == table.recall[:2].tolist() == [1, 0]
    assert "No mask predicts label 2." in table.attrs["notes"]


def test_every_orientation_in_a_header_gives_the_same_score(tmp_path, store):
    for order, signs in product(permutations(range(3)), [(1, 1, -1), (-1, 1, 1), (-1, -1, -1)]):
        path = save_scan(tmp_path / "p1.nii.gz", TRUTHS["p1"])
        reorient_file(path, np.column_stack([order, signs]))
        assert get_dsc(path, store, missing="skip") == 1


@pytest.mark.parametrize("pattern", ["{}.nrrd", "Predictions/{}_pred.mha", "{}_0000.tif"])
def test_other_formats_and_names(tmp_path, store, pattern):
    assert get_dsc(save_masks(tmp_path, pattern=pattern), store) == 1


@pytest.mark.parametrize(("pattern", "start"), [("{}_slice{:03}.png", 0), ("{}/{}.png", 1)])
def test_numbered_slices_form_a_volume(tmp_path, store, pattern, start):
    assert get_dsc(save_slices(tmp_path, pattern, start=start), store) == 1
    (tmp_path / pattern.format("p2", 1)).unlink()
    assert "Case p2 has 3 slices, but 2 masks" in get_error(tmp_path, store, missing="empty")


@pytest.mark.parametrize("pattern", ["{}/{}.png", "{}_{}_mask.png", "pred/{}/{}.bmp"])
def test_slices_match_their_images_and_class_indices_their_values(tmp_path, png_store, pattern):
    table = normsweep.score(save_slices(tmp_path, pattern), png_store, quiet=True)
    assert table.dsc.iloc[-1] == 1
    assert "--map-label 1=100 --map-label 2=200" in table.attrs["notes"][0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nifti", "array", "dicom", "png"])
def test_the_output_of_predict_has_the_scores_of_evaluate(tmp_path, kind):
    root = tmp_path / "data"
    for name, (image, mask) in SCANS.items():
        truth = np.roll(mask, 1, 2)
        if kind == "array":
            save_array_file(root / f"images/{name}.h5", image=image, label=truth)
        elif kind == "png":
            for index in range(3):  # of several sizes
                save_scan(root / f"images/{name}/{index}.png", image[index, index:])
                save_scan(root / f"labels/{name}/{index}.png", truth[index, index:])
        else:
            save_scan(root / f"labels/{name}.nii", truth)
        if kind == "dicom":
            save_series(root / f"images/{name}", image, PatientID=name)
        elif kind == "nifti":
            path = save_scan(root / f"images/{name}.nii", image)
            reorient_file(
                path, [[1, -1], [0, 1], [2, -1]] if name == "p2" else [[0, 1], [1, 1], [2, 1]]
            )
    store = import_scans(root, keep_names=True)
    with Store(store) as opened:
        changes = {"slice_axis": opened.catalog.slice_axis, "axis_is_xyz": kind == "nifti"}
    model = write_threshold_model(tmp_path / "model", labels=[0, 1, 2], **changes)
    options = {"orientation": "LPS"} if kind == "nifti" else {}
    normsweep.predict(model, root / "images", tmp_path / "masks", quiet=True, **options)
    table = normsweep.score(tmp_path / "masks", store, quiet=True)
    assert 0.5 < table.dsc.iloc[-1] < 0.9
    assert table.equals(normsweep.evaluate(model, store, quiet=True, **options))


def test_missing_and_extra_masks_need_a_decision(tmp_path, store):
    save_masks(tmp_path, ids=IDS[:2])
    save_scan(tmp_path / "p30.nii.gz", TRUTHS["p3"])
    assert re.search(r"no case.*\n  p30.nii.gz\n.*no mask.*\n  p3$", get_error(tmp_path, store))
    assert get_dsc(tmp_path, store, skip_extra=True, missing="skip") == 1
    assert get_dsc(tmp_path, store, skip_extra=True, missing="empty") == pytest.approx(2 / 3)
    assert "case id (p1, p2, p3)" in get_error(tmp_path / "p30.nii.gz", store)


def test_a_case_is_never_scored_on_some_of_its_slices(tmp_path, png_store):
    (save_slices(tmp_path, "{}/{}.png") / "p1/0.png").unlink()
    assert "p1: 2 of 3 slices" in get_error(tmp_path, png_store, missing="skip")
    table = normsweep.score(tmp_path, png_store, missing="empty", quiet=True)
    assert table.recall[0] == pytest.approx(1 - 5 / 18)


def test_ambiguous_names_are_rejected(tmp_path, store, png_store):
    save_masks(save_masks(tmp_path / "a", pattern="fold_0/{}.nii"), pattern="fold_1/{}.nii")
    assert "fold_0/p1.nii, fold_1/p1.nii" in get_error(tmp_path / "a", store)
    path = save_scan(tmp_path / "b/0.png", TRUTHS["p1"][0])
    assert "0.png: cases p1, p2, p3" in get_error(path, png_store, missing="empty")


def test_another_shape_or_position_is_rejected(tmp_path, store):
    assert "expected (3, 20, 24)" in get_error(save_masks(tmp_path, lambda m: m[:, 1:]), store)
    shifted = AFFINE + np.outer([1, 0, 0, 0], [0, 0, 0, 2.5])
    assert "differ in position" in get_error(save_masks(tmp_path, affine=shifted), store)
    assert get_dsc(tmp_path, store, trust_grid=["*"]) == 1


@pytest.mark.parametrize("as_slices", [False, True])
@pytest.mark.parametrize("axes", [(0,), (2,), (1, 2)])
def test_a_flip_that_no_header_shows_is_rejected_with_its_remedy(tmp_path, store, axes, as_slices):
    if as_slices:
        save_slices(tmp_path, "{}_{}.png", lambda mask: np.flip(mask, axes))
    else:
        save_masks(tmp_path, lambda mask: np.flip(mask, axes))
    remedy = re.search(r"\n  --mask-axes p\d=(\S+) \(overlap 1.00", get_error(tmp_path, store))[1]
    assert get_dsc(tmp_path, store, mask_axes=[f"*={remedy}"]) == 1
    assert get_dsc(tmp_path, store, trust_grid=["*"], map_label={0: 0, 1: 1, 2: 2}) < 0.9


@pytest.mark.parametrize("mean_gain", [0, 0.04])
def test_a_small_gain_from_a_flip_counts_only_if_it_is_consistent(mean_gain):
    gains = np.random.default_rng(0).normal(mean_gain, 0.02, 20)
    evidence = [
        AxisEvidence(f"p{n}", Alignment(), {AxisMap(): 0.8, AxisMap(flipped=(2,)): 0.8 + gain})
        for n, gain in enumerate(gains)
    ]
    check_axes(evidence, diagnostics := ImportDiagnostics())
    assert bool(diagnostics.errors) == bool(mean_gain)


def test_the_test_split_needs_no_other_masks(tmp_path, store):
    shutil.copytree(store.with_suffix(""), tmp_path / "data")
    (tmp_path / "m.csv").write_text("subject,split\np1,train\np2,train\np3,test\n")
    split_store = import_scans(tmp_path / "data", manifest=tmp_path / "m.csv")
    table = normsweep.score(save_masks(tmp_path / "test", ids=["p3"]), split_store, quiet=True)
    assert table.attrs["notes"] == ["The masks are those of the store's test split."]
    assert "no mask" in get_error(save_masks(tmp_path / "some", ids=["p1"]), split_store)


def test_transposed_slices_of_a_reoriented_case(tmp_path):
    for name, (image, mask) in SCANS.items():
        for kind, array in {"images": image, "labels": mask}.items():
            path = save_scan(tmp_path / f"data/{kind}/{name}.nii.gz", array)
            if name == "p2":
                reorient_file(path, [[1, -1], [0, 1], [2, -1]])
        for index, plane in enumerate(np.moveaxis(nibabel.load(path).dataobj, 2, 0)):
            save_scan(tmp_path / f"masks/{name}_{index}.png", np.ascontiguousarray(plane))
    store = import_scans(tmp_path / "data")
    assert get_dsc(tmp_path / "masks", store, mask_axes=["*=z,x,y"]) == 1


@pytest.mark.parametrize("values", [(0, 2, 1), (1, 0, 2)])
def test_swapped_labels_are_rejected_with_their_remedy(tmp_path, store, values):
    save_masks(tmp_path, lambda mask: np.array(values, np.uint8)[mask])
    options = re.search(r"differently, pass (.*?);", get_error(tmp_path, store))[1]
    assert get_dsc(tmp_path, store, map_label=shlex.split(options)[1::2]) == 1


def test_unknown_values_and_probabilities_are_rejected(tmp_path, store):
    save_masks(tmp_path, lambda mask: np.array([0, 1, 7], np.uint8)[mask])
    assert "values 7 (case p3)" in get_error(tmp_path, store)
    assert "--map-label 7=9: expected" in get_error(tmp_path, store, map_label=["7=9"])
    assert get_dsc(tmp_path, store, map_label={7: "Cyst_1"}) == 1
    assert "blurred" in get_error(save_masks(tmp_path, lambda m: m * np.float32(0.4)), store)


def test_labels_that_the_import_dropped_become_background(tmp_path, store):
    shutil.copytree(store.with_suffix(""), tmp_path / "data")
    selected = import_scans(tmp_path / "data", label=[2])
    assert get_dsc(save_masks(tmp_path / "all"), selected) == 1
    assert get_dsc(save_masks(tmp_path / "binary", lambda m: m // 2 * 255), selected) == 1


def save_shifted_truth(store_path, directory):
    with Store(store_path) as store:
        for index, case in enumerate(store.catalog.cases):
            values = np.array(store.catalog.labels, np.uint8)[store.truth(case)]
            values[..., : values.shape[2] // 2 - index % 4 - 2] = 0
            save_scan(directory / f"{case.id}.npy", values)
    return directory


def test_the_difference_to_the_leader_is_paired(tmp_path):
    settings = {"norms": ["none", "in"], "batch_sizes": [1], "lrs": [0.1], "seeds": [0]}
    sweep = write_synthetic_sweep(tmp_path / "sweep", **settings)
    masks = save_shifted_truth(sweep / "store.h5", tmp_path / "masks")
    table = normsweep.score(masks, sweep / "store.h5", against=sweep, quiet=True)
    own = table[table.level == "subject"].set_index("subject").dsc
    folds = normsweep.trials(sweep).query("norm == 'in'").subjects
    means = [np.mean([own[s] - dsc for s, dsc in fold.items()]) for fold in folds]
    expected = [np.mean(means), *stats.ttest_1samp(means, 0).confidence_interval()]
    assert table.dsc.tolist()[-3:] == pytest.approx(expected)
    assert table.attrs["leader"] == "IN, batch 1"

    (masks / "s00.npy").unlink()
    arguments = ["score", masks, sweep / "store.h5", "--against", sweep, "--missing", "skip"]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert "paired on 11 subjects" in result.stdout and "95% CI" in result.stdout
    assert "run-to-run variation" in result.stderr and "trained or tuned" in result.stderr


def test_a_sweep_on_other_data_is_rejected(tmp_path, store):
    sweep = write_synthetic_sweep(tmp_path / "sweep", norms=["in"], batch_sizes=[1], lrs=[0.1])
    with pytest.raises(normsweep.SweepError, match="has no scores on"):
        normsweep.score(save_masks(tmp_path / "masks"), store, against=sweep)


def test_a_released_store_is_scored(tmp_path):
    path = next((Path(__file__).parents[2] / "released" / "format-1").glob("*.h5"))
    assert 0 < get_dsc(save_shifted_truth(path, tmp_path), path, trust_grid=["*"]) < 1


def test_names_stay_text_in_every_format(tmp_path, store):
    arguments = ["score", str(save_masks(tmp_path)), str(store), "--format"]
    outputs = {
        name: CliRunner().invoke(app, [*arguments, name]).stdout
        for name in ("table", "csv", "json", "latex")
    }
    assert "=liver" in outputs["table"] and ",'=liver" in outputs["csv"]
    assert json.loads(outputs["json"])[0]["class_name"] == "=liver"
    assert r"cyst\_1" in outputs["latex"]


@pytest.mark.parametrize("extension", [".nii.gz", ".seg.nrrd"])
@pytest.mark.parametrize("slice_count", [1, 2])
def test_masks_cropped_to_their_foreground_are_padded(tmp_path, extension, slice_count):
    expected = []
    for name, (image, truth) in SCANS.items():
        truth = np.minimum(truth, 1)
        save_scan(tmp_path / f"data/{name}.nii", image)
        save_scan(tmp_path / f"data/{name}_seg.nii", truth)
        indices = np.argwhere(truth[-slice_count:])
        indices[:, 0] += len(truth) - slice_count
        start, stop = indices.min(0), indices.max(0) + 1
        affine = AFFINE.copy()
        affine[:, 3] = AFFINE @ [*start[::-1], 1]
        save_scan(tmp_path / f"masks/{name}{extension}", truth[*map(slice, start, stop)], affine)
        expected.append(2 * len(indices) / (len(indices) + truth.sum()))
    store = import_scans(tmp_path / "data")
    assert get_dsc(tmp_path / "masks", store) == pytest.approx(np.mean(expected))
