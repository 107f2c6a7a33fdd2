"""The window that is fitted to the foreground, and the check that all scans share one scale."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scans import save_scan
from tiny import run_tiny_sweep, write_case_store, write_sweep_file

import normsweep
from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.datasets import DataError, Store
from normsweep.datasets.batches import SliceDataset, SliceSampler
from normsweep.datasets.foreground_window import fit_foreground_windows
from normsweep.datasets.intensity_scale import describe_scale_outliers, measure_intensity_range
from normsweep.deployment.model_file import read_model
from normsweep.training.trainer import Trainer

RESCALINGS = {
    "no intercept": lambda x: x + 1024,
    "no intercept, padded": lambda x: np.where(np.indices(x.shape)[-1] == 0, -2000, x + 1024),
    "unsigned": lambda x: x + 32768,
    "second intercept": lambda x: x - 1024,
    "display window": lambda x: x.clip(-160, 240),
    "half": lambda x: x / 2,
    "second slope": lambda x: x / 10,
    "no slope": lambda x: x * 10,
    "8 bits": lambda x: (x.clip(-1000, 400) + 1000) * 255 / 1400,
    "0 to 1": lambda x: (x - x.min()) / np.ptp(x),
    "z-scores": lambda x: (x - x.mean()) / x.std(),
}


def create_lung_scan(seed, lesion_hu=-550, side=24):
    """Air, body, lung and a lesion, each with noise of up to 15 HU."""
    random = np.random.default_rng(seed)
    image = np.full((3, side, side), -1000)
    image[:, 1:-1, 1:-1], image[:, 3:-3, 3:-3] = 40, -850
    mask = np.zeros(image.shape, np.uint8)
    for plane, (row, column) in zip(mask, random.integers(4, side - 12, (3, 2)), strict=True):
        plane[row : row + 8, column : column + 8] = 1
    image[mask == 1] = lesion_hu
    return (image + random.integers(-15, 16, image.shape)).astype(np.int16), mask


def write_ct_store(path, **scans):
    """Subjects a to d, unless `scans` replaces them."""
    defaults = {subject: create_lung_scan(seed) for seed, subject in enumerate("abcd")}
    return write_case_store(path, defaults | scans, hounsfield=True)


def build_test_sweep(store, **keys):
    file = write_sweep_file(store.parent, store, **{"folds": 2} | keys)
    return resolve_sweep(read_settings(file), Store(store), "fp32")


@pytest.mark.slow
def test_lesions_below_the_soft_tissue_window_are_learned_and_exported(tmp_path):
    store = write_ct_store(tmp_path / "s.h5", e=create_lung_scan(4, -540))
    keys = {"folds": 2, "holdout": "e", "model": {"levels": 2, "features": 8}}
    run_tiny_sweep(tmp_path, store, train={"steps": 150}, **keys)
    assert normsweep.rank(tmp_path / "out").dsc[0] > 0.85
    model = tmp_path / "model.safetensors"
    normsweep.export(tmp_path / "out", model, cpus=1, gpus=0, quiet=True)
    # From the lung's first quartile, -858, to the lesion's maximum, -535, plus the margins.
    window = read_model(model, trust_code=False).card.inputs.intensity
    assert window == pytest.approx((-858 - 81, -535 + 81), abs=2)


def test_a_window_comes_from_the_training_subjects_alone(tmp_path):
    levels = {"a": -600, "b": -500, "c": -400, "d": -300, "e": -200}
    scans = {s: create_lung_scan(seed, levels[s]) for seed, s in enumerate(levels)}
    sweep = build_test_sweep(write_ct_store(tmp_path / "s.h5", **scans), folds=4, holdout="e")
    for fold, tested in [(None, ()), *enumerate(sweep.folds, 1)]:
        trained = [scans[subject] for subject in "abcd" if subject not in tested]
        low, high = -857.5, np.percentile([image[mask == 1] for image, mask in trained], 99.5)
        expected = low - (high - low) / 4, high + (high - low) / 4
        assert sweep.get_intensity(sweep.configurations[0], fold) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("is_resident", [False, True])
def test_each_member_of_a_population_is_scaled_by_its_own_window(tmp_path, is_resident):
    scans = {s: create_lung_scan(n, -600 + 100 * n, 20 + 2 * n) for n, s in enumerate("abcd")}
    image, mask = scans["a"]
    scans["a"] = np.where(np.indices(image.shape)[2] == 0, np.nan, image).astype("f4"), mask
    path = write_ct_store(tmp_path / "s.h5", **scans)
    sweep, cpu = build_test_sweep(path, folds=4), torch.device("cpu")
    (configuration,), store = sweep.configurations, Store(path)
    slices = SliceDataset(store, "foreground", sweep.configurations[0].canvas, cpu)
    if is_resident:
        slices.make_resident()
    trainer, rows, expected = Trainer(sweep, configuration, slices), [], []
    for fold in sweep.fold_numbers:
        window = sweep.get_intensity(configuration, fold)
        fixed = configuration.model_copy(update={"intensity": window})
        reference = Trainer(
            sweep, fixed, SliceDataset(store, window, sweep.configurations[0].canvas, cpu)
        )
        training = reference.create_run(fold, 0, 0.1)
        (sampler := SliceSampler(reference.slices, 16)).load_samples(
            np.vstack(training.draw_samples(0, 8))
        )
        expected.append(sampler.sample_batch(16)[0])
        rows += list(trainer.create_run(fold, 0, 0.1).draw_samples(0, 8))
        loss, expected_loss = (
            t.compute_running_loss(fold, training.state) for t in (trainer, reference)
        )
        assert loss == expected_loss
        image, scaling = trainer.read_case(3, fold)
        np.testing.assert_allclose(
            scaling.scale_image(image, 0), np.interp(image[0], window, (0, 1)), 1e-6
        )
    (sampler := SliceSampler(slices, 64)).load_samples(np.vstack(rows))
    assert torch.equal(sampler.sample_batch(64)[0], torch.cat(expected))


def test_the_window_contains_a_rare_class_and_no_ignored_pixel(tmp_path):
    image, mask = np.full((1, 40, 40), 50, np.int16), np.ones((1, 40, 40), np.uint8)
    image[0, 0, :2], mask[0, 0, :2] = (900, -1000), (2, 9)
    store = Store(write_case_store(tmp_path / "s.h5", {"a": (image, mask)}, ignore_label=9))
    assert fit_foreground_windows(store, [["a"]]) == ((50 - 212.5, 900 + 212.5),)


def test_the_window_keeps_the_edge_of_an_organ_outside_the_training_range(tmp_path):
    mask = np.zeros((1, 24, 24), np.uint8)
    mask[:, 8:16, 8:16] = 1
    cases = {name: (np.where(mask, hu, -100), mask) for name, hu in [("a", 140), ("b", 60)]}
    store = Store(write_case_store(tmp_path / "s.h5", cases))
    assert fit_foreground_windows(store, [["a"], ["b"]]) == ((-160, 200), (-140, 100))


@pytest.mark.parametrize(
    ("lesion_value", "side", "expected"),
    [(1000, 3, "zscore"), (-800, 3, "zscore"), (1000, 12, "percentile"), (110, 3, "percentile")],
)
def test_auto_does_not_clip_a_small_class(tmp_path, lesion_value, side, expected):
    mask = np.zeros((2, 64, 64), np.uint8)
    mask[:, 20 : 20 + side, 20 : 20 + side] = 1
    noise = np.random.default_rng(0).normal(0, 8, (4, *mask.shape))
    cases = {f"p{n}": (np.where(mask, lesion_value, 100) + x, mask) for n, x in enumerate(noise)}
    sweep = build_test_sweep(write_case_store(tmp_path / "s.h5", cases, hounsfield=False))
    assert sweep.configurations[0].intensity == expected


def test_the_released_key_of_a_ct_sweep_belongs_to_the_fixed_window(tmp_path):
    image = np.arange(2 * 8 * 8, dtype=np.int16).reshape(2, 8, 8)
    cases = {name: (image + n, 1 * (image % 5 == 0)) for n, name in enumerate("abcd")}
    store = write_case_store(tmp_path / "s.h5", cases, hounsfield=True)
    fixed, auto, named = (
        build_test_sweep(store, resplit=False, train={"intensity": intensity}).configurations[0].key
        for intensity in ({"low": -200, "high": 500}, "auto", "foreground")
    )
    assert fixed == "8c98c437763cbe92e27d" != auto == named


@pytest.mark.parametrize("rescale", RESCALINGS.values(), ids=RESCALINGS)
def test_a_ct_scan_on_another_scale_is_rejected_unless_scaled_by_case(tmp_path, rescale):
    image, mask = create_lung_scan(2)
    store = write_ct_store(tmp_path / "s.h5", c=(rescale(image.astype("f4")), mask))
    for intensity in ("auto", {"low": -1000, "high": -400}):
        with pytest.raises(DataError, match=r"s\.h5: case c \(subject c\) has values from [^,]*, "):
            build_test_sweep(store, train={"intensity": intensity})
    assert build_test_sweep(store, train={"intensity": "percentile"}).foreground_windows == ()


def test_a_fixed_window_is_rejected_for_mixed_bit_depths(tmp_path):
    _, mask = create_lung_scan(0)
    image = (100 * mask + np.indices(mask.shape)[1]).astype(np.uint16)
    cases = {"a": (image, mask), "b": (image // 3, mask), "c": (image, mask)}
    window = {"intensity": {"low": 0, "high": 255}}
    assert (
        len(build_test_sweep(write_case_store(tmp_path / "s.h5", cases), train=window).folds) == 2
    )
    store = write_case_store(tmp_path / "t.h5", cases | {"d": (image * 257, mask)})
    with pytest.raises(DataError, match=r"t\.h5: case d "):
        build_test_sweep(store, train=window)


# Pixel counts: air, lung, fat, soft tissue, contrast, bone, and padding.
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            *(st.integers(*r) for r in [(0, 60), (0, 90), (2, 30), (5, 60), (0, 20), (0, 15)]),
            st.sampled_from([0, 20]),
        ),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([-1024, -2000, -3024, -8192]),
)
def test_anatomy_and_padding_alone_are_never_a_scale_conflict(compositions, padding_hu):
    random, ranges = np.random.default_rng(0), {}
    for index, (*tissue_counts, padding_count) in enumerate(compositions):
        tissues = np.repeat([-1000, -800, -100, 40, 300, 1100], 10 * np.array(tissue_counts))
        pixels = np.append(random.normal(tissues, 20), np.full(10 * padding_count, padding_hu))
        ranges[str(index)] = measure_intensity_range(pixels[None, None, None])
    assert describe_scale_outliers(ranges, hounsfield=True) == []


def test_import_rejects_a_ct_scan_without_its_intercept_and_each_remedy_works(tmp_path):
    source = tmp_path / "scans"
    for index in range(4):
        image, mask = create_lung_scan(index)
        save_scan(source / f"p{index}.nii", image + np.int16(1024 if index == 2 else 0))
        save_scan(source / f"p{index}_seg.nii", mask)
    with pytest.raises(DataError, match=r"--no-hounsfield.*\n.*p2\.nii .* has values from [^\n]*$"):
        normsweep.import_store(source, tmp_path / "rejected.h5")
    assert not (tmp_path / "rejected.h5").exists()
    for options, expected in [
        ({"exclude": "p2"}, "foreground"),
        ({"hounsfield": False}, "percentile"),
    ]:
        normsweep.import_store(source, store := tmp_path / f"{expected}.h5", **options)
        assert build_test_sweep(store).configurations[0].intensity == expected
