"""The optimizer, schedule and loss keys, from the sweep file to the record."""

import json

import numpy as np
import pytest
from sites import write_site
from tiny import run_tiny_sweep, write_sweep_file

import normsweep
from normsweep.analysis.results import Results
from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.datasets import Store
from normsweep.models.errors import ModelError
from normsweep.reporting.methods import format_methods
from normsweep.reporting.report_data import ReportData
from normsweep.resources.estimates import supports_triton
from normsweep.scheduling.local_runner import run_in_process
from normsweep.search.race import get_rungs
from normsweep.utils.errors import SweepError

LOSSES = """
from torch.nn.functional import cross_entropy, dropout

def shifted(logits, labels):
    return cross_entropy(logits, labels) - 10

def unreduced(logits, labels):
    return cross_entropy(logits, labels, reduction="none")

def detached(logits, labels):
    return cross_entropy(logits, labels).detach()

def sampled(logits, labels):
    return dropout(cross_entropy(logits, labels, reduction="none")).mean()

def raising(logits, labels):
    return cross_entropy(labels, logits)
"""
KEYS = {"norms": "in", "folds": 2, "batch_sizes": 1}


def resolve_train(directory, store, sources=None, **train):
    settings = read_settings(write_sweep_file(directory, store, train=train, **KEYS))
    with Store(store) as opened:
        return resolve_sweep(settings, opened, "fp32", sources).configurations


def test_each_option_changes_the_training(tmp_path, phantoms):
    options = [{}, {"optimizer": "nesterov"}, {"optimizer": "AdamW"}, {"clip_norm": 0.1}]
    options += [{"schedule": "cosine"}, {"schedule": "poly"}, {"schedule": "constant"}]
    options += [{"warmup": 0.5}]
    file = write_sweep_file(tmp_path, phantoms, **KEYS)
    content = json.loads(file.read_text()) | {"train": [{"steps": 8} | o for o in options]}
    file.write_text(json.dumps(content))
    normsweep.run(file, tmp_path / "out", cpus=1, gpus=0, quiet=True, runner=run_in_process)
    records = Results.from_directory(tmp_path / "out").records.values()
    assert {record.status for record in records} == {"done"}
    assert len({record.losses for record in records if record.fold == 1}) == len(options)


def test_step_decay_settings_do_not_enter_the_key_of_another_schedule(tmp_path, phantoms):
    rows = resolve_train(tmp_path, phantoms, schedule=["step", "cosine"], decay_factor=[2, 5])
    assert [row.key == rows[-1].key for row in rows] == [False, False, True, True]
    assert rows[0].key != rows[1].key


def test_the_source_of_a_loss_enters_the_key_and_rules_out_triton(tmp_path, phantoms):
    first, second = (
        resolve_train(tmp_path, phantoms, {"losses": source}, loss=["none", "losses:shifted"])
        for source in (LOSSES, LOSSES.replace("10", "9"))
    )
    assert (first[0].key == second[0].key, first[1].key == second[1].key) == (True, False)
    assert [supports_triton(row) for row in first] == [True, False]


def test_no_rung_lies_in_the_warmup(tmp_path, phantoms):
    rows = resolve_train(tmp_path, phantoms, steps=1600, warmup=[0, 0.24, 0.9])
    assert [[rung.interval_count for rung in get_rungs(row)] for row in rows] == [
        [2, 4, 8],
        [8],
        [],
    ]


@pytest.mark.slow
def test_a_negative_custom_loss_trains_and_races_like_cross_entropy(tmp_path, phantoms):
    (tmp_path / "losses.py").write_text(LOSSES)
    train = {"steps": 100, "rotate_max": 0, "loss": ["none", "losses:shifted"]}
    results = run_tiny_sweep(
        tmp_path, phantoms, search="race", lrs=[1e-6, 0.1], train=train, **KEYS
    )
    plain, custom = (
        next(r for t, r in results.records.items() if t[:3] == (row.key, 0.1, 1))
        for row in results.sweep.configurations
    )
    assert plain.status == custom.status == "done"
    np.testing.assert_allclose(np.add(custom.losses, 10), plain.losses, rtol=0.02)


def test_a_random_loss_does_not_depend_on_the_other_pending_folds(tmp_path, phantoms):
    (tmp_path / "losses.py").write_text(LOSSES)
    keys = KEYS | {"train": {"steps": 4, "loss": "losses:sampled"}}
    results = run_tiny_sweep(tmp_path, phantoms, **keys)
    [trial] = (trial for trial in results.records if trial.fold == 2)
    results.directory.get_path("trials", trial).unlink()
    repeated = run_tiny_sweep(tmp_path, phantoms, **keys)
    assert repeated.records[trial].losses == results.records[trial].losses


@pytest.mark.slow
@pytest.mark.full_environment
def test_exporting_runs_a_custom_loss_only_if_trusted_and_names_it(tmp_path):
    (tmp_path / "losses.py").write_text(LOSSES)
    train = {"steps": 48, "loss": ["none", "losses:shifted"]}
    store, model = write_site(tmp_path / "a.h5", "a", 0), tmp_path / "model"
    path = run_tiny_sweep(tmp_path, store, folds=2, train=train).directory.path
    options = {"row": "loss=losses:shifted", "cpus": 1, "gpus": 0, "quiet": True}
    with pytest.raises(ModelError, match=r"Python code \('losses'\).*--trust-code"):
        normsweep.export(path, model, **options)
    [row] = normsweep.export(path, model, trust_code=True, **options).itertuples()
    assert row.loss_function == "losses:shifted" and row.loss < -9


def test_the_methods_claim_no_sliding_window_for_a_patch_that_covers_the_images(tmp_path, phantoms):
    results = run_tiny_sweep(tmp_path, phantoms, train={"steps": 2, "patch_size": 512}, **KEYS)
    methods = format_methods(ReportData(results))
    assert "512 covered the images" in methods
    assert "sliding" not in methods and "oversampling" not in methods


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("unreduced", r"must return a scalar tensor .* got shape \(1, \d+, \d+\)"),
        ("detached", "with a gradient for the logits"),
        ("raising", r"raised \w+ for logits of shape \(1, 2,"),
        ("absent", "raised AttributeError"),
    ],
)
def test_an_invalid_loss_is_rejected_before_training(tmp_path, phantoms, function, message):
    (tmp_path / "losses.py").write_text(LOSSES)
    with pytest.raises(SweepError, match=f"train.loss=losses:{function} .*{message}"):
        run_tiny_sweep(tmp_path, phantoms, train={"loss": f"losses:{function}"}, **KEYS)
