import shutil

import pytest
from tiny import run_tiny_sweep

from normsweep.cluster import exchange
from normsweep.cluster.messages import TrialArtifacts
from normsweep.scheduling.scheduler import Scheduler
from normsweep.storage.jobs import TrialUpdate
from normsweep.storage.sweep_directory import SweepDirectory


def send_records(source, target):
    sender = exchange.ArtifactSender(
        source.directory, source.sweep, exchange.build_inventory(target)
    )
    lines = [artifacts.model_dump_json() for artifacts in sender.get_new_artifacts()]
    for line in lines:
        exchange.merge_artifacts(target, TrialArtifacts.model_validate_json(line))
    assert not list(sender.get_new_artifacts())
    return len(lines)


def read_files(directory):
    return {
        path.relative_to(directory.path): path.read_bytes() for path in directory.path.glob("*/*")
    }


@pytest.mark.slow
def test_two_partial_directories_of_a_race_merge(tmp_path, phantoms):
    keys = {"search": "race", "lrs": [1e-4, 0.01, 0.1, 0.3], "widen": 1, "train": {"steps": 112}}
    whole = run_tiny_sweep(tmp_path, phantoms, **keys)
    assert {"done", "stopped"} <= {record.status for record in whole.records.values()}
    halves = []
    for half in (0, 1):
        directory = SweepDirectory(shutil.copytree(whole.directory.path, tmp_path / str(half)))
        for trial in sorted(whole.records)[half::2]:
            for kind in ("trials", "details", "predictions"):
                directory.get_path(kind, trial).unlink(missing_ok=True)
        halves.append(Scheduler(directory))
    assert send_records(*halves) + send_records(*reversed(halves)) == len(whole.records)
    for half in halves:
        assert not half.requests and half.sweep == whole.sweep
        assert read_files(half.directory) == read_files(whole.directory)


def test_a_failure_gives_way_to_a_result_and_never_replaces_one(tmp_path, phantoms):
    done = Scheduler(run_tiny_sweep(tmp_path, phantoms).directory)
    (tmp_path / "failed").mkdir()
    failed = Scheduler(SweepDirectory(tmp_path / "failed"), done.sweep)
    failed.accept_updates(TrialUpdate.from_failure(trial, "no luck") for trial in done.records)
    before = read_files(done.directory)
    for record in failed.records.values():
        exchange.merge_artifacts(done, TrialArtifacts(record=record))
    assert send_records(done, failed) == 3
    for artifacts in exchange.get_leading_weights(done.directory, done.sweep, []):
        exchange.merge_artifacts(failed, artifacts)
    assert read_files(failed.directory) == read_files(done.directory) == before
