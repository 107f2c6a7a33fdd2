import hashlib
import html
import json
import re
import shlex
from types import SimpleNamespace

import numpy as np
import pytest
import typer.main
from scans import create_scan, import_and_open, save_scan, save_series, save_volumes
from synthetic_sweeps import write_synthetic_sweep
from threshold_models import create_block_scan
from tiny import run_tiny_sweep, write_sweep_file
from typer.testing import CliRunner

import normsweep
from normsweep.cli import app
from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.datasets import Store
from normsweep.datasets.importing.options import ImportOptions
from normsweep.reporting import reproducibility
from normsweep.reporting.store_summary import StoreSummary


def summarize_store(store):
    sweep = SimpleNamespace(get_training_subjects=lambda _: store.catalog.subject_ids)
    return StoreSummary.from_store(store, sweep)


def run_import_command(command, source):
    """The content hash of the store that the command writes in the working directory."""
    _, *arguments = shlex.split(command.replace("SOURCE", str(source)))
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 0, result.exception
    with Store(arguments[2]) as store:
        return store.hash


def test_the_report_describes_the_import_and_its_command_repeats_it(tmp_path, monkeypatch):
    root = tmp_path / "private/data"
    for seed in range(6):
        image, mask = create_block_scan(seed, (3, 24, 24), classes=2)
        mask[:, :6] = 9 if seed < 3 else 0
        save_scan(root / f"scans/p{seed}.nii", image)
        save_scan(root / f"rater b/p{seed}.nii", mask)
    manifest = tmp_path / "private/folds.csv"
    manifest.write_text("subject,fold\n" + "".join(f"p{n},{n % 2 + 1}\n" for n in range(6)))
    options = {"ignore_label": 9, "label": [1], "spacing": 1.2345678, "crop": 22, "size": 16}
    store = import_and_open(
        root, masks=root / "rater b", manifest=manifest, exclude="p5", **options
    )
    results = run_tiny_sweep(tmp_path, store.path, folds=2, train={"steps": 2})
    (page,) = normsweep.report(results.directory.path)
    text = html.unescape(page.read_text("utf-8"))
    methods = re.search('class="methods">(.*?)</p>', text)[1]
    for expected in (
        "3 of 5 subjects were scored on their labelled pixels only (25% of",
        "Pixels of label 9 were ignored",
        "excluded 1 subject or case",
        "Only the mask values 1 were foreground",
        "to 1.23457 mm, then centre-cropped or padded to 22 by 22 pixels, then resized to 16 by 16",
    ):
        assert expected in methods
    summary = json.loads(page.with_suffix(".json").read_text())
    assert any("3 of 5 subjects" in note for note in summary["notes"])
    assert "private" not in text and hashlib.sha256(manifest.read_bytes()).hexdigest() in text
    assert "[" not in methods.replace("[0, 1]", "") and "test split" not in methods
    command = re.search('id="import">(.*?)</pre>', text)[1]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    manifest.rename("folds.csv")
    assert command == summary["import_command"] and run_import_command(command, root) == store.hash


def test_an_excluded_patient_is_named_by_a_pseudonym_that_import_accepts(tmp_path, monkeypatch):
    for seed, name in enumerate(["Abara", "Brandt", "Castro"]):
        image, mask = create_scan(seed)
        save_series(
            tmp_path / f"data/{name}/dicom", image, PatientName=name, PatientID=f"study77{seed}1"
        )
        save_scan(tmp_path / f"data/{name}/mask.nii", mask)
    monkeypatch.chdir(tmp_path)
    options = {"exclude": "Brandt", "subject": "^(?:study)?([^/]+)/", "mask_axes": "Castro=z,-y,x"}
    store = import_and_open(tmp_path / "data", **options)
    assert b"Castro" not in store.path.read_bytes()
    command = summarize_store(store).format_import_command("again.h5")
    assert b"Brandt" not in store.path.read_bytes() and "--exclude anon-" in command
    assert run_import_command(command, tmp_path / "data") == store.hash

    store = import_and_open(tmp_path / "data", images="^(?!Bran)")
    assert b"Bran" not in store.path.read_bytes()
    assert summarize_store(store).format_import_command("s.h5").endswith("--images WITHHELD")


def test_every_import_option_has_the_flag_that_a_report_prints():
    parameters = typer.main.get_command(app).commands["import"].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert {f"--{name.replace('_', '-')}" for name in ImportOptions.model_fields} <= flags


def test_arrays_get_a_python_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = {f"p{seed}": create_scan(seed, classes=2) for seed in range(3)}
    normsweep.import_store(arrays, "a.h5", label=[2], exclude=["p1"], hounsfield=False, size=12)
    with Store("a.h5") as store:
        call = summarize_store(store).format_import_command("b.h5")
        eval(call, {"normsweep": normsweep, "ARRAYS": arrays})
        assert normsweep.inspect("b.h5").attrs["content_hash"] == store.hash


@pytest.mark.parametrize("options", [{"size": 16}, {"ignore_label": 2, "axis": 2, "crop": 24}])
def test_a_store_without_provenance_gets_the_options_of_its_catalog(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    root = save_volumes(tmp_path / "data", subjects=["p1", "p2"], classes=2)
    store = import_and_open(root, **options)
    summary = StoreSummary(store.catalog.model_copy(update={"provenance": None}))
    assert run_import_command(summary.format_import_command("again.h5"), root) == store.hash
    assert next(summary.describe_import()).startswith("[The store did not record its import")


def test_the_page_explains_how_to_pass_masks_from_an_unrelated_directory(tmp_path, monkeypatch):
    source, masks = tmp_path / "data/images", tmp_path / "private/x/rater"
    for seed in range(3):
        image, mask = create_scan(seed)
        save_scan(source / f"p{seed}.nii", image)
        save_scan(masks / f"p{seed}.nii", mask)
    normsweep.import_store(source, tmp_path / "store.h5", masks=masks)
    (page,) = normsweep.report(write_synthetic_sweep(tmp_path, outcome=lambda *_: None))
    text, summary = page.read_text("utf-8"), json.loads(page.with_suffix(".json").read_text())
    assert "replace it with that directory's path" in text and "private" not in text
    monkeypatch.chdir(tmp_path / "data")
    command = summary["import_command"].replace("--masks rater", f"--masks {masks}")
    assert run_import_command(command, source) == summary["store_hash"]


def test_padding_between_images_of_different_sizes_is_not_an_ignored_label(tmp_path):
    for z, shape in enumerate([(1, 20, 24), (1, 18, 22)]):
        image, mask = create_scan(z, shape)
        save_scan(tmp_path / f"data/images/p1/{z}.png", image[0])
        save_scan(tmp_path / f"data/masks/p1/{z}.png", mask[0])
    store = import_and_open(tmp_path / "data", subject="(p1)")
    assert np.any(store.truth(store.catalog.cases[0]) == 255)
    assert summarize_store(store).scoring_notes == ()


def test_the_settings_of_an_earlier_sweep_are_pinned_so_that_they_repeat_it(tmp_path):
    for seed in range(5):
        image, mask = create_scan(seed, dtype=np.int16)
        save_scan(tmp_path / f"data/p{seed}.nii", image - 1000)
        save_scan(tmp_path / f"data/p{seed}_seg.nii", mask)
    rows = "p0,1,train\np1,2,train\np2,1,train\np3,2,train\np4,1,test\n"
    (manifest := tmp_path / "m.csv").write_text(f"subject,fold,split\n{rows}")
    store = import_and_open(tmp_path / "data", manifest=manifest, hounsfield=True)
    keys = {"folds": 2, "holdout": ["p0"], "train_on_test_split": True}
    train = {"intensity": {"low": -200, "high": 500}}
    file = write_sweep_file(tmp_path, store.path, train=train, **keys)
    expected = resolve_sweep(read_settings(file), store, "fp32")
    # As that release recorded the same trials.
    auto = expected.settings.train[0].model_copy(update={"intensity": "auto"})
    recorded = expected.with_settings(train=(auto,), train_on_test_split=False, split_seed=3)
    configurations = tuple(c.model_copy(update={"train": auto}) for c in expected.configurations)
    recorded = recorded.model_copy(update={"configurations": configurations})
    file.write_text(reproducibility.format_sweep_file(recorded, store.catalog))
    actual = resolve_sweep(read_settings(file), store, "fp32")
    assert (actual.configurations, actual.folds) == (expected.configurations, expected.folds)
