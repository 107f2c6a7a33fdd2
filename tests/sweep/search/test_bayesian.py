import math

import numpy as np
import optuna
import pytest
from landscape import (
    create_convex_trainer,
    create_landscape_sweep,
    create_record,
    get_completed_lrs,
    run_search,
)
from tiny import run_tiny_sweep

import normsweep
from normsweep.analysis.selection import select_lr
from normsweep.search.trial_history import TrialHistory


def test_optuna_finds_an_lr_between_the_grid_points_within_the_grids_budget():
    sweep = create_landscape_sweep(search="optuna")
    history = run_search(sweep, create_convex_trainer(0.22))
    assert list(history.tried_lrs)[:6] == list(sweep.configurations[0].listed_lrs)
    assert abs(math.log(history.get_best_lr(get_completed_lrs(history), None) / 0.22)) < 0.3
    assert sum(r.steps for r in history.records.values() if r.seed == 0) <= 6 * 3 * 1600
    assert any(
        r.status == "stopped"
        for r in history.records.values()
        if r.lr not in sweep.configurations[0].listed_lrs
    )


def test_the_score_comes_from_runs_that_chose_no_lr():
    def simulate_trial(trial, interval_count):
        if trial.seed == 0:
            return create_convex_trainer(0.22)(trial, interval_count)
        return create_record(trial, 0.5)

    sweep = create_landscape_sweep(search="optuna", optuna={"budget": 3})
    history = run_search(sweep, simulate_trial)
    best_lr = history.get_best_lr(get_completed_lrs(history), None)
    configuration = history.configuration.model_copy(update={"lrs": tuple(history.tried_lrs)})
    selection = select_lr(TrialHistory(sweep, configuration, history.records), None)
    assert [(t.lr, t.seed) for t in history.records if t.seed] == [(best_lr, 1000)] * 3
    assert (selection.best_lr, selection.get_run_scores().mean()) == (best_lr, 0.5)


def test_optuna_resumes_to_the_same_result_in_any_order():
    sweep = create_landscape_sweep(search="optuna", optuna={"budget": 4, "low": 0.01, "high": 2})
    uninterrupted = run_search(sweep, create_convex_trainer(0.22))
    half = dict(list(uninterrupted.records.items())[: len(uninterrupted.records) // 2])
    assert (
        run_search(sweep, create_convex_trainer(0.22), half, order=7).records
        == uninterrupted.records
    )
    assert min(uninterrupted.tried_lrs) >= 0.01 and max(uninterrupted.tried_lrs) <= 2


@pytest.mark.slow
def test_a_real_sweep_writes_a_study_and_scores_its_best_lr_on_a_new_seed(tmp_path, phantoms):
    keys = {
        "search": "optuna",
        "lrs": [0.01, 0.3],
        "optuna": {"budget": 3.5},
        "train": {"steps": 32},
    }
    results = run_tiny_sweep(tmp_path, phantoms, "what? 100%", **keys)
    (configuration,) = results.sweep.configurations
    (tmp_path / "copy.db").write_bytes((results.directory.path / "optuna.db").read_bytes())
    study = optuna.load_study(study_name="IN, batch 2", storage=f"sqlite:///{tmp_path}/copy.db")
    assert [t.params["lr"] for t in study.trials] == list(configuration.lrs) != keys["lrs"]
    table = normsweep.rank(results.directory.path)
    assert study.best_value == pytest.approx(table.dsc_at_best_lr[0])
    held_out = [record for trial, record in results.records.items() if trial.seed == 1000]
    assert [record.lr for record in held_out] == [study.best_params["lr"]] * 3
    dscs = [dsc for record in held_out for dsc in record.get_scores(None).metrics["dsc"]]
    assert table.dsc[0] == pytest.approx(np.mean(dscs))
    assert not any("biased upward" in note for note in table.attrs["notes"])
    for path in results.directory.path.glob("trials/*_seed1000.json"):
        path.unlink()
    notes = normsweep.rank(results.directory.path).attrs["notes"]
    assert any("biased upward" in note for note in notes)
