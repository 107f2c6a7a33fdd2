"""`plan` for GPUs, with a mock machine and mock timings; and the check of `resources.engine`."""

import os
from unittest.mock import Mock

import pytest
from tiny import run_cli, write_sweep_file

import normsweep
from normsweep import SweepError
from normsweep.commands import plan
from normsweep.models import UNet
from normsweep.reporting.tables.result_tables import build_plan_tables
from normsweep.resources.estimates import ResourceRequest
from normsweep.resources.hardware import Gpu, Machine
from normsweep.training import profiler

LRS = [0.05, 0.1, 0.5, 1.0, 1.5]


@pytest.fixture
def plan_on_4_gpus(tmp_path, phantoms, monkeypatch):
    def estimate_job_seconds(profiler, configuration, resources, member_count):
        assert resources == ResourceRequest(1, 1)
        return 100 + 10 * member_count

    machine = Machine(8, 2**36, (Gpu("mock", 2**34, True),) * 4)
    monkeypatch.setattr(plan, "detect_machine", lambda *_: machine)
    monkeypatch.setattr(plan.Profiler, "estimate_job_seconds", estimate_job_seconds)
    return lambda **keys: normsweep.plan(write_sweep_file(tmp_path, phantoms, lrs=LRS, **keys))


def test_plan_splits_a_population_over_the_gpus(plan_on_4_gpus):
    table = plan_on_4_gpus()  # jobs of 4, 4, 4 and 3 trials
    assert table[["trials", "at_once", "worker_seconds"]].to_numpy().tolist() == [[15, 15, 550]]
    assert table.attrs["seconds"] == 140 + 5


def test_plan_divides_a_jobs_time_among_its_configurations(plan_on_4_gpus):
    table = plan_on_4_gpus(norms=["none", "bn", "in", "ln"], train={"shift": [0, 0.1]})
    assert table.worker_seconds.tolist() == [200] * 8  # 4 jobs of 30 trials
    assert table.attrs["seconds"] == 400 + 5


def test_plan_limits_the_trials_at_once_by_gpus_per_trial(plan_on_4_gpus):
    assert plan_on_4_gpus(resources={"gpus_per_trial": 0.5}).at_once.tolist() == [8]


def test_plan_shows_the_bounds_of_an_adaptive_search(plan_on_4_gpus):
    table = plan_on_4_gpus(search="adaptive", budget={"trials": 75, "hours": 2})
    # The first seed, and then at least one evaluation seed of one LR.
    assert [table.attrs[name] for name in ("min_trials", "max_trials")] == [15 + 3, 75]
    assert table.attrs["seconds"] == pytest.approx(145 + 60 * 550 / 4 / 15)
    assert table.attrs["min_seconds"] == pytest.approx(145 + 3 * 550 / 4 / 15)
    summary, _, budget = build_plan_tables(table)[0].legend
    assert summary.startswith("18 to 75 trials, 0 done.") and "budget.hours allows 2" in budget


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent:Log", "No module named 'absent'"), ("hooks:Absent", "no attribute 'Absent'")],
)
def test_plan_rejects_a_missing_callback(plan_on_4_gpus, tmp_path, name, message):
    (tmp_path / "hooks.py").write_text("class Log: pass")
    with pytest.raises(SweepError, match=f"cannot create {name} .*{message}"):
        plan_on_4_gpus(callbacks=name)
    assert len(plan_on_4_gpus(callbacks="hooks:Log")) == 1


def test_the_estimate_counts_the_steps_and_the_slices_of_each_pass(tmp_path, phantoms, monkeypatch):
    """On a clock that advances by 1 s for each sample of a step, and 1 ms for each other slice."""
    clock, forward = [0.0], UNet.forward

    def advance_clock(network, x):
        clock[0] += len(x) * (1 if network.training else 1e-3)
        return forward(network, x)

    monkeypatch.setattr(UNet, "forward", advance_clock)
    monkeypatch.setattr(profiler.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(profiler, "os", Mock(times=lambda: Mock(system=0)))
    monkeypatch.setattr(profiler, "_MAX_CPU_BATCH_SIZE", 1)  # extrapolates from one sample
    keys = {"norms": "bn", "batch_sizes": 4, "folds": 2, "lrs": 0.1, "train": {"steps": 10}}
    table = normsweep.plan(write_sweep_file(tmp_path, phantoms, **keys), cpus=1, gpus=0)
    # 12 slices are scored in 2 modes, and the other 12 are probed at 3 rungs.
    assert table.worker_seconds.tolist() == pytest.approx([2 * (10 * 4 + 12 * (2 + 3) * 1e-3)])


def test_the_triton_engine_without_a_gpu_or_the_interpreter_is_rejected(tmp_path, phantoms):
    file = write_sweep_file(tmp_path, phantoms, resources={"engine": "triton"})
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = run_cli("run", file, "--out", tmp_path / "out", "--gpus", 0, env=environment)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "requires a GPU, or TRITON_INTERPRET=1" in " ".join(result.stderr.split())
    assert not (tmp_path / "out").exists()


CUSTOM_LAYERS = """
from torch import nn

def create_norm(channels):
    return nn.GroupNorm(1, channels)

def create_network(*args, **kwargs):
    return nn.Conv2d(1, 2, 1)
"""


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"norms": ["in", "layers:create_norm"]}, "layers:create_norm"),
        (
            {"norms": "none", "model": {"levels": 2, "network": "layers:create_network"}},
            "layers:create_network",
        ),
    ],
)
def test_the_triton_engine_rejects_custom_code(tmp_path, phantoms, monkeypatch, keys, name):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "layers.py").write_text(CUSTOM_LAYERS)
    file = write_sweep_file(tmp_path, phantoms, resources={"engine": "triton"}, **keys)
    with pytest.raises(SweepError, match=f"resources.engine=triton has no kernels for {name}"):
        normsweep.run(file, tmp_path / "out", gpus=0)
    assert not (tmp_path / "out").exists()
