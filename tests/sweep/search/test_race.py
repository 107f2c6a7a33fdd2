import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from landscape import (
    create_convex_trainer,
    create_landscape_sweep,
    create_record,
    get_completed_lrs,
    run_search,
)
from tiny import get_outcomes, run_tiny_sweep

import normsweep
from normsweep.analysis.results import Results
from normsweep.resources.estimates import ResourceRequest
from normsweep.scheduling.scheduler import Scheduler
from normsweep.search.race import Race
from normsweep.storage.records import INTERVAL_COUNT
from normsweep.storage.sweep_directory import SweepDirectory
from normsweep.training.worker import Worker


def test_only_a_clearly_best_lr_trains_in_full_on_all_seeds():
    history = run_search(
        create_landscape_sweep(search="race", seeds=[5, 6]), create_convex_trainer(0.1, steepness=9)
    )
    assert get_completed_lrs(history) == [0.1]
    stopped = [r for r in history.records.values() if r.lr != 0.1]
    assert {(r.status, r.seed) for r in stopped} == {("stopped", 5)} and len(stopped) == 15


def test_lrs_with_similar_losses_are_both_promoted():
    assert get_completed_lrs(
        run_search(
            create_landscape_sweep(search="race"), create_convex_trainer(0.0707, steepness=9)
        )
    ) == [0.05, 0.1]


@pytest.mark.parametrize(
    ("steps", "interval_count"), [(400, 2), (399, 4), (100, 8), (99, INTERVAL_COUNT)]
)
def test_no_lr_is_stopped_before_its_fiftieth_step(steps, interval_count):
    sweep = create_landscape_sweep(search="race")
    short = sweep.configurations[0].model_copy(update={"steps": (steps,) * 3})
    history = run_search(
        sweep.model_copy(update={"configurations": (short,)}),
        create_convex_trainer(0.1, steepness=9),
    )
    assert min(len(record.losses) for record in history.records.values()) == interval_count


def test_bn_promotes_an_lr_for_its_running_statistics():
    def simulate_trial(trial, interval_count):
        running = (1.0, 0.8) if trial.lr == 0.01 else (9.0, 0.1)
        return create_record(
            trial,
            0.9,
            loss=1 if trial.lr == 1.0 else 9,
            interval_count=interval_count,
            running=running,
        )

    assert get_completed_lrs(
        run_search(create_landscape_sweep("bn", search="race"), simulate_trial)
    ) == [
        0.01,
        1.0,
    ]
    assert get_completed_lrs(
        run_search(create_landscape_sweep("in", search="race"), simulate_trial)
    ) == [1.0]


def test_the_second_lr_is_promoted_if_the_best_diverges_late():
    def simulate_trial(trial, interval_count):
        late = 12 if (trial.lr, trial.fold) == (0.1, 2) else None
        return create_record(
            trial,
            0.9,
            loss={0.1: 1, 0.05: 9}.get(trial.lr, 20),
            interval_count=interval_count,
            diverges_at=late,
        )

    assert get_completed_lrs(run_search(create_landscape_sweep(search="race"), simulate_trial)) == [
        0.05,
        0.1,
    ]


def test_adding_an_lr_reopens_the_race():
    first = run_search(
        create_landscape_sweep(search="race", lrs=[0.01, 0.1]), create_convex_trainer(1.0, 9)
    )
    second = run_search(
        create_landscape_sweep(search="race", lrs=[0.01, 0.1, 1.0]),
        create_convex_trainer(1.0, 9),
        first.records,
    )
    assert (get_completed_lrs(first), get_completed_lrs(second)) == ([0.1], [0.1, 1.0])
    assert first.records.items() < second.records.items()


@given(st.integers(0, 10**6), st.sampled_from(["in", "bn"]))
def test_decisions_depend_neither_on_order_nor_on_what_else_has_run(seed, norm):
    def simulate_trial(trial, interval_count):
        generator = random.Random(f"{seed}{trial}")
        return create_record(
            trial,
            generator.random(),
            loss=generator.uniform(1, 2),
            interval_count=interval_count,
            diverges_at=generator.choice([None] * 12 + [0, 3, 12]),
            running=(generator.random(), 0.5),
        )

    race = create_landscape_sweep(norm, search="race", seeds=[0, 1])
    grid = run_search(create_landscape_sweep(norm, seeds=[0, 1]), simulate_trial)
    first, second = (
        run_search(race, simulate_trial, order=1),
        run_search(race, simulate_trial, order=2),
    )
    assert first.records == second.records and get_completed_lrs(first)
    lrs = race.configurations[0].listed_lrs
    assert Race(first).evaluate_lrs(lrs) == Race(grid).evaluate_lrs(lrs)


@pytest.mark.parametrize("mode", ["grid", "race"])
@pytest.mark.parametrize(
    ("best", "limit", "added"),
    [(0.1, 3, []), (0.003, 3, [0.0033, 0.0011]), (1e-9, 2, [0.0033, 0.0011]), (3.0, 3, [3.0, 9.0])],
)
def test_widening_continues_until_the_best_lr_is_inside_or_the_limit_is_reached(
    mode, best, limit, added
):
    history = run_search(
        create_landscape_sweep(search=mode, lrs=[0.01, 0.1, 1.0], widen=limit),
        create_convex_trainer(best),
    )
    assert list(history.tried_lrs)[3:] == added


REAL = {"norms": "bn", "lrs": [1e-4, 1e-3, 0.1, 1e20], "batch_sizes": 1, "train": {"steps": 112}}


@pytest.mark.slow
def test_a_real_race_equals_the_grid_for_promoted_lrs_and_resumes_as_a_grid(tmp_path, phantoms):
    grid = get_outcomes(run_tiny_sweep(tmp_path, phantoms, "grid", **REAL))
    raced = run_tiny_sweep(tmp_path, phantoms, search="race", **REAL)
    assert {r.status for r in raced.records.values()} >= {"done", "stopped"}
    for trial, actual in get_outcomes(raced).items():
        if actual["status"] == "stopped":
            assert (
                actual["losses"] == grid[trial]["losses"][: actual["steps"] * INTERVAL_COUNT // 112]
            )
        else:
            assert actual == grid[trial]
    assert normsweep.rank(raced.directory.path).dsc_optimistic.isna().all()
    assert not any((raced.directory.path / "checkpoints").iterdir())
    switched = run_tiny_sweep(tmp_path, phantoms, **REAL)
    assert get_outcomes(switched) == grid
    assert all(switched.records[t] == r for t, r in raced.records.items() if r.is_finished)


@pytest.mark.slow
def test_a_race_killed_repeatedly_without_checkpoints_has_the_same_records(tmp_path, phantoms):
    uninterrupted = run_tiny_sweep(tmp_path, phantoms, search="race", **REAL)
    keys = {"search": "race", "resources": {"checkpoint_gb": 0}}
    directory = SweepDirectory(tmp_path / "killed")
    directory.path.mkdir()
    settings = uninterrupted.sweep.settings.model_validate(
        dict(uninterrupted.sweep.settings) | keys
    )
    directory.write_sweep(uninterrupted.sweep.model_copy(update={"settings": settings}))
    while job := (scheduler := Scheduler(directory)).start_next_job():
        updates = Worker(uninterrupted.sweep, phantoms, ResourceRequest(1, 0)).run_job(
            job, directory.read_checkpoint
        )
        # Killed after its first record. On a slow machine, progress reports precede that.
        scheduler.accept_updates(next(batch for batch in updates if batch[0].record))
        assert not list(directory.path.glob("checkpoints/*"))
    assert get_outcomes(Results.from_directory(directory.path)) == get_outcomes(uninterrupted)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_race_of_fewer_steps_than_rungs_has_a_best_lr(tmp_path, phantoms, steps):
    results = run_tiny_sweep(
        tmp_path, phantoms, search="race", **REAL | {"train": {"steps": steps}}
    )
    assert normsweep.rank(results.directory.path).dsc.notna().all()
