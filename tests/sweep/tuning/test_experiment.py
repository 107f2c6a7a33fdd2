"""What a user's Tune callback sees of a sweep on a real Ray."""

import json

import pytest
from tiny import run_tiny_sweep, write_sweep_file

import normsweep
from normsweep import SweepError
from normsweep.analysis.results import Results
from normsweep.tuning.experiment import create_callback

CALLBACK = """
import json, os, signal
from ray import tune

class EventLog(tune.Callback):
    def __init__(self):
        self.file = open("events.jsonl", "w", buffering=1)  # cannot be pickled
        self.has_killed = False

    def write_event(self, event, trial, **fields):
        resources = trial.placement_group_factory.required_resources
        line = dict(event=event, id=trial.trial_id, config=trial.config, resources=resources)
        print(json.dumps(line | fields), file=self.file)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.write_event("result", trial, result=result)
        if not self.has_killed:
            self.has_killed = True
            os.kill(result["pid"], signal.SIGKILL)

    def on_trial_recover(self, iteration, trials, trial, **info):
        self.write_event("recover", trial)

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.write_event("complete", trial, result=trial.last_result)

    def on_experiment_end(self, trials, **info):
        self.write_event("end", trials[0], statuses=[trial.status for trial in trials])
"""


@pytest.mark.slow
def test_callbacks_see_metrics_retries_and_the_end_but_no_subject(tmp_path, phantoms):
    (tmp_path / "hooks.py").write_text(CALLBACK)
    callbacks = ["hooks:EventLog", "ray.tune.logger:JsonLoggerCallback"]
    file = write_sweep_file(tmp_path, phantoms, callbacks=callbacks)
    output_directory = normsweep.run(file, tmp_path / "out", cpus=1, gpus=0)
    results, text = Results.from_directory(output_directory), output_directory / "events.jsonl"
    events = list(map(json.loads, text.read_text().splitlines()))
    completed = [event for event in events if event["event"] == "complete"]
    assert [event["id"] for event in events if event["event"] == "recover"] == [completed[0]["id"]]
    assert len({event["result"]["pid"] for event in completed}) == 1  # the worker is reused
    for event, (trial, record) in zip(completed, sorted(results.records.items()), strict=True):
        assert event["resources"] == {"CPU": 1}
        assert (event["config"]["norm"], event["config"]["batch_size"]) == ("in", 2)
        assert event["config"]["trials"] == [{**trial._asdict(), "interval_count": 16}]
        expected = {"loss": record.losses[-1], "dsc": record.scores["all"].get_mean()}
        assert event["result"]["trials"] == {trial.key: expected}
        assert expected.items() <= event["result"].items()
    assert (events[-1]["event"], events[-1]["statuses"]) == ("end", ["TERMINATED"] * 3)
    assert not any(subject in text.read_text() for fold in results.sweep.folds for subject in fold)
    assert len(list(output_directory.glob("tune/sweep/*/result.json"))) == 3
    assert run_tiny_sweep(tmp_path, phantoms).records == results.records  # `callbacks` is in no key


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Log", "cannot create absent:Log .*No module named 'absent'"),
        ("json:Absent", "cannot create json:Absent .*no attribute 'Absent'"),
        ("json:JSONDecoder", "json:JSONDecoder must subclass ray.tune.Callback"),
    ],
)
def test_an_invalid_callback_is_named(name, message):
    with pytest.raises(SweepError, match=message):
        create_callback(name, {})


@pytest.mark.parametrize("hook", ["setup", "on_trial_start", "on_experiment_end"])
def test_an_exception_in_a_hook_names_the_callback(hook):
    source = f"from ray import tune\nclass Hook(tune.Callback):\n  def {hook}(*_): 1 / 0"
    with pytest.raises(SweepError, match=f"callbacks: hooks:Hook.{hook} raised ZeroDivisionError"):
        getattr(create_callback("hooks:Hook", {"hooks": source}), hook)()


@pytest.mark.slow
def test_a_missing_callback_is_invalid_input(tmp_path, phantoms):
    (tmp_path / "hooks.py").write_text("VALUE = 1")
    file = write_sweep_file(tmp_path, phantoms, callbacks="hooks:Absent")
    with pytest.raises(SweepError, match="hooks has no attribute 'Absent'"):
        normsweep.run(file, tmp_path / "out", cpus=1, gpus=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("on_trial_result", "hooks:Hook.on_trial_result raised ZeroDivisionError"),
        ("on_trial_complete", "on_trial_complete failed"),
    ],
)
def test_an_exception_in_a_callback_ends_the_run(tmp_path, phantoms, hook, message):
    source = f"from ray import tune\nclass Hook(tune.Callback):\n  def {hook}(*_, **__): 1 / 0"
    (tmp_path / "hooks.py").write_text(source)
    file = write_sweep_file(tmp_path, phantoms, callbacks="hooks:Hook")
    with pytest.raises(normsweep.TrialsFailed, match=message):
        normsweep.run(file, tmp_path / "out", cpus=1, gpus=0)
