import contextlib
import csv
import io
import json
import os
import subprocess
import sys

import pytest
from synthetic_sweeps import SINGLE_CHANGE_SECTIONS, get_typical_dsc, write_synthetic_sweep
from tiny import write_sweep_file
from typer.testing import CliRunner

import normsweep
from normsweep.cli import app

RANK_KEYS = {
    *("norm", "groups", "batch_size", "bn_stats", "steps", "rank", "best_lr", "lr_at_edge", "dsc"),
    *("dsc_at_best_lr", "dsc_optimistic", "fold_dscs", "fold_lrs", "class_dscs", "ci_low"),
    *("ci_high", "verdict"),
}


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result


def read_terminal_output(*arguments):
    """Standard output on a terminal of 100 columns."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(stdout := io.StringIO()):
        patch.setenv("COLUMNS", "100")
        patch.setattr(stdout, "isatty", lambda: True)
        app(list(map(str, arguments)), standalone_mode=False)
    return stdout.getvalue()


def get_failing_outcome(configuration, trial, mode):
    if configuration.norm == "none":
        return "diverged" if configuration.batch_size == 1 else "failed" if trial.seed else None
    return get_typical_dsc(configuration, trial, mode)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_synthetic_sweep(
        tmp_path_factory.mktemp("cli"),
        outcome=get_failing_outcome,
        classes=3,
        lrs=[0.1, 1],
        train={"intensity": ["zscore", {"low": -200, "high": 500}], "steps": [100, 200]},
        record={"shared": True, "scores": {"false_positive_cases": 2}},
    )


@pytest.fixture(scope="module")
def simple_directory(tmp_path_factory):
    return write_synthetic_sweep(tmp_path_factory.mktemp("simple"), norms=["in"], pictures=True)


def test_a_wide_ranking_fits_the_terminal_and_is_unwrapped_in_a_pipe(directory):
    assert max(map(len, read_terminal_output("rank", directory).splitlines())) <= 100
    result = invoke_cli("rank", directory)
    assert len(result.stdout.split("\n\n")[0].splitlines()) == 2 + 32  # one line for each row
    for expected in (
        *("intensity", "-200..500", "steps", "label 10", "label 30", "FP", " 6.0", "unfinished"),
        *("no LR could train it", "best LR is the smallest tried", "worse"),
    ):
        assert expected in result.stdout
    assert "Unfinished: 48 trials" in result.stderr and "Out of memory" in result.stderr


def test_a_simple_ranking_omits_empty_columns(simple_directory):
    header, _, first, *_ = invoke_cli("rank", simple_directory).stdout.splitlines()
    assert (
        " ".join(header.split())
        == "rank norm batch steps best LR DSC 95% CI verdict parameters s/trial"
    )
    row = normsweep.rank(simple_directory).iloc[0]
    interval = f"{row.ci_low:.3f}-{row.ci_high:.3f}"
    expected = ["1", "IN", "1", "2928", "0.1", f"{row.dsc:.3f}", interval, "best"]
    assert first.split() == [*expected, "28,258", f"{row.training_seconds:.2f}"]


def test_listed_sections_are_named_by_what_they_change(tmp_path, simple_directory):
    train = [*SINGLE_CHANGE_SECTIONS, {"rotate_step": 30, "steps": 50}]
    directory = write_synthetic_sweep(tmp_path, norms=["in"], batch_sizes=[1], noise=0, train=train)
    names = [
        *("baseline", "dice_weight 1", "shift 0.1", "scale 0.25", "gamma 0.5"),
        *("weight_decay 0.0001", "largest_component true", "steps 50"),
    ]
    ranking = normsweep.rank(directory)
    assert ranking["train"].tolist() == names and ranking["shift"].tolist()[1:4] == [0, 0.1, 0]
    for command in (
        ["rank"],
        ["rank", "--paper"],
        ["trials"],
        ["rank", "--no-joint", simple_directory],
    ):
        text = read_terminal_output(*command, directory)
        assert all(name in text for name in names) and "gamma 0," not in text
        assert max(map(len, text.splitlines())) <= 100 or simple_directory in command
    assert (
        "train"
        not in invoke_cli("rank", simple_directory, directory, "--no-joint")
        .stdout.split(str(directory))[0]
        .split()
    )


def test_several_sweeps_get_a_comparison_table(tmp_path):
    a = write_synthetic_sweep(tmp_path / "a", noise=0, norms=["in", "ln"], batch_sizes=[1])
    b = write_synthetic_sweep(tmp_path / "b", noise=0, norms=["ln"], batch_sizes=[1])
    lines = (
        invoke_cli("rank", a, b, "--by", "hd95", "--no-joint")
        .stdout.split("Side by side")[1]
        .splitlines()
    )
    assert lines[4].split() == ["IN", "1", "1", "4.0", "best", "-", "-", "-"]
    assert lines[5].split() == ["LN", "1", "2", "8.8", "worse", "1", "8.8", "best"]


@pytest.mark.parametrize("command", [["rank"], ["rank", "--paper"], ["trials"]])
def test_json_is_strict_and_csv_has_the_same_values(directory, command):
    rows = json.loads(
        invoke_cli(*command, directory, "--format", "json").stdout, parse_constant=pytest.fail
    )
    lines = list(
        csv.DictReader(io.StringIO(invoke_cli(*command, directory, "--format", "csv").stdout))
    )
    assert [list(row) for row in rows] == [list(line) for line in lines]
    assert [str(row["steps"]) for row in rows] == [line["steps"] for line in lines]
    assert rows[0]["groups"] is None and lines[0]["groups"] == ""
    if command == ["rank"]:
        assert RANK_KEYS | {"intensity"} <= set(rows[0])
        assert rows[0]["lr_at_edge"] is True and rows[-1]["rank"] is None
        assert json.loads(lines[0]["fold_dscs"]) == rows[0]["fold_dscs"]


def test_every_format_works_before_the_first_trial(tmp_path):
    empty = write_synthetic_sweep(tmp_path, outcome=lambda *_: None, norms=["bn"])
    assert "status" in invoke_cli("trials", empty).stdout
    for format in ("table", "csv", "json", "markdown", "latex"):
        for paper in ([], ["--paper"]):
            assert "bn" in invoke_cli("rank", empty, "--format", format, *paper).stdout.lower()


def test_trials_mark_shared_step_times(directory, simple_directory):
    assert "10.00*" in invoke_cli("trials", directory).stdout
    assert "*" not in invoke_cli("trials", simple_directory).stdout


def test_paper_tables_reject_another_metric(simple_directory):
    with pytest.raises(normsweep.SweepError, match="requires --by dsc, got --by iou"):
        invoke_cli("rank", simple_directory, "--paper", "--by", "iou")


def test_plan_lists_configurations_and_their_totals(tmp_path, phantoms):
    file = write_sweep_file(tmp_path, phantoms)
    header, _, row, _, summary, *_ = invoke_cli("plan", file, "--gpus", 0).stdout.splitlines()
    assert header.split()[:5] == ["norm", "batch", "steps", "trials", "done"]
    assert row.split()[:5] == ["IN", "2", "48", "3", "0"] and "3 trials, 0 done. About" in summary


def test_a_closed_pipe_exits_without_a_traceback(simple_directory):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "normsweep", "trials", simple_directory]
    run = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


@pytest.mark.slow
def test_reading_imports_neither_torch_nor_ray(simple_directory):
    script = """
import sys
from normsweep.cli import app
for command in ("--help", "rank", "rank --paper", "trials", "report"):
    app([*command.split(), sys.argv[1]], standalone_mode=False)
    assert not {"torch", "ray"} & set(sys.modules), command
    assert ("matplotlib" in sys.modules) == (command == "report")
"""
    output = subprocess.check_output([sys.executable, "-c", script, simple_directory], text=True)
    assert output.splitlines()[-1] == str(simple_directory / "report.html")


@pytest.fixture(scope="module")
def nested_directories(tmp_path_factory):
    """Each has a note on its seeds, and the last has other folds."""
    root = tmp_path_factory.mktemp("private")
    keys = {"norms": ["in"], "batch_sizes": [1], "lrs": [0.1], "seeds": [0, 1], "resplit": True}
    first = write_synthetic_sweep(root / "first" / "lv", **keys)
    return first, write_synthetic_sweep(root / "second" / "lv", **keys, split_seed=1)


@pytest.mark.parametrize("format", ["latex", "markdown"])
@pytest.mark.parametrize(("count", "options"), [(1, ["--paper"]), (2, ["--paper"]), (2, [])])
def test_tables_for_publication_have_no_local_path(nested_directories, format, count, options):
    text = invoke_cli("rank", *nested_directories[:count], *options, "--format", format).stdout
    assert "private" not in text
    assert all(name in text for name in (["lv: each"] if count == 1 else ["first/lv", "second/lv"]))
