"""The driver process on a real Ray on this machine, under failures."""

import socket

import pytest
from tiny import write_sweep_file

import normsweep
from normsweep import SweepError, TrialsFailed
from normsweep.resources.hardware import Gpu, Machine
from normsweep.tuning import wait_timer
from normsweep.tuning.launch import run_on_ray


@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_fails_the_trial_clearly(tmp_path, phantoms, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")

    def run_on_missing_gpu(directory, machine):
        return run_on_ray(directory, Machine(1, machine.memory, (Gpu("missing", 2**34, True),)))

    with pytest.raises(TrialsFailed, match=r"3 trials failed. torch .* cannot use the GPU"):
        normsweep.run(
            write_sweep_file(tmp_path, phantoms), tmp_path, gpus=0, runner=run_on_missing_gpu
        )
    assert set(normsweep.trials(tmp_path).status) == {"failed"}


@pytest.mark.slow
def test_a_worker_that_ray_kills_for_memory_fails_with_the_hint(tmp_path, phantoms, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    file = write_sweep_file(tmp_path, phantoms, folds=2, train={"steps": 10**6})
    with pytest.raises(TrialsFailed, match=r"2 trials failed. Out of memory. Lower the batch"):
        normsweep.run(file, tmp_path, cpus=1, gpus=0)


@pytest.mark.slow
def test_an_error_in_the_driver_reaches_the_user_as_one_line(tmp_path, phantoms):
    (tmp_path / "details").symlink_to("nowhere")
    with pytest.raises(TrialsFailed) as raised:
        normsweep.run(write_sweep_file(tmp_path, phantoms), tmp_path, cpus=1, gpus=0)
    assert str(raised.value).splitlines()[0] == f"{tmp_path / 'details'}: File exists."


@pytest.mark.parametrize("address", ["local", "", "ray://127.0.0.1:10001"])
def test_an_address_that_would_start_or_proxy_a_ray_is_rejected(tmp_path, phantoms, address):
    with pytest.raises(SweepError, match="must be `auto` or the head's HOST:PORT"):
        normsweep.run(write_sweep_file(tmp_path, phantoms), tmp_path / "out", address=address)
    assert not (tmp_path / "out").exists()


def test_an_address_where_no_ray_runs_is_rejected_at_once(tmp_path, phantoms, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with socket.socket() as closed, pytest.raises(SweepError, match="Cannot join a Ray cluster"):
        closed.bind(("127.0.0.1", 0))
        normsweep.run(
            write_sweep_file(tmp_path, phantoms), address=f"127.0.0.1:{closed.getsockname()[1]}"
        )


def test_a_wait_logs_its_reason_and_then_times_out(monkeypatch):
    messages, clock = [], [0]
    monkeypatch.setattr(wait_timer.time, "monotonic", lambda: clock[0])
    timer = wait_timer.WaitTimer(messages.append)
    for clock[0] in (1, 20):
        timer.check_timeout("no node")
    assert messages == ["Waiting: no node."]
    clock[0] = 1801
    with pytest.raises(SweepError, match="Timed out after 30 minutes: no node"):
        timer.check_timeout("no node")
