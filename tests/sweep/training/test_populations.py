"""Selecting and sizing an engine, and running a job in it.

Eager engines with several slots replace a GPU, since only the logic is under test.
"""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from tiny import get_outcomes, run_tiny_sweep, write_sweep_file

from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.config.spec import Trial
from normsweep.datasets import Store
from normsweep.models.engine import Engine
from normsweep.resources.estimates import OUT_OF_MEMORY, ResourceRequest
from normsweep.storage.jobs import Job, TrialRequest
from normsweep.storage.records import INTERVAL_COUNT
from normsweep.training import engine_selection, engine_variants, job_runner
from normsweep.training.engine_selection import (
    EngineChoice,
    EngineSelector,
    StepMeasurement,
    find_best_slot_count,
)
from normsweep.training.engine_variants import EngineVerifier, create_engine
from normsweep.training.worker import Worker
from normsweep.utils.errors import SweepError


class SerialEngine(Engine):
    """One eager network for each slot, so that its bits are those of a trial trained alone."""

    def __init__(self, engines):
        super().__init__(engines[0].spec, [engine.slots[0] for engine in engines])
        self.engines = engines

    def train_segments(self, segments):
        return torch.cat(
            [self.engines[s].train_segments({0: segment}) for s, segment in segments.items()], 1
        )


def create_worker(directory, store, **keys):
    sweep = resolve_sweep(
        read_settings(write_sweep_file(directory, store, **keys)), Store(store), "fp32"
    )
    return Worker(sweep, store, ResourceRequest(1, 0))


def run_population(worker, max_slots, interval_count=INTERVAL_COUNT):
    """All trials of the sweep as one job. Returns the updates, and each engine's slot count."""
    sweep, slot_counts = worker.sweep, []
    selector = worker.get_selector(sweep.configurations[0])
    selector.uses_grouped_network, selector.choice = False, EngineChoice("eager", max_slots)

    def create_serial_engine(trainer, variant, slot_count):
        slot_counts.append(slot_count)
        return SerialEngine([create_engine(trainer, variant, 1) for _ in range(slot_count)])

    requests = [
        TrialRequest(Trial(configuration.key, lr, fold, 0), interval_count)
        for configuration in sweep.configurations
        for lr in configuration.lrs
        for fold in sweep.fold_numbers
    ]
    with mock.patch.object(engine_selection, "create_engine", create_serial_engine):
        updates = list(worker.run_job(Job(tuple(requests)), lambda _: None))
    return [update for batch in updates for update in batch], slot_counts


def get_records(updates):
    ignored = {"seconds", "training_seconds", "sweep_seconds", "shared"}
    return {u.trial: u.record.model_dump(exclude=ignored) for u in updates if u.record}


def get_serial_records(directory, store, **keys):
    records = get_outcomes(run_tiny_sweep(directory, store, **keys))
    return {t: {k: v for k, v in record.items() if k != "shared"} for t, record in records.items()}


@pytest.mark.slow
def test_members_with_their_own_schedules_refill_the_slots_and_equal_serial_trials(
    tmp_path, phantoms
):
    keys = {"norms": "bn", "lrs": [1e30, 0.1], "train": {"steps": [9, 25], "shift": [0, 0.1]}}
    updates, slot_counts = run_population(create_worker(tmp_path, phantoms, **keys), max_slots=5)
    records = get_records(updates)
    assert slot_counts == [5] and len(records) == 24
    assert {record["status"] for record in records.values()} == {"diverged", "done"}
    assert records == get_serial_records(tmp_path, phantoms, **keys)


def test_a_member_pauses_at_its_rung_with_a_checkpoint(tmp_path, phantoms):
    worker = create_worker(tmp_path, phantoms, norms="bn", train={"steps": 32})
    updates = [
        update
        for update in run_population(worker, max_slots=2, interval_count=4)[0]
        if update.record
    ]
    summaries = [(u.record.status, u.record.steps, len(u.record.running_losses)) for u in updates]
    assert summaries == [("stopped", 8, 2)] * 3 and all(update.checkpoint for update in updates)


@pytest.mark.slow
def test_out_of_memory_halves_the_population_and_changes_no_result(tmp_path, phantoms, monkeypatch):
    keys = {
        "lrs": [0.1, 0.2, 0.3],
        "train": {"steps": 45},
        "resources": {"checkpoint_seconds": 1e-9},
    }
    train_segments, step_counts = SerialEngine.train_segments, []

    def train_in_limited_memory(engine, segments):
        if len(engine.slots) > 2 and step_counts:
            raise torch.OutOfMemoryError
        step_counts.extend(len(segment.lrs) for segment in segments.values())
        return train_segments(engine, segments)

    monkeypatch.setattr(SerialEngine, "train_segments", train_in_limited_memory)
    updates, slot_counts = run_population(create_worker(tmp_path, phantoms, **keys), max_slots=9)
    assert slot_counts == [9, 3, 1]
    assert sum(step_counts) == 9 * 45  # no step before the checkpoints was repeated
    assert get_records(updates) == get_serial_records(tmp_path, phantoms, **keys)


def test_out_of_memory_with_one_member_fails_the_trials(tmp_path, phantoms, monkeypatch):
    monkeypatch.setattr(SerialEngine, "train_segments", lambda *_: torch.empty(2**50))
    updates, slot_counts = run_population(create_worker(tmp_path, phantoms), max_slots=9)
    assert slot_counts == [3, 1] and [u.record.error for u in updates] == [OUT_OF_MEMORY] * 3


def test_progress_is_reported_between_records(tmp_path, phantoms, monkeypatch):
    monkeypatch.setattr(job_runner, "_PROGRESS_SECONDS", 0)
    updates, _ = run_population(create_worker(tmp_path, phantoms, train={"steps": 50}), max_slots=3)
    assert [u.progress for u in updates if u.trial.fold == 1] == [0, 0.4, 0.8, None]
    *progress, final = (update for update in updates if update.trial.fold == 1)
    losses = np.load(io.BytesIO(final.details))["losses"]
    assert [u.loss for u in progress] == pytest.approx(
        [None, losses[:20].mean(), losses[20:40].mean()]
    )


@pytest.mark.parametrize(
    ("fixed_seconds", "memory_slots", "max_slots", "expected"),
    [(100, 1000, 15, 15), (100, 8, 64, 6), (0.1, 1000, 64, 4), (0, 1000, 64, 1), (100, 1, 64, 1)],
)
def test_slots_double_while_they_fit_and_get_faster(
    fixed_seconds, memory_slots, max_slots, expected
):
    def measure_step(slot_count):
        assert slot_count <= memory_slots
        return fixed_seconds + slot_count, slot_count / memory_slots

    assert find_best_slot_count(measure_step, max_slots).slot_count == expected


def test_slots_stop_doubling_before_a_count_that_fails():
    def measure_step(slot_count):
        if slot_count > 4:
            raise torch.OutOfMemoryError
        return 1, 0.01

    assert find_best_slot_count(measure_step, 64) == (0.25, 4)


def create_selector(directory, store, monkeypatch, inject_error=None, triton_seconds=1, **keys):
    """Every variant is the eager engine. `inject_error` is applied to the one named triton."""
    worker = create_worker(directory, store, **keys)
    selector = EngineSelector(worker.create_trainer(worker.sweep.configurations[0]))
    selector.uses_grouped_network = False

    def create_variant(trainer, variant, slot_count, precision=None):
        engine = create_engine(trainer, "eager", slot_count, precision)
        if variant == "triton" and inject_error:
            inject_error(engine)
        return engine

    def measure_throughput(verifier, variant, max_slots):
        return StepMeasurement({"triton": triton_seconds, "captured": 2}[variant], max_slots)

    for module in (engine_selection, engine_variants):
        monkeypatch.setattr(module, "create_engine", create_variant)
    monkeypatch.setattr(engine_selection, "measure_throughput", measure_throughput)
    return selector


def negate_one_gradient(engine):
    engine.learner.parameters["down.0.1.weight"].register_hook(torch.neg)


def raise_compiler_error(engine):
    raise FileNotFoundError("gcc")


@pytest.mark.parametrize(
    ("inject_error", "triton_seconds", "expected", "note"),
    [
        (None, 1, "triton", ""),
        (None, 3, "torch", ""),
        (negate_one_gradient, 1, "torch", "down.0.1.weight differs from the eager step"),
        (raise_compiler_error, 1, "torch", "without the triton step: FileNotFoundError: gcc"),
    ],
)
def test_auto_takes_an_engine_only_if_it_is_correct_and_faster(
    tmp_path, phantoms, monkeypatch, inject_error, triton_seconds, expected, note
):
    selector = create_selector(tmp_path, phantoms, monkeypatch, inject_error, triton_seconds)
    selector.get_engine(3)
    fields = selector.describe_engine()
    assert fields["engine"] == expected and ("note" in fields) == bool(note)
    assert note in fields.get("note", "")


def test_a_requested_triton_engine_that_is_wrong_is_an_error(tmp_path, phantoms, monkeypatch):
    keys = {"resources": {"engine": "triton"}}
    selector = create_selector(tmp_path, phantoms, monkeypatch, negate_one_gradient, **keys)
    with pytest.raises(SweepError, match=r"resources\.engine=triton cannot be used: .* differs"):
        selector.get_engine(3)


def test_gpus_per_trial_limits_the_population(tmp_path, phantoms, monkeypatch):
    selector = create_selector(tmp_path, phantoms, monkeypatch, resources={"gpus_per_trial": 0.25})
    assert [len(selector.get_engine(count).slots) for count in (3, 8, 9)] == [3, 4, 3]


def test_the_check_uses_a_smaller_batch_if_memory_runs_out(tmp_path, phantoms, monkeypatch):
    batch_sizes = []

    def limit_memory(engine):
        batch_sizes.append(engine.spec.batch_size)
        if engine.spec.batch_size > 2:
            raise torch.OutOfMemoryError

    selector = create_selector(tmp_path, phantoms, monkeypatch, limit_memory, batch_sizes=8)
    assert EngineVerifier(selector.trainer).find_mismatch("triton") is None
    assert batch_sizes == [8, 4, 2]
