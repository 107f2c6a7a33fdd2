"""`run` end to end: the real command, on real Ray."""

import contextlib
import ipaddress
import json
import os
import secrets
import signal
import subprocess
import sys
import time

import h5py
import psutil
import pytest
from tiny import COMMAND, get_outcomes, run_cli, run_tiny_sweep, write_sweep_file

import normsweep
from normsweep import SweepError
from normsweep.analysis.results import Results
from normsweep.datasets import DataError
from normsweep.datasets.phantoms import write_phantoms

LRS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.3]
LONG = {"lrs": LRS, "train": {"steps": 150}}


class Run:
    """A `normsweep run` whose processes are identified by an environment variable."""

    def __init__(self, file, out):
        self.output_directory, self.mark, self.seen = out, secrets.token_hex(), set()
        self.process = subprocess.Popen(
            [*COMMAND, "run", file, "--out", out, "--gpus", "0", "--cpus", "1"],
            env=os.environ | {"TEST_MARK": self.mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )

    def list_processes(self):
        """Ray's workers overwrite their environment with a title, so children are cached."""
        with contextlib.suppress(psutil.Error):
            self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("TEST_MARK") == self.mark:
                self.seen.add(process)
        return [process for process in self.seen if is_alive(process)]

    def wait_for_record(self):
        before = len(get_record_mtimes(self.output_directory))
        wait_until(
            lambda: (
                len(get_record_mtimes(self.output_directory)) > before
                or self.process.poll() is not None
            )
        )
        assert self.process.poll() is None, self.process.communicate()
        return self.list_processes()

    def wait_for_exit(self):
        _, self.stderr = self.process.communicate(timeout=300)
        wait_until(lambda: not self.list_processes(), timeout=60)
        return self.process.returncode


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def get_record_mtimes(out):
    return {path.name: path.stat().st_mtime_ns for path in out.glob("trials/[!.]*")}


@pytest.mark.slow
def test_a_sweep_survives_every_kind_of_interruption(tmp_path, phantoms):
    file, out, finished = write_sweep_file(tmp_path, phantoms, **LONG), tmp_path / "out", {}
    for number, status in [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        run = Run(file, out)
        assert len(run.wait_for_record()) > 3
        run.process.send_signal(number)
        assert run.wait_for_exit() == status and "Traceback" not in run.stderr
        assert ("the same command resumes" in run.stderr) == (number == signal.SIGINT)
        assert finished.items() < get_record_mtimes(out).items()
        finished = get_record_mtimes(out)
    assert f"{18 - len(finished)} trials are missing" in run_cli("rank", out).stderr

    run = Run(file, out)
    driver = next(p for p in run.wait_for_record() if "normsweep.tuning.driver" in p.cmdline())
    driver.kill()
    assert run.wait_for_exit() == 1 and "ray.log" in run.stderr

    run = Run(file, out)
    workers = [p for p in run.wait_for_record() if "Trainable" in " ".join(p.cmdline())]
    workers[0].kill()
    second = run_cli("run", file, "--out", out)
    assert second.returncode == 2 and "in use by another" in second.stderr
    assert json.loads(run_cli("trials", out, "--format", "json").stdout)
    assert run.wait_for_exit() == 0 and "18/18 trials" in run.stderr

    assert finished.items() < get_record_mtimes(out).items()
    assert get_outcomes(Results.from_directory(out)) == get_outcomes(
        run_tiny_sweep(tmp_path, phantoms, "here", **LONG)
    )


@pytest.mark.slow
def test_ray_stays_on_loopback_and_writes_its_output_to_the_log(tmp_path, phantoms, network_log):
    run = Run(
        write_sweep_file(tmp_path, phantoms, lrs=LRS[:2], train={"steps": 150}), tmp_path / "out"
    )
    sockets = []
    while run.process.poll() is None:
        for process in run.list_processes():
            with contextlib.suppress(psutil.Error):
                sockets += process.net_connections()
        time.sleep(0.3)
    assert run.wait_for_exit() == 0 and network_log.read_text() == ""
    listening = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
    hosts = map(ipaddress.ip_address, listening | {s.raddr.ip for s in sockets if s.raddr})
    assert listening and all((getattr(h, "ipv4_mapped", None) or h).is_loopback for h in hosts)
    # On a slow machine, normsweep also reports that its workers are starting.
    lines = [line for line in run.stderr.splitlines()[1:] if " trials" not in line]
    assert all(line.startswith("Waiting: workers are starting") for line in lines), lines
    assert "Started a local Ray" in (tmp_path / "out" / "ray.log").read_text()


def test_the_guard_stops_calls_in_subprocesses(tmp_path):
    """Only the audit event is raised: no socket exists."""
    code = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"
    environment = os.environ | {"NETWORK_GUARD_LOG": str(tmp_path / "log")}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"PermissionError" in process.stderr and "192.0.2.1" in (tmp_path / "log").read_text()


@pytest.mark.slow
def test_a_finished_sweep_returns_without_ray_or_torch(tmp_path, phantoms):
    run_tiny_sweep(tmp_path, phantoms)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    process = run_cli("run", tmp_path / "sweep.yaml", "--out", tmp_path / "out", env=environment)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "h5py" in imported and not imported & {"torch", "ray"}
    assert not (tmp_path / "out" / "ray.log").exists()


def test_adding_an_lr_or_a_seed_runs_only_the_new_trials(tmp_path, phantoms):
    run_tiny_sweep(tmp_path, phantoms)
    before = get_record_mtimes(tmp_path / "out")
    file = write_sweep_file(tmp_path, phantoms, lrs=[0.1, 0.2], seeds=[0, 1])
    planned = normsweep.plan(file, tmp_path / "out", gpus=0)
    assert planned[["trials", "done", "steps"]].to_numpy().tolist() == [[12, 3, 48]]
    assert planned.attrs["seconds"] > 0 and get_record_mtimes(tmp_path / "out") == before
    run_tiny_sweep(tmp_path, phantoms, lrs=[0.1, 0.2], seeds=[0, 1])
    assert (
        len(after := get_record_mtimes(tmp_path / "out")) == 12 and before.items() < after.items()
    )
    run_tiny_sweep(tmp_path, phantoms, lrs=[0.2])
    assert normsweep.trials(tmp_path / "out")[["lr", "seed"]].to_numpy().tolist() == [[0.2, 0]] * 3


def test_a_changed_store_or_setting_never_mixes_with_old_results(tmp_path):
    store = tmp_path / "s.h5"
    write_phantoms(store, subjects=3, slices=2, size=16)
    first = run_tiny_sweep(tmp_path, store).records
    longer = run_tiny_sweep(tmp_path, store, train={"epochs": 3}).records
    assert (
        run_tiny_sweep(tmp_path, store).records == first
    )  # including the times, so nothing ran again
    write_phantoms(store, subjects=3, slices=2, size=16, seed=1)
    assert len(first | longer | run_tiny_sweep(tmp_path, store).records) == 9
    assert len(normsweep.trials(tmp_path / "out")) == 3
    with h5py.File(store, "r+", locking=False) as file:
        file["cases/0/image"][0, 0, 0, 0] += 1
    with pytest.raises(DataError, match="changed or damaged"):
        run_tiny_sweep(tmp_path, store)


def test_a_changed_resolution_of_auto_names_the_setting_that_resumes(tmp_path, phantoms, caplog):
    first = run_tiny_sweep(
        tmp_path, phantoms, train={"steps": 2, "intensity": {"low": -1, "high": 2}}
    )
    (fixed,) = first.sweep.configurations
    auto = fixed.model_copy(update={"train": fixed.train.model_copy(update={"intensity": "auto"})})
    first.directory.write_sweep(first.sweep.model_copy(update={"configurations": (auto,)}))
    with caplog.at_level("INFO", "normsweep"):
        run_tiny_sweep(tmp_path, phantoms, train={"steps": 2})
    assert "resolves to percentile" in caplog.text
    assert "set `intensity: {low: -1, high: 2}`" in caplog.text
    resumed = run_tiny_sweep(
        tmp_path, phantoms, train={"steps": 2, "intensity": {"low": -1, "high": 2}}
    )
    assert resumed.records == first.records


def test_configurations_that_are_the_same_computation_train_once(tmp_path, phantoms):
    run_tiny_sweep(tmp_path, phantoms, norms=["gn", "ln"], groups=1)
    assert len(get_record_mtimes(tmp_path / "out")) == 3
    assert sorted(normsweep.rank(tmp_path / "out").norm) == ["gn", "ln"]


@pytest.mark.parametrize(
    ("content", "message"), [("{", "is damaged"), ('{"format_version": 2}', "Upgrade normsweep")]
)
def test_an_unreadable_record_is_named(tmp_path, phantoms, content, message):
    run_tiny_sweep(tmp_path, phantoms, train={"steps": 2})
    record = next((tmp_path / "out" / "trials").iterdir())
    record.write_text(content)
    with pytest.raises(SweepError, match=f"{record.name}.* {message}"):
        normsweep.rank(tmp_path / "out")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="mounting needs root")
@pytest.mark.slow
def test_a_full_disk_leaves_no_half_written_record(tmp_path, phantoms):
    file, disk = write_sweep_file(tmp_path, phantoms, lrs=LRS), tmp_path / "disk"
    disk.mkdir()
    script = (
        'mount -t tmpfs -o size=64k none "$0" && { "$@"; s=$?; cp -r "$0/out" "$0/.."; exit $s; }'
    )
    command = ["unshare", "--mount", "sh", "-c", script, disk, *COMMAND, "run", file]
    process = subprocess.run(
        [*command, "--out", disk / "out", "--gpus", "0"], capture_output=True, text=True
    )
    assert (
        process.returncode != 0
        and "No space left" in process.stderr
        and "Traceback" not in process.stderr
    )
    assert 0 < len(Results.from_directory(tmp_path / "out").records) < 18
    assert not list((tmp_path / "out").rglob("*.partial"))
    assert len(run_tiny_sweep(tmp_path, phantoms, lrs=LRS).records) == 18


@pytest.mark.parametrize(
    "name", ["report.html", "figures/a.pdf", "checkpoints/a_seed0.safetensors"]
)
def test_a_directory_with_unrelated_files_is_rejected(tmp_path, phantoms, name):
    (unrelated := tmp_path / "out" / name).parent.mkdir(parents=True)
    unrelated.write_text("mine")
    for command in (
        lambda: run_tiny_sweep(tmp_path, phantoms),
        lambda: normsweep.demo(tmp_path / "out"),
    ):
        with pytest.raises(SweepError, match="but no sweep"):
            command()
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [unrelated]


def test_records_survive_a_deleted_sweep_json_and_demo_rejects_the_directory(tmp_path, phantoms):
    first = run_tiny_sweep(tmp_path, phantoms, train={"steps": 2})
    with pytest.raises(SweepError, match="another sweep"):
        normsweep.demo(tmp_path / "out")
    first.directory.sweep_file.unlink()
    assert run_tiny_sweep(tmp_path, phantoms, train={"steps": 2}).records == first.records
