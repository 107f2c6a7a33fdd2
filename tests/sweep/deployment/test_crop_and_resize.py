"""Every score is on the uncropped masks at their own resolution, from import to `score`."""

import html
import json

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from scans import save_scan
from threshold_models import write_threshold_model
from tiny import run_tiny_sweep

import normsweep
from normsweep.datasets import DataError
from normsweep.training.inference import Segmenter

METRICS = ["dsc", "iou", "hd95", "surface_dice"]
KEYS = {"folds": 2, "train": {"steps": 2, "intensity": {"low": 0, "high": 240}}}
QUIET = {"cpus": 1, "gpus": 0, "quiet": True}
INSIDE = np.s_[:, 6:18, 6:18]  # a crop of 12


@pytest.fixture
def threshold_network(monkeypatch):
    """Every network labels the bright pixels of its input, so its masks are known."""

    def compute_logits(_, scaled):
        return torch.from_numpy(np.concatenate([0.5 - scaled, scaled - 0.5], axis=1))

    monkeypatch.setattr(Segmenter, "compute_logits", compute_logits)


def compute_scores(prediction, truth):
    """METRICS of a volume, by brute force."""

    def list_edge_points(mask):
        padded = np.pad(mask, 1)
        neighbours = [np.roll(padded, shift, axis) for axis in range(3) for shift in (-1, 1)]
        return np.argwhere(padded & ~np.all(neighbours, axis=0))

    offsets = list_edge_points(prediction)[:, None] - list_edge_points(truth)
    directed = [np.linalg.norm(offsets, axis=2).min(axis) for axis in (0, 1)]
    overlap = np.sum(prediction & truth)
    return [
        2 * overlap / (prediction.sum() + truth.sum()),
        overlap / np.sum(prediction | truth),
        max(np.percentile(distances, 95) for distances in directed),
        np.mean(np.concatenate(directed) <= 2),
    ]


def create_arrays(prefix, seed):
    """Bars that leave the crop, and in the last slice lie outside it."""
    random, arrays = np.random.default_rng(seed), {}
    for index in range(4):
        mask = np.zeros((3, 24, 24), np.uint8)
        mask[:2, 9 : 13 + index, index:14], mask[2, 9:13, :5] = 1, 1
        arrays[f"{prefix}{index}"] = 200 * mask + random.uniform(0, 40, mask.shape), mask
    return arrays


def crop_mask(mask):
    cropped = np.zeros(mask.shape, bool)
    cropped[INSIDE] = mask[INSIDE]
    return cropped


def describe_cut(arrays):
    masks = [mask for _, mask in arrays.values()]
    total = np.count_nonzero(masks)
    return f"cuts off {total - np.sum(list(map(crop_mask, masks)))} of {total} foreground pixels"


def get_subject_scores(table):
    return table[table.level == "subject"][METRICS].to_numpy(float)


@pytest.mark.usefixtures("threshold_network")
def test_a_sweep_its_test_store_and_its_report_count_cut_pixels_as_missed(tmp_path):
    own, other = create_arrays("a", 0), create_arrays("b", 1)
    normsweep.import_store(own, tmp_path / "a.h5", crop=12, axis=0)
    normsweep.import_store(other, tmp_path / "b.h5", axis=0)
    results = run_tiny_sweep(tmp_path, "a.h5", test_stores=["b.h5"], **KEYS)
    [external] = results.sweep.external_stores
    truths = {name: mask > 0 for name, (_, mask) in (own | other).items()}
    for record in results.records.values():
        for scores in (record.scores["all"], record.external_scores[external.key]["all"]):
            pairs = [(crop_mask(truths[name]), truths[name]) for name in scores.subjects]
            actual = np.transpose([scores.metrics[name] for name in METRICS])
            np.testing.assert_allclose(actual, [compute_scores(*pair) for pair in pairs], 1e-6)
            dscs = [2 * p.sum((1, 2)) / (p.sum((1, 2)) + t.sum((1, 2))) for p, t in pairs]
            assert scores.slice_dsc_mean == pytest.approx(np.mean(dscs))
    (page,) = normsweep.report(results.directory.path)
    text = html.unescape(page.read_text("utf-8"))
    assert describe_cut(own) in text.partition('class="methods">')[2].partition("</p>")[0]
    summary = json.loads(page.with_suffix(".json").read_text())
    assert describe_cut(own) in " ".join(summary["notes"])
    assert describe_cut(other) in " ".join(external.notes)
    for name in own:
        save_scan(tmp_path / f"masks/{name}.npy", crop_mask(truths[name]).astype(np.uint8))
    table = normsweep.score(tmp_path / "masks", tmp_path / "a.h5", against=results.directory.path)
    expected = [compute_scores(crop_mask(truths[name]), truths[name]) for name in own]
    np.testing.assert_allclose(get_subject_scores(table), expected, 1e-6)
    assert table[table.level == "difference"].dsc.item() == pytest.approx(0, abs=1e-6)
    assert f"For the leader: The crop {describe_cut(own)}" in " ".join(table.attrs["notes"])


@pytest.mark.parametrize("store_crop", [None, 12, 20])
def test_evaluate_counts_the_pixels_outside_the_models_crop(tmp_path, store_crop):
    arrays = create_arrays("b", 1)
    normsweep.import_store(arrays, tmp_path / "b.h5", axis=0, crop=store_crop)
    model = write_threshold_model(tmp_path / "model", crop=12, canvas=[12, 12])
    table = normsweep.evaluate(model, tmp_path / "b.h5", **QUIET)
    expected = [compute_scores(crop_mask(mask), mask > 0) for _, mask in arrays.values()]
    np.testing.assert_allclose(get_subject_scores(table), expected, 1e-6)
    assert describe_cut(arrays) in " ".join(table.attrs["notes"])


def save_photographs(root, shapes):
    """An off-centre rectangle at each resolution. Returns the masks by relative path."""
    masks = {}
    for index, (name, (height, width)) in enumerate(shapes.items()):
        masks[name] = mask = np.zeros((height, width), np.uint8)
        mask[height // 4 : height // 2, width // 8 : width * 3 // 4] = 1
        noise = np.random.default_rng([index, height]).integers(0, 40, mask.shape, np.uint8)
        save_scan(root / "images" / name, 200 * mask + noise)
        save_scan(root / "masks" / name, mask)
    return masks


@pytest.mark.usefixtures("threshold_network")
def test_a_model_resizes_each_image_and_inverts_that_everywhere(tmp_path):
    shapes = {f"p{n}/0.png": (12 * zoom, 16 * zoom) for n, zoom in enumerate([2, 4, 8, 2])}
    save_photographs(tmp_path / "train", shapes)
    normsweep.import_store(tmp_path / "train", tmp_path / "a.h5", size=16, resize="each")
    results = run_tiny_sweep(tmp_path, "a.h5", **KEYS)
    model = tmp_path / "model"
    normsweep.export(results.directory.path, model, **QUIET)
    assert safetensors.safe_open(model, "np").metadata()["normsweep_format"] == "4"

    new, shapes = tmp_path / "new", {"q1/0.png": (120, 160), "q1/1.png": (48, 24)}
    truths = save_photographs(new, shapes | {"q2/0.png": (32, 32)})
    normsweep.predict(model, new / "images", tmp_path / "predicted", **QUIET)
    predictor, dscs = normsweep.load_model(model, cpus=1, gpus=0), []
    for name, truth in truths.items():
        mask = np.asarray(Image.open(tmp_path / "predicted" / name)) > 0
        image = np.asarray(Image.open(new / "images" / name))
        assert np.array_equal(predictor.predict(image) > 0, mask)
        dscs.append(2 * np.sum(mask & truth) / (mask.sum() + truth.sum()))
    assert min(dscs) > 0.85 and min(dscs) < 1  # the corners are rounded at 16 pixels

    subject = r"/(q\d)/"
    normsweep.import_store(new, tmp_path / "mixed.h5", subject=subject)
    with pytest.raises(DataError, match="again with --size 16 --resize each"):
        normsweep.evaluate(model, tmp_path / "mixed.h5", **QUIET)
    normsweep.import_store(new, tmp_path / "b.h5", subject=subject, size=16, resize="each")
    evaluated = normsweep.evaluate(model, tmp_path / "b.h5", **QUIET)
    for table in (evaluated, normsweep.score(tmp_path / "predicted", tmp_path / "b.h5")):
        np.testing.assert_allclose(table[table.level == "case"].dsc.to_numpy(float), dscs)
    normsweep.import_store(new, tmp_path / "original.h5", subject=subject, exclude="q1")
    table = normsweep.evaluate(model, tmp_path / "original.h5", **QUIET)
    assert table.dsc.iloc[-1] == pytest.approx(dscs[-1])


@pytest.mark.slow
def test_the_onnx_metadata_state_that_each_image_is_resized(tmp_path):
    model = write_threshold_model(tmp_path / "model", version="4", size=16)
    normsweep.export(model, onnx=(onnx_path := tmp_path / "model.onnx"))
    import onnx

    metadata = {entry.key: entry.value for entry in onnx.load(onnx_path).metadata_props}
    inputs = json.loads(metadata["normsweep_inputs"])
    assert (inputs["resize"], inputs["preprocessing"]["size"]) == ("each", 16)
