import csv
import io
import json
import shutil
import sys

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scans import AFFINE, import_and_open, save_scan
from threshold_models import create_block_scan
from tiny import run_tiny_sweep, write_case_store, write_sweep_file

import normsweep
from normsweep import SweepError
from normsweep.analysis.results import Results
from normsweep.cli import main
from normsweep.datasets import DataError
from normsweep.deployment.model_file import read_model
from normsweep.deployment.retraining import ReferenceScores
from normsweep.deployment.row_selection import select_row
from normsweep.models import ModelError, UNet
from normsweep.resources.estimates import ResourceRequest
from normsweep.scheduling.local_runner import run_in_process
from normsweep.training.scoring import score_case
from normsweep.training.torch_settings import use_training_settings
from normsweep.training.trainer import Trainer
from normsweep.training.worker import Worker

NAMES = ["Abara", "Brandt", "Castro", "Dimitrov", "Eriksen", "Fujita"]
HOLDOUT = NAMES[-2:]
KEYS = {"folds": 2, "holdout": HOLDOUT, "model": {"levels": 2, "features": 8}}
KEYS["train"] = {"steps": 60, "rotate_max": 0, "dice_weight": 1}
ROWS = [{"norm": norm} for norm in ("none", "gn", "in", "ln")]
ROWS += [{"norm": "bn", "bn_stats": mode} for mode in ("train", "test")]


def create_subject(seed):
    """Noisy, and of its own size and brightness, so that any slip in preprocessing shows."""
    image, mask = create_block_scan(seed, (5, 19 + seed, 26 - seed))
    noise = np.random.default_rng(seed).normal(0, 25, image.shape)
    return ((image + noise).clip(0) * (1 + seed) * np.linspace(1, 0.7, 5)[:, None, None]).astype(
        np.uint16
    ), mask


def save_volumes(root, seeds=range(6), names=NAMES):
    for seed, name in zip(seeds, names, strict=True):
        image, mask = create_subject(seed)
        affine = AFFINE @ np.diag([1 - seed / 40, 1, 1, 1])
        save_scan(root / f"images/{name}.nii.gz", image, affine)
        save_scan(root / f"labels/{name}.nii.gz", 7 * mask, affine)
    return import_and_open(root, spacing=1.4, crop=18, size=16).path


def export(results, path, **options):
    return normsweep.export(results.directory.path, path, cpus=1, gpus=0, **options).iloc[0]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    directory = tmp_path_factory.mktemp("swept")
    norms = ["none", "bn", "gn", "in", "ln"]
    return run_tiny_sweep(
        directory, save_volumes(directory / "data"), norms=norms, groups=2, **KEYS
    )


@pytest.fixture(scope="module")
def model(swept):
    path = swept.directory.path.parent / "winner.safetensors"
    export(swept, path)
    return path


@pytest.fixture
def copied(swept, tmp_path):
    """The sweep and its store, as copies to modify."""
    shutil.copytree(swept.directory.path, tmp_path / "out")
    shutil.copy(swept.sweep.settings.store, tmp_path)
    return Results.from_directory(tmp_path / "out")


def compute_trial_masks(results, path, row):
    """Each case's mask as a trial makes it from the store, with the model's weights."""
    sweep, resources = results.sweep, ResourceRequest(1, 0)
    (configuration,) = (c for c in sweep.configurations if c.norm == row["norm"])
    with use_training_settings(resources):
        trainer = Worker(sweep, sweep.settings.store, resources).create_trainer(configuration)
        weights = read_model(path, trust_code=True).weights
        segment_image, masks = (
            trainer.create_segmenter(weights, row.get("bn_stats")).segment_image,
            {},
        )
        for number, case in enumerate(trainer.slices.store.catalog.cases):
            image, scaling = trainer.read_case(number, None)
            masks[case] = segment_image(
                image, scaling, case.window, case.original_shape, case.volume
            )
    assert all(0 < mask.mean() < 0.2 for mask in masks.values())
    return masks


@pytest.mark.parametrize("row", ROWS, ids=lambda row: "-".join(row.values()))
def test_predicting_from_files_gives_the_masks_that_scoring_gave(swept, tmp_path, row):
    export(swept, path := tmp_path / "model", row=row)
    normsweep.predict(path, swept.directory.path.parent / "data", tmp_path / "out", cpus=1, gpus=0)
    table = normsweep.evaluate(path, swept.sweep.settings.store, cpus=1, gpus=0)
    evaluated = table[table.level == "case"].set_index("case")
    assert evaluated.index.tolist() == HOLDOUT and evaluated.dsc.min() > 0.5
    for case, mask in compute_trial_masks(swept, path, row).items():
        written = np.asarray(nibabel.load(tmp_path / f"out/images/{case.id}.nii.gz").dataobj)
        assert np.array_equal(written.T, 7 * mask)
        if case.id in HOLDOUT:
            metrics = score_case(case, mask, create_subject(NAMES.index(case.id))[1], 2).metrics[
                :, 0
            ]
            assert list(metrics) == list(evaluated.loc[case.id, "dsc":"surface_dice"])


@pytest.mark.parametrize("bn_stats", ["train", "test"])
def test_predicting_from_2d_files_gives_the_masks_that_scoring_gave(tmp_path, bn_stats):
    for seed, name in enumerate(NAMES):
        for z, (image, mask) in enumerate(zip(*create_subject(seed), strict=True)):
            save_scan(tmp_path / f"data/images/{name}-{8 + z}.png", image)
            save_scan(tmp_path / f"data/masks/{name}-{8 + z}.png", 255 * mask)
    # Such a pattern must stay out of the file, and so has to be given again.
    pattern = f"({'|'.join(NAMES)})" if bn_stats == "test" else r"(\w+)-"
    store, row = (
        import_and_open(tmp_path / "data", subject=pattern),
        {"norm": "bn", "bn_stats": bn_stats},
    )
    keys = KEYS | {"train": KEYS["train"] | {"largest_component": True}}
    results = run_tiny_sweep(tmp_path, store.path, norms="bn", **keys)
    export(results, path := tmp_path / "model", row=row)
    assert b"Abara" not in path.read_bytes()
    arguments = path, tmp_path / "data/images", tmp_path / "masks"
    if bn_stats == "test":
        with pytest.raises(DataError, match="--subject"):
            normsweep.predict(*arguments)
    normsweep.predict(*arguments, subject=pattern if bn_stats == "test" else None, cpus=1, gpus=0)
    for case, mask in compute_trial_masks(results, path, row).items():
        written = [Image.open(tmp_path / f"masks/{case.id}-{8 + z}.png") for z in range(5)]
        assert np.array_equal(written, 255 * mask)


def test_the_winner_is_the_first_row_and_its_file_names_nobody(swept, model):
    first = normsweep.rank(swept.directory.path).iloc[0]
    training = read_model(model, trust_code=False).card.training
    assert (training["norm"], training["lr"]) == (first.norm, first.best_lr)
    assert (training["sweep_dsc"], training["subjects"]) == (first.dsc, 4)
    content = model.read_bytes().lower()
    for secret in (*NAMES, model.parent.name, "data.store", ".nii"):
        assert secret.lower().encode() not in content


def test_it_trains_at_the_best_lr_on_all_subjects_but_the_holdout(tmp_path):
    def train_weights(name, changed):
        cases = {n: create_subject(seed) for seed, n in enumerate(NAMES)}
        cases[changed] = cases[changed][0][::-1], cases[changed][1][::-1]
        store = write_case_store(tmp_path / f"{name}.h5", cases)
        results = run_tiny_sweep(tmp_path, store, name, lrs=[1e-7, 0.1], **KEYS)
        assert export(results, tmp_path / "model", overwrite=True).lr == 0.1
        return read_model(tmp_path / "model", trust_code=False).weights["head.weight"]

    first = train_weights("a", changed=HOLDOUT[0])
    assert torch.equal(first, train_weights("b", changed=HOLDOUT[1]))
    assert not torch.equal(first, train_weights("c", changed=NAMES[0]))


@pytest.mark.slow
def test_torch_is_left_as_it_was_and_custom_code_needs_trust(tmp_path, swept):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def norm(n): return nn.Sequential(nn.BatchNorm2d(n), nn.Dropout(.05))"
    )
    results = run_tiny_sweep(tmp_path, swept.sweep.settings.store, norms="mine:norm", **KEYS)
    (tmp_path / "mine.py").unlink()
    with pytest.raises(ModelError, match=r"sweep\.json contains Python code.*--trust-code"):
        export(results, tmp_path / "model")

    def get_settings():
        flags = torch.get_num_threads(), torch.backends.cudnn.benchmark
        return *flags, torch.tensor(1e-40).item() > 0, torch.get_rng_state().tolist()

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    before = get_settings()
    export(results, tmp_path / "model", trust_code=True)
    table = normsweep.evaluate(tmp_path / "model", swept.sweep.settings.store, trust_code=True)
    after = get_settings()
    torch.set_num_threads(threads)
    assert after == before and table.dsc.iloc[-1] > 0.5


@pytest.mark.gpu
def test_a_gpu_is_used_if_there_is_one_and_its_model_serves_without(swept, tmp_path):
    path, store = tmp_path / "model", swept.sweep.settings.store
    normsweep.export(swept.directory.path, path, row=ROWS[2])
    assert (
        read_model(path, trust_code=False).card.training["device"] == torch.cuda.get_device_name()
    )
    on_gpu, on_cpu = (normsweep.evaluate(path, store, gpus=n).dsc.iloc[-1] for n in (1, 0))
    assert on_gpu > 0.5 and on_gpu == pytest.approx(on_cpu, abs=0.02)


def corrupt_training(monkeypatch, seeds, corrupt):
    """Apply `corrupt` to the training runs with these seeds."""
    create_run = Trainer.create_run

    def create_corrupt_run(self, fold, seed, lr):
        training = create_run(self, fold, seed, lr)
        if seed in seeds:
            corrupt(training)
        return training

    monkeypatch.setattr(Trainer, "create_run", create_corrupt_run)


def remove_foreground(training):
    """Every sample is one background pixel near a corner, magnified to the whole canvas."""
    draw_samples = training.draw_samples

    def draw_corners(first_step, step_count):
        samples = draw_samples(first_step, step_count)
        samples[..., 1:5] = 0, 0, 0.9, 0.9
        return samples

    training.draw_samples = draw_corners


@pytest.mark.parametrize(
    ("row", "corrupt", "message"),
    [
        (ROWS[2], lambda t: t.state["head.weight"].fill_(torch.inf), "seed 0 diverged"),
        (ROWS[2], remove_foreground, "seed 0 collapsed"),
        (ROWS[4], lambda t: t.state["merge.0.4.running_mean"].fill_(1e9), "seed 0 collapsed"),
    ],
)
def test_a_collapsed_run_is_repeated_with_the_next_seed(
    swept, tmp_path, monkeypatch, caplog, row, corrupt, message
):
    corrupt_training(monkeypatch, {0}, corrupt)
    summary = export(swept, tmp_path / "model", row=row)
    assert summary.seed == 1 and summary.training_dsc > 0.5 and message in caplog.text


def test_a_run_that_lags_in_both_loss_and_dsc_counts_as_collapsed():
    expected = ReferenceScores(dscs=[0.85, 0.9], losses=[0.01, 0.02])
    assert expected.detect_collapse(0.7, 0.05) and expected.detect_collapse(0.44, 0.01)
    assert not expected.detect_collapse(0.8, 0.03) and not expected.detect_collapse(0.9, 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 7}, "from 1 to 6"),
        ({"rank": 0}, "from 1 to 6"),
        ({"rank": 1, "row": ROWS[0]}, "not both"),
        ({"row": {"norm": "BN"}}, r"matches 2 rows. Add bn_stats \(t"),
        ({"row": {"batch_size": 3}}, r"matches no row. The sweep has batch_size \(2\)"),
        ({"row": {"size": 2}}, "no column 'size'"),
        ({"row": "norm=BN test, batch=3"}, r"norm=BN test,batch_size=3 matches no row"),
        ({"row": "gn"}, "COLUMN=VALUE"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_a_row_that_is_not_one_is_rejected(swept, tmp_path, options, message):
    with pytest.raises(SweepError, match=message):
        export(swept, tmp_path / "model", **options)


@pytest.mark.slow
def test_a_train_section_is_named_as_in_the_tables(swept, tmp_path):
    file = write_sweep_file(tmp_path, swept.sweep.settings.store)
    sections = [{"steps": 60}, {"steps": 60, "shift": 0.1}, {"steps": 60, "scale": 0.1, "gamma": 1}]
    file.write_text(json.dumps(json.loads(file.read_text()) | KEYS | {"train": sections}))
    names = ["baseline", "shift 0.1", "scale 0.1, gamma 1"]
    assert normsweep.plan(file, cpus=1, gpus=0).train.tolist() == names
    directory = normsweep.run(file, cpus=1, gpus=0, quiet=True, runner=run_in_process)
    summary = export(
        Results.from_directory(directory), tmp_path / "model", row=f"train={names[2]},batch=2"
    )
    assert (summary["shift"], summary.scale, summary.gamma) == (0, 0.1, 1)


@pytest.mark.parametrize(
    ("row", "expected"),
    [("norm=BN test", "test"), ("norm=BN (running statistics)", "train"), ("norm=GN2", None)],
)
def test_a_norm_is_named_as_in_the_tables(swept, row, expected):
    _, chosen = select_row(swept, None, row, "dsc")
    assert (chosen.configuration.norm, chosen.bn_stats) == (row[5:7].lower(), expected)


def test_running_out_of_memory_is_explained(swept, model, tmp_path, monkeypatch):
    monkeypatch.setattr(UNet, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SweepError, match=r"Out of memory\. Lower"):
        export(swept, tmp_path / "other")
    with pytest.raises(SweepError, match="Out of memory on slices of"):
        normsweep.evaluate(model, swept.sweep.settings.store, gpus=0)


def test_an_unfinished_sweep_has_no_winner_but_its_finished_rows_can_be_named(copied, tmp_path):
    lost = copied.get_records(copied.sweep.configurations[0])[0]
    copied.directory.get_path("trials", lost.trial).unlink()
    for options in ({}, {"row": ROWS[0]}, {"rank": 6}):
        with pytest.raises(SweepError, match="unfinished"):
            export(copied, tmp_path / "model", **options)
    second = normsweep.rank(copied.directory.path).iloc[1]
    assert export(copied, tmp_path / "model", rank=2).sweep_dsc == second.dsc


def test_a_row_that_no_lr_could_train_is_rejected(swept, tmp_path):
    results = run_tiny_sweep(tmp_path, swept.sweep.settings.store, norms="none", lrs=1e30, **KEYS)
    with pytest.raises(SweepError, match="No LR could train none"):
        export(results, tmp_path / "model")


def test_a_changed_store_is_rejected_and_a_moved_one_can_be_named(copied, tmp_path):
    store = copied.sweep.settings.store
    moved = store.rename(tmp_path / "moved.h5")
    with pytest.raises(SweepError, match=r"no such store.*--store"):
        export(copied, tmp_path / "model")
    write_case_store(store, {"a": create_block_scan(0)})
    with pytest.raises(SweepError, match=r"Content hash mismatch.*--store"):
        export(copied, tmp_path / "model")
    assert export(copied, tmp_path / "model", store=moved).subjects == 4


def test_nothing_is_overwritten_without_overwrite_and_the_sweep_never(copied, tmp_path):
    (path := tmp_path / "model").write_text("mine")
    with pytest.raises(SweepError, match="--overwrite"):
        export(copied, path)
    assert path.read_text() == "mine"
    for target in (copied.sweep.settings.store, copied.directory.sweep_file, tmp_path, path / "a"):
        with pytest.raises(SweepError, match=r"belongs to the sweep|directory"):
            export(copied, target, overwrite=True)


def test_subjects_from_training_are_known_under_other_names_and_in_other_forms(model, tmp_path):
    renamed = save_volumes(tmp_path / "renamed", [0, 5], ["x", "y"])
    for options in ({}, {"unrelated_ids": True}):
        with pytest.raises(DataError, match=r"trained on 1 subject of .* \(x\)"):
            normsweep.evaluate(model, renamed, **options)
    assert set(normsweep.evaluate(model, renamed, skip_seen=True).subject.dropna()) == {"y"}

    for name, part in zip(("images", "labels"), create_subject(0), strict=True):
        save_scan(
            tmp_path / f"cut/{name}/z.mha", np.float32(part[1:3] * (7 if name == "labels" else 1))
        )
    cut = import_and_open(tmp_path / "cut", spacing=1.4, crop=18, size=16).path
    with pytest.raises(DataError, match="Use a store of other subjects"):
        normsweep.evaluate(model, cut, skip_seen=True)

    # Abara's image shows that these ids are the training store's, so Brandt is Brandt.
    related = save_volumes(tmp_path / "related", [0, 6, 7], ["Abara", "Brandt", "new"])
    table = normsweep.evaluate(model, related, skip_seen=True, unrelated_ids=True)
    assert set(table.subject.dropna()) == {"new"}


def test_a_store_without_a_holdout_has_nothing_to_score(swept, tmp_path):
    store = swept.sweep.settings.store
    export(run_tiny_sweep(tmp_path, store, **KEYS | {"holdout": []}), tmp_path / "model")
    with pytest.raises(DataError, match="trained on every subject"):
        normsweep.evaluate(tmp_path / "model", store, skip_seen=True, unrelated_ids=True)


@pytest.mark.slow
def test_the_commands_print_results_and_set_the_exit_status(swept, tmp_path, monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["normsweep", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    directory, store, path = swept.directory.path, swept.sweep.settings.store, tmp_path / "model"
    code, out, err = run_command("export", directory, path, "--row", "norm=gn, groups=2.0")
    assert (code, out) == (0, f"{path}\n") and "60/60 steps" in err and "Final loss" in err
    code, out, _ = run_command(
        "predict", path, directory.parent / "data/images", tmp_path / "m", "--stl"
    )
    assert code == 0 and sorted(out.split()) == sorted(map(str, (tmp_path / "m").iterdir()))
    assert len(out.split()) == 12
    rows = json.loads(run_command("evaluate", path, store, "--format", "json")[1])
    assert [row["level"] for row in rows] == ["case"] * 2 + ["subject"] * 2 + ["class", "all"]
    lines = list(
        csv.DictReader(io.StringIO(run_command("evaluate", path, store, "--format=csv")[1]))
    )
    assert [float(line["dsc"]) for line in lines] == [row["dsc"] for row in rows]
    assert f"{rows[-1]['dsc']:.3f}" in run_command("evaluate", path, store)[1]
    assert (
        run_command("export", directory, path)[0]
        == run_command("export", directory, "m", "--row=gn")[0]
        == 2
    )

    kept = path.read_bytes()
    corrupt_training(monkeypatch, {0, 1, 2}, remove_foreground)
    code, out, err = run_command("export", directory, path, "--overwrite")
    assert (code, out) == (1, "") and "--seed 3" in err and path.read_bytes() == kept


def test_an_adaptive_row_is_exported_without_all_listed_seeds(swept, tmp_path):
    keys = KEYS | {"search": "adaptive", "seeds": [0, 1, 2], "budget": {"trials": 4}}
    results = run_tiny_sweep(tmp_path, swept.sweep.settings.store, **keys)
    assert {trial.seed for trial in results.records} == {0, 1000}
    assert export(results, tmp_path / "model").training_dsc > 0.5
