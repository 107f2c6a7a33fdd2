import itertools

import numpy as np
import pytest
import torch
from tiny import (
    assert_bf16_is_within_seed_noise,
    get_outcomes,
    run_tiny_sweep,
    write_case_store,
    write_sweep_file,
)

import normsweep
from normsweep import TrialsFailed
from normsweep.analysis.results import Results
from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.datasets import Store
from normsweep.datasets.batches import SliceDataset
from normsweep.datasets.geometry import Preprocessing
from normsweep.models import torch_engines
from normsweep.models.learner import Learner
from normsweep.models.optimizers import Sgd
from normsweep.models.training import train_population
from normsweep.resources.estimates import ResourceRequest
from normsweep.scheduling.scheduler import Scheduler
from normsweep.storage.sweep_directory import SweepDirectory
from normsweep.training.engine_selection import EngineSelector
from normsweep.training.trainer import Trainer
from normsweep.training.worker import Worker


def create_trainers(tmp_path, store, device="cpu", **keys):
    sweep = resolve_sweep(
        read_settings(write_sweep_file(tmp_path, store, **keys)), Store(store), "fp32"
    )
    slices = SliceDataset(
        Store(store), "percentile", sweep.configurations[0].canvas, torch.device(device)
    )
    return [Trainer(sweep, configuration, slices) for configuration in sweep.configurations]


def test_a_training_reads_no_slice_of_a_test_or_holdout_subject(tmp_path, phantoms, monkeypatch):
    read_batch, seen = SliceDataset.read_batch, []
    monkeypatch.setattr(
        SliceDataset,
        "read_batch",
        lambda self, indices, *options: seen.extend(indices) or read_batch(self, indices, *options),
    )
    keys = {"norms": "bn", "holdout": "synthetic-02", "seeds": [0, 1]}
    (trainer,) = create_trainers(tmp_path, phantoms, **keys)
    subjects = Store(phantoms).catalog.subject_ids
    assert trainer.sweep.get_folds(0) != trainer.sweep.get_folds(1)
    for seed in (0, 1):
        for fold, test_subjects in enumerate(trainer.sweep.get_folds(seed), 1):
            seen.clear()
            training = trainer.create_run(fold, seed, 0.1)
            train_population(EngineSelector(trainer).get_engine(1), [training])
            trainer.compute_running_loss(fold, training.state, seed)
            expected = {*subjects} - {*test_subjects, "synthetic-02"}
            assert {subjects[index // 4] for index in seen} == expected


def test_fold_and_seed_alone_fix_the_initial_weights_and_the_order(tmp_path, phantoms):
    def get_initial_state(trainer, fold, seed):
        training = trainer.create_run(fold, seed, 0.1)
        samples = np.concatenate(training.draw_samples(0, 4))[:4]
        return training.state["head.weight"], torch.from_numpy(samples)

    first, *others = create_trainers(
        tmp_path, phantoms, norms=["none", "bn", "in"], batch_sizes=[1, 4], seeds=[0, 1]
    )
    for other in others:
        torch.testing.assert_close(
            get_initial_state(other, 1, 0), get_initial_state(first, 1, 0), atol=0, rtol=0
        )
    for fold, seed in [(2, 0), (1, 1)]:
        assert not any(
            map(torch.equal, get_initial_state(first, fold, seed), get_initial_state(first, 1, 0))
        )


@pytest.mark.parametrize("norm", ["none", "bn", "in"])
def test_a_step_reads_nothing_back_from_the_device(tmp_path, phantoms, norm, monkeypatch):
    """The meta device holds no values, so any attempt would raise."""
    updates = []  # the one kernel that the meta device lacks
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *_, lr, **__: updates.append(lr))
    train = {"dice_weight": 1, "gamma": 0.2, "shift": 0.1}
    (trainer,) = create_trainers(tmp_path, phantoms, "meta", norms=norm, train=train)
    trainer.slices.make_resident()
    segment = trainer.create_run(1, 0, 0.1).get_next_segment(1)
    losses = EngineSelector(trainer).get_engine(1).train_segments({0: segment})
    assert updates[0].is_meta  # a float would be frozen into a CUDA graph
    with pytest.raises(NotImplementedError):
        losses.tolist()


@pytest.mark.slow
def test_a_result_does_not_depend_on_what_else_ran(tmp_path, phantoms):
    keys = {"norms": ["bn", "gn"], "groups": 2, "batch_sizes": [1, 4], "train": {"epochs": 1}}
    with_others = run_tiny_sweep(tmp_path, phantoms, lrs=[1e20, 0.1], seeds=[1, 0], **keys)
    alone = get_outcomes(run_tiny_sweep(tmp_path, phantoms, "alone", **keys))
    assert len(alone) == 12 and alone.items() <= get_outcomes(with_others).items()
    # Again with only one of a network's three members pending.
    for trial in alone:
        if trial.fold == 2:
            SweepDirectory(tmp_path / "alone").get_path("trials", trial).unlink()
    assert get_outcomes(run_tiny_sweep(tmp_path, phantoms, "alone", **keys)) == alone


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4])
def test_a_trial_resumed_from_a_checkpoint_equals_the_uninterrupted_one(
    tmp_path, phantoms, size, monkeypatch
):
    keys = {"norms": "bn", "batch_sizes": size, "train": {"steps": 18}}
    uninterrupted = run_tiny_sweep(
        tmp_path, phantoms, resources={"checkpoint_seconds": 1e-9}, **keys
    )
    monkeypatch.setattr(torch_engines, "_SAMPLED_PIXELS", 1)  # a checkpoint after every step
    directory = SweepDirectory(tmp_path / "interrupted")
    directory.path.mkdir()
    directory.write_sweep(uninterrupted.sweep)
    restart_count = 0
    while job := (scheduler := Scheduler(directory)).start_next_job():
        job_updates = Worker(uninterrupted.sweep, phantoms, ResourceRequest(1, 0)).run_job(
            job, directory.read_checkpoint
        )
        for updates in itertools.islice(job_updates, 11):
            scheduler.accept_updates(updates)
        restart_count += 1
    assert restart_count > 3 and not any((directory.path / "checkpoints").iterdir())
    assert get_outcomes(Results.from_directory(directory.path)) == get_outcomes(uninterrupted)
    assert get_outcomes(
        run_tiny_sweep(tmp_path, phantoms, "no checkpoints", **keys)
    ) == get_outcomes(uninterrupted)


@pytest.mark.parametrize("segment_pixels", [1, 2**17])
def test_a_nan_loss_ends_a_trial_at_once_with_a_score_of_zero(
    tmp_path, phantoms, monkeypatch, segment_pixels
):
    monkeypatch.setattr(torch_engines, "_SAMPLED_PIXELS", segment_pixels)
    results = run_tiny_sweep(tmp_path, phantoms, norms="none", lrs=1e20)
    for trial, record in results.records.items():
        losses = np.load(results.directory.get_path("details", trial))["losses"]
        assert (record.status, record.steps, record.get_scores(None).get_mean()) == (
            "diverged",
            len(losses),
            0,
        )
        assert np.isfinite(losses).tolist() == [True] * (record.steps - 1) + [False]
    assert len(results.records) == 3


@pytest.mark.slow
def test_a_dead_trial_scores_what_it_would_have_at_the_end(tmp_path, phantoms, monkeypatch):
    keys = {"norms": "ln", "lrs": 5, "batch_sizes": 1, "train": {"steps": 400}}
    early = run_tiny_sweep(tmp_path, phantoms, **keys).records
    monkeypatch.setattr(Sgd, "find_stalled_slots", lambda *_: [])
    late = run_tiny_sweep(tmp_path, phantoms, "late", **keys).records
    dead = [trial for trial, record in early.items() if record.status == "dead"]
    assert dead and all(early[t].steps < late[t].steps == 400 for t in dead)
    assert all(early[trial].scores == late[trial].scores for trial in early)


def test_running_out_of_memory_fails_with_a_hint_and_is_retried(tmp_path, phantoms, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "train_step", lambda *_: torch.empty(2**50))
        with pytest.raises(
            TrialsFailed, match=r"3 trials failed\. Out of memory\. Lower the batch"
        ):
            run_tiny_sweep(tmp_path, phantoms)
    table = normsweep.trials(tmp_path / "out")
    assert table.status.tolist() == ["failed"] * 3 and table.dsc.isna().all()
    assert normsweep.rank(tmp_path / "out").dsc.isna().all()
    assert [r.status for r in run_tiny_sweep(tmp_path, phantoms).records.values()] == ["done"] * 3


def test_scores_are_monais_at_the_original_resolution(tmp_path, monai):
    """Uneven sizes, two channels, two classes, two cases a subject, cropped and resized."""
    random, cases = np.random.default_rng(0), {}
    for index in range(8):
        mask = np.zeros((3, 37 + index, 30), int)
        mask[:, 10 : 20 + index, 4:14], mask[:, 12:28, 17:27] = 205, 850
        image = np.stack([mask == 205, mask == 850], 1) + random.normal(
            0, 0.2, (3, 2, *mask.shape[1:])
        )
        cases[f"s{index // 2}/{index}"] = image.astype("f4"), mask
    path = write_case_store(tmp_path / "s.h5", cases, Preprocessing(crop=36, size=15))
    results, store = (
        run_tiny_sweep(tmp_path, path, folds=2, lrs=0.3, train={"steps": 200}),
        Store(path),
    )
    for trial, record in results.records.items():
        expected = {}
        for name, cropped in np.load(results.directory.get_path("predictions", trial)).items():
            case = store.catalog.cases[int(name.removeprefix("all/"))]
            truth, predicted = cases[case.id][1], np.zeros((3, *case.original_shape))
            case.window.crop_array(predicted)[:] = cropped
            pair = [predicted == 1, predicted == 2], [truth == 205, truth == 850]
            dice = monai.metrics.compute_dice(*(torch.tensor(np.array([masks])) for masks in pair))
            expected.setdefault(case.subject, []).append(dice.mean().item())
        scores = record.get_scores(None)
        assert scores.subjects == results.sweep.get_folds(trial.seed)[trial.fold - 1]
        assert scores.metrics["dsc"] == pytest.approx(
            [np.mean(expected[s]) for s in scores.subjects]
        )
        assert scores.get_mean() > 0.8


@pytest.mark.slow
def test_bf16_scores_within_the_seed_noise_of_fp32(tmp_path):
    assert_bf16_is_within_seed_noise(tmp_path, gpus=0)
