"""Orientation, pixel size and field of view at prediction and evaluation."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, ornt_transform
from scans import import_and_open, save_scan
from threshold_models import create_block_scan, write_threshold_model
from tiny import run_tiny_sweep
from torch.nn import functional
from typer.testing import CliRunner

import normsweep
from normsweep.cli import app
from normsweep.datasets import DataError
from normsweep.datasets.catalog import Catalog
from normsweep.datasets.geometry import Window
from normsweep.datasets.intensity import IntensityScaler
from normsweep.deployment.inference import open_segmenter
from normsweep.deployment.model_card import PixelSizes, _summarize_pixel_sizes
from normsweep.deployment.model_file import read_model, write_model
from normsweep.models import UNet
from normsweep.models.norms import BatchNorm, set_bn_stats
from normsweep.resources.hardware import detect_machine
from normsweep.training import sliding_window
from normsweep.training.any_size import fit_scaler
from normsweep.training.inference import Segmenter
from normsweep.training.norm_statistics import record_statistics, substitute_statistics

OPTIONS = {"cpus": 1, "gpus": 0, "quiet": True}
SIDE = 32


def create_pair(seed, slice_count=4):
    """A bright rectangle whose right half is foreground, so that a flipped input scores 0."""
    random = np.random.default_rng(seed)
    image = random.integers(20, 40, (slice_count, SIDE, SIDE)).astype(np.uint8)
    mask = np.zeros_like(image)
    for z in range(slice_count):
        top, left = 2 * random.integers(1, 9, 2)
        image[z, top : top + 10, left : left + 12] += 150
        mask[z, top : top + 10, left + 6 : left + 12] = 1
    return image, mask


def save_pair(root, name, pair, codes="RAS", pixel_mm=1.0):
    root.mkdir(exist_ok=True)
    transform = ornt_transform(axcodes2ornt("RAS"), axcodes2ornt(codes))
    for suffix, array in zip(("", "_seg"), pair, strict=True):
        volume = nibabel.Nifti1Image(array.T, np.diag([pixel_mm, pixel_mm, 1, 1]))
        volume.as_reoriented(transform).to_filename(root / f"{name}{suffix}.nii")
    return root


def read_as_ras(path):
    return np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj).T


def compute_dsc(first, second):
    return 2 * np.count_nonzero(first & second) / (first.sum() + second.sum())


def train_model(root, norm, batch_size=4):
    """On RAS scans of 32x32 pixels of 1 mm, imported with --size 16."""
    for seed in range(4):
        save_pair(root / "data", f"p{seed}", create_pair(seed, 12))
    train = {"steps": 200, "rotate_max": 0, "dice_weight": 1, "intensity": {"low": 0, "high": 200}}
    store = import_and_open(root / "data", size=16).path
    keys = {"folds": 2, "norms": [norm], "batch_sizes": [batch_size], "train": train}
    results = run_tiny_sweep(root, store, **keys)
    normsweep.export(results.directory.path, root / "model", **OPTIONS)
    return root / "model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("trained"), "in")


def copy_model(source, path, **input_fields):
    model = read_model(source, trust_code=False)
    inputs = model.card.inputs.model_copy(update=input_fields)
    write_model(replace(model, path=path, card=model.card.model_copy(update={"inputs": inputs})))
    return path


def copy_with_pixel_size(source, path, mm, from_manifest=False):
    sizes = dict.fromkeys(("median", "lower_quartile", "upper_quartile"), (mm, mm))
    return copy_model(source, path, pixel_sizes=PixelSizes(**sizes, from_manifest=from_manifest))


def predict_and_evaluate(model, root, **options):
    """The predicted mask in RAS, once its DSC is known to be that of `evaluate`."""
    output_directory = root.with_name(f"{root.name}-masks")
    normsweep.predict(model, root, output_directory, **OPTIONS, **options)
    written, source = nibabel.load(output_directory / "q.nii.gz"), nibabel.load(root / "q.nii")
    assert written.shape == source.shape and np.array_equal(written.affine, source.affine)
    mask = read_as_ras(output_directory / "q.nii.gz")
    table = normsweep.evaluate(model, import_and_open(root).path, **OPTIONS, **options)
    assert table.dsc.iloc[-1] == pytest.approx(compute_dsc(mask, read_as_ras(root / "q_seg.nii")))
    return mask


def test_the_mask_does_not_depend_on_the_files_orientation(model, tmp_path):
    pair = create_pair(10)
    first, *others = (
        predict_and_evaluate(model, save_pair(tmp_path / codes, "q", pair, codes))
        for codes in ("RAS", "LPS", "LIA", "PSR")
    )
    assert compute_dsc(first, pair[1]) > 0.85
    assert all(np.array_equal(first, other) for other in others)


def test_a_larger_scan_is_segmented_whole(model, tmp_path):
    tiles = [
        [np.array(create_pair(10 + 3 * row + column)) for column in range(3)] for row in (0, 1)
    ]
    pair = np.block(tiles)
    mask = predict_and_evaluate(model, save_pair(tmp_path / "data", "q", pair))
    assert compute_dsc(mask, pair[1]) > 0.8


def test_windows_without_any_structure_stay_empty(model, tmp_path):
    image = np.random.default_rng(0).integers(20, 40, (4, 96, 96), np.uint8)
    mask = np.zeros_like(image)
    image[:, :SIDE, -SIDE:], mask[:, :SIDE, -SIDE:] = create_pair(10)
    actual = predict_and_evaluate(model, save_pair(tmp_path / "data", "q", (image, mask)))
    assert compute_dsc(actual, mask) > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["frn", "sn"])
def test_a_wide_field_of_view_does_not_lower_the_dsc(tmp_path, norm):
    model = read_model(train_model(tmp_path, norm, batch_size=1), trust_code=False)
    image = np.random.default_rng(0).integers(20, 40, (4, 256, 256), np.uint8)
    mask = np.zeros_like(image)
    image[:, :16, :16], mask[:, :16, :16] = (array[:, ::2, ::2] for array in create_pair(10))
    with open_segmenter(model, detect_machine(1, 0)) as segment_image:
        actual = segment_image(image[:, None], Window(0, 0, 256, 256), (256, 256), True)
    assert compute_dsc(actual, mask) > 0.9


@pytest.mark.parametrize(("contrast", "offset"), [(0.4, 20), (1.3, -25)])
def test_one_more_row_does_not_change_the_mask_at_another_contrast(model, contrast, offset):
    image = contrast * create_pair(10)[0][:, None, ::2, ::2] + offset
    with open_segmenter(read_model(model, trust_code=False), detect_machine(1, 0)) as segment_image:
        expected = segment_image(image, Window(0, 0, 16, 16), (16, 16), True)
        larger = np.concatenate([image, image[:, :, -1:]], 2)
        actual = segment_image(larger, Window(0, 0, 17, 16), (17, 16), True)
    assert compute_dsc(actual[:, :16], expected) > 0.95


def test_a_larger_scan_without_any_structure_stays_empty(model):
    image = np.random.default_rng(0).integers(20, 40, (4, 1, 48, 48), np.uint8)
    with open_segmenter(read_model(model, trust_code=False), detect_machine(1, 0)) as segment_image:
        assert not segment_image(image, Window(0, 0, 48, 48), (48, 48), True).any()


@pytest.mark.parametrize("is_batch_norm", [False, True])
def test_only_outliers_are_normalized_with_the_training_statistics(is_batch_norm):
    network = torch.nn.Sequential(BatchNorm(4) if is_batch_norm else torch.nn.GroupNorm(2, 4))
    set_bn_stats(network.eval(), "test")
    batches = np.random.default_rng(0).normal(3, 2, (5, 2, 4, 8, 8)).astype(np.float32)
    groups = batches.reshape(5, 2, 4 if is_batch_norm else 2, -1)
    axes = (1, 3) if is_batch_norm else 3
    mean, variance = (
        statistic.reshape(-1, groups.shape[2]).mean(0).repeat(4 // groups.shape[2])[:, None, None]
        for statistic in (groups.mean(axes), groups.var(axes))
    )
    typical, flat = torch.from_numpy(batches[0]), torch.from_numpy(batches[0] / 10)
    with torch.no_grad():
        with record_statistics(network, "test") as statistics:
            unchanged, *_ = (network(torch.from_numpy(batch)) for batch in batches)
        with substitute_statistics(network, statistics):
            assert torch.equal(network(typical), unchanged)
            expected = (flat.numpy() - mean) / np.sqrt(variance + 1e-5)
            np.testing.assert_allclose(network(flat), expected, atol=1e-5)


def test_a_finer_scan_is_segmented_at_the_training_pixel_size(model, tmp_path):
    pair = np.array(create_pair(10)).repeat(3, 2).repeat(3, 3)
    mask = predict_and_evaluate(model, save_pair(tmp_path / "data", "q", pair, pixel_mm=1 / 3))
    assert compute_dsc(mask, pair[1]) > 0.85


def test_a_scan_on_another_intensity_scale_is_rejected(model, tmp_path):
    image, mask = create_pair(10)
    root = save_pair(tmp_path / "data", "q", (image * np.uint16(257), mask))
    with pytest.raises(DataError, match=r"(?s)another scale.*q.nii has values from \d{4}\."):
        normsweep.predict(model, root, tmp_path / "masks", **OPTIONS)
    with pytest.raises(DataError, match=r"Case q .* against 2\d.* in training"):
        normsweep.evaluate(model, import_and_open(root).path, **OPTIONS)
    save_scan(tmp_path / "empty.nii", image % 2, np.eye(4))
    table = normsweep.predict(model, tmp_path / "empty.nii", tmp_path / "masks", **OPTIONS)
    assert table.source.tolist() == ["empty.nii"]  # dark, but not rejected


def test_only_pixel_sizes_outside_the_training_range_are_resampled(model):
    inputs = read_model(model, trust_code=False).card.inputs
    sizes = None, (1.05, 1), (2, 2), (0.5, 1)
    shapes = [inputs.locate_input((64, 96), mm, "q")[1] for mm in sizes]
    assert shapes == [(32, 48), (32, 48), (64, 96), (16, 48)]


@pytest.mark.parametrize("outlier", [None, (1 / 3, 1 / 3), (3, 3)])
def test_one_training_case_does_not_change_the_pixel_size(tmp_path, outlier):
    (case,) = import_and_open(save_pair(tmp_path / "data", "q", create_pair(0))).catalog.cases
    cases = [case] * 6 + [case.model_copy(update={"pixel_mm": outlier})]
    sizes = _summarize_pixel_sizes(Catalog(cases=cases, channels=1, labels=(0, 1)), cases)
    assert [sizes.is_in_range((mm, mm)) for mm in (1 / 3, 1, 3)] == [False, True, False]
    assert sizes.median == (1, 1)


@pytest.mark.parametrize(("training_mm", "header_mm"), [(1, 0.001), (1, 10), (1, 1000), (0.3, 1)])
def test_an_implausible_header_spacing_needs_a_manifest(model, tmp_path, training_mm, header_mm):
    pair, model = create_pair(10), copy_with_pixel_size(model, tmp_path / "model", training_mm)
    root = save_pair(tmp_path / "data", "q", pair, pixel_mm=header_mm)
    message = rf"(?s)size is {training_mm} x .*--manifest"
    with pytest.raises(DataError, match=rf"{message}.*q.nii has {header_mm} x"):
        normsweep.predict(model, root, tmp_path / "masks", **OPTIONS)
    with pytest.raises(DataError, match=message):
        normsweep.evaluate(model, import_and_open(root).path, **OPTIONS)
    (manifest := tmp_path / "m.csv").write_text(f"file,spacing\nq.nii,{training_mm}\n")
    normsweep.predict(model, root, tmp_path / "masks", manifest=manifest, **OPTIONS)
    assert compute_dsc(read_as_ras(tmp_path / "masks/q.nii.gz"), pair[1]) > 0.85
    store = import_and_open(root, manifest=manifest).path
    assert normsweep.evaluate(model, store, **OPTIONS).dsc.iloc[-1] > 0.85


def test_an_identity_affine_is_trusted_if_the_field_of_view_confirms_it(model, tmp_path):
    pair = np.array(create_pair(10)).repeat(3, 2).repeat(3, 3)
    model = copy_with_pixel_size(model, tmp_path / "model", 3)
    root = save_pair(tmp_path / "data", "q", pair)
    table = normsweep.predict(model, root, tmp_path / "masks", **OPTIONS)
    assert compute_dsc(read_as_ras(tmp_path / "masks/q.nii.gz"), pair[1]) > 0.85
    assert "q (1 x 1 mm to 3 x 3 mm)" in table.attrs["notes"][-1]


@pytest.mark.parametrize("window", [(300.0, 3000.0), (0.0, 15.0)])
def test_a_scan_entirely_outside_the_intensity_window_is_rejected(model, tmp_path, window):
    model = copy_model(model, tmp_path / "model", intensity=window)
    root = save_pair(tmp_path / "data", "q", create_pair(10))
    with pytest.raises(DataError, match=r"(?s)another scale.*q.nii has values"):
        normsweep.predict(model, root, tmp_path / "masks", **OPTIONS)


def test_percentiles_follow_a_sparse_structure_but_not_an_artefact(model):
    def get_upper_bound(image):
        scaler = fit_scaler(image[:, None], inputs.intensity, inputs.canvas, inputs.scaled_means)
        return (scaler.offset + scaler.span).max()

    tile = create_pair(10)[0][:, 8:24, 8:24].astype(np.float32)
    low, high = np.percentile(tile, (0.5, 99.5))
    changes = {"intensity": "percentile", "scaled_means": ((tile.mean() - low) / (high - low),)}
    inputs = read_model(model, trust_code=False).card.inputs.model_copy(update=changes)
    sparse = np.random.default_rng(0).uniform(20, 40, (4, 256, 256))
    sparse[:, :16, :16] = tile
    assert get_upper_bound(sparse) == pytest.approx(high)
    mosaic = np.tile(tile, (16, 16))
    mosaic[:, :2, :2] = 5000
    assert get_upper_bound(mosaic) == pytest.approx(high, abs=1)


@pytest.mark.parametrize("has_fixed_size", [False, True])
def test_a_model_without_statistics_uses_one_pass_if_it_can(model, monkeypatch, has_fixed_size):
    def check_size(self, x):
        assert not has_fixed_size or x.shape[2:] == (16, 16)
        input_shapes.add(x.shape[2:])
        return forward(self, x)

    exported, input_shapes = read_model(model, trust_code=False), set()
    architecture, forward = exported.card.architecture, UNet.forward
    settings = architecture.model.model_copy(update={"network": "net:create"})
    source = "from normsweep.models import UNet\ndef create(norm, **k): return UNet(norm=norm, **k)"
    architecture = architecture.model_copy(update={"model": settings, "sources": {"net": source}})
    card = exported.card.model_copy(update={"architecture": architecture})
    monkeypatch.setattr(UNet, "forward", check_size)
    members = (replace(exported.members[0], norm_statistics={}),)
    exported, image = replace(exported, card=card, members=members), np.ones((1, 1, 47, 64))
    with open_segmenter(exported, detect_machine(1, 0)) as segment_image:
        segment_image(image, Window(0, 0, 47, 64), (47, 64), True)
    assert input_shapes == {(16, 16) if has_fixed_size else (48, 64)}


def test_a_reoriented_training_scan_is_recognized_in_an_unprocessed_store(model, tmp_path):
    root = save_pair(tmp_path / "data", "renamed", create_pair(0, 12), "LIA")
    with pytest.raises(DataError, match="trained on 1 subject"):
        normsweep.evaluate(model, import_and_open(root).path, **OPTIONS)


@pytest.mark.parametrize(("codes", "options"), [("LPS", {"size": 16}), ("ALS", {"size": 24})])
def test_a_resized_store_in_another_orientation_is_evaluated(model, tmp_path, codes, options):
    root = save_pair(tmp_path / "data", "q", create_pair(10), codes)
    expected = normsweep.evaluate(model, import_and_open(root).path, **OPTIONS).dsc.iloc[-1]
    actual = normsweep.evaluate(model, import_and_open(root, **options).path, **OPTIONS).dsc.iloc[
        -1
    ]
    assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("codes", "options"), [("RAS", {"size": 8}), ("RAS", {"crop": 30}), ("LIA", {"size": 64})]
)
def test_a_store_that_discarded_required_pixels_is_rejected(model, tmp_path, codes, options):
    root = save_pair(tmp_path / "data", "q", create_pair(10, 20), codes)
    with pytest.raises(DataError, match=r"case q .* again without --spacing, --crop and --size"):
        normsweep.evaluate(model, import_and_open(root, **options).path, **OPTIONS)
    assert normsweep.evaluate(model, import_and_open(root).path, **OPTIONS).dsc.iloc[-1] > 0.85


def test_foreground_outside_the_models_crop_counts_as_missed(tmp_path):
    mask = np.zeros((2, 24, 24), np.uint8)
    mask[:, 10:14, 0:12] = 1  # columns 6 to 17 are inside the crop
    root = save_pair(tmp_path / "data", "q", (40 + 160 * mask, mask))
    model, store = write_threshold_model(tmp_path / "model", crop=12), import_and_open(root).path
    assert normsweep.evaluate(model, store).dsc.iloc[-1] == pytest.approx(2 * 6 / (6 + 12))
    assert normsweep.evaluate(model, store, apply_crop=False).dsc.iloc[-1] == 1


@pytest.mark.parametrize("card", [{"crop": 20, "size": 40}, {"spacing": 0.5}, {"spacing": 2}])
def test_evaluate_applies_the_preprocessing_that_import_would(tmp_path, card):
    root = save_pair(tmp_path / "data", "q", create_block_scan(0))
    model = write_threshold_model(tmp_path / "model", **card)
    expected = normsweep.evaluate(model, import_and_open(root, **card).path).iloc[-1]
    assert (
        normsweep.evaluate(model, import_and_open(root).path, apply_crop=True)
        .iloc[-1]
        .equals(expected)
    )


def test_a_crop_that_may_not_have_been_requested_needs_an_option(tmp_path):
    mask = np.zeros((2, 24, 24), np.uint8)
    mask[:, 10:14, 0:12] = 1  # columns 6 to 17 are inside the crop
    root = save_pair(tmp_path / "data", "q", (40 + 160 * mask, mask))
    model = write_threshold_model(tmp_path / "model", crop=12, size=12)
    with pytest.raises(DataError, match=r"(?s)crop=12.*--apply-crop.*--no-crop.*q.nii"):
        normsweep.predict(model, root, tmp_path / "masks")
    with pytest.raises(DataError, match=r"Case q .*--apply-crop.*--no-crop"):
        normsweep.evaluate(model, import_and_open(root).path)
    for option, pixel_count in (("--apply-crop", 48), ("--no-crop", 96)):
        command = ["predict", str(model), str(root), str(tmp_path / "masks"), "--overwrite", option]
        assert CliRunner().invoke(app, command).exit_code == 0
        assert read_as_ras(tmp_path / "masks/q.nii.gz").sum() == pixel_count


def test_a_larger_resampled_crop_is_cut_to_the_models(tmp_path):
    root = save_pair(tmp_path / "data", "q", create_block_scan(0))
    model = write_threshold_model(tmp_path / "model", spacing=0.5, crop=32)
    assert (
        normsweep.evaluate(model, import_and_open(root, spacing=0.5, crop=40).path).dsc.iloc[-1]
        > 0.9
    )


def test_a_model_without_an_orientation_needs_one_for_mixed_scans(model, tmp_path):
    pair = create_pair(10)
    copy_model(model, tmp_path / "model", planes=())
    root = save_pair(save_pair(tmp_path / "data", "q", pair), "r", pair, "LIA")
    arguments = tmp_path / "model", root, tmp_path / "masks"
    with pytest.raises(DataError, match=r"(?s)--orientation.*q.nii is RAS.*r.nii is LIA"):
        normsweep.predict(*arguments, **OPTIONS)
    with pytest.raises(DataError, match="--orientation RLS: expected one of"):
        normsweep.predict(*arguments, orientation="RLS", **OPTIONS)
    normsweep.predict(*arguments, orientation="RAS", **OPTIONS)
    assert compute_dsc(read_as_ras(tmp_path / "masks/r.nii.gz"), pair[1]) > 0.85
    with pytest.raises(DataError, match="records its own, RAS"):
        normsweep.predict(model, root, tmp_path / "other", orientation="LPS")


def test_a_header_spacing_that_a_manifest_replaced_in_training_is_not_trusted(model, tmp_path):
    pair = create_pair(10)
    copy_with_pixel_size(model, tmp_path / "model", 1, from_manifest=True)
    save_scan(tmp_path / "data/q.nii", pair[0], np.diag([4, 4, 4, 1]))
    arguments = tmp_path / "model", tmp_path / "data", tmp_path / "masks"
    with pytest.raises(DataError, match=r"(?s)--manifest.*q.nii has 4 x 4 mm"):
        normsweep.predict(*arguments, **OPTIONS)
    (manifest := tmp_path / "m.csv").write_text("file,spacing\nq.nii,1\n")
    normsweep.predict(*arguments, manifest=manifest, **OPTIONS)
    assert compute_dsc(read_as_ras(tmp_path / "masks/q.nii.gz"), pair[1]) > 0.85


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"size": 16}, False), ({"size": 16, "crop": 30}, True), ({"crop": 32}, True), ({}, False)],
)
def test_a_store_tells_whether_a_crop_was_requested(tmp_path, options, expected):
    catalog = import_and_open(save_pair(tmp_path / "data", "q", create_pair(10)), **options).catalog
    assert catalog.is_crop_requested == expected
    assert catalog.model_copy(update={"provenance": None}).is_crop_requested == expected


@pytest.mark.parametrize("seed", range(20))
def test_windows_give_the_result_of_one_pass_for_a_pointwise_network(monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(sliding_window, "_MAX_RESIZED_LOGITS", 500)
    shape, output_shape, canvas = (tuple(random.integers(1, n, 2).tolist()) for n in (40, 70, 17))
    image = random.random((3, 2, *shape), np.float32)
    network, input_shapes = torch.nn.Conv2d(2, 3, 1, bias=False), set()
    network.weight.data = torch.tensor([[0.5, 0.5], [1, -0.2], [-0.3, 1]])[..., None, None]
    with torch.no_grad():
        logits = network(torch.from_numpy(image))
    expected = functional.interpolate(logits, output_shape, mode="bilinear").argmax(1)
    network.register_forward_pre_hook(lambda _, inputs: input_shapes.add(inputs[0].shape))
    bn_stats = "test" if seed % 2 else None
    segmenter = Segmenter(network, canvas, "fp32", bn_stats, 2, uses_windows=True)
    scaler, window = IntensityScaler.from_image(image, (0.0, 1.0)), Window(0, 0, *output_shape)
    output = segmenter.segment_image(image, scaler, window, output_shape, False)
    assert np.mean(output != expected.numpy()) < 1e-3  # ties within rounding
    assert {shape[2:] for shape in input_shapes} == {canvas}
    if bn_stats:  # batches of 2 of the 3 slices, never of several windows
        assert {shape[0] for shape in input_shapes} == {2, 1}
