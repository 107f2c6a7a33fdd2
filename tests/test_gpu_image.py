"""Training needs only the packages of a GPU image. `make test-gpu-image` installs no others."""

import compileall
import os
import subprocess
import sys

import pytest
from checkout import CHECKOUT
from tiny import write_sweep_file

import normsweep
from normsweep.datasets.phantoms import write_phantoms


def test_every_source_file_compiles(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path))
    for name in ("sweep", "models", "datasets", "benchmarks", "examples", "tests"):
        assert compileall.compile_dir(CHECKOUT / name, quiet=1)


@pytest.mark.slow
def test_a_sweep_trains_without_importing_ray_or_the_file_readers(tmp_path):
    write_phantoms(tmp_path / "store.h5", subjects=8, slices=4, size=32)
    keys = {"norms": ["in", "bn"], "lrs": [0.1], "folds": 2, "train": {"steps": 200}}
    keys |= {"model": {"levels": 3, "features": 8}, "resources": {"cpus_per_trial": 1}}
    file = write_sweep_file(tmp_path, tmp_path / "store.h5", **keys)
    process = subprocess.run(
        [sys.executable, CHECKOUT / "benchmarks/run_without_ray.py", file, "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    unavailable = {
        "ray",
        "monai",
        "optuna",
        "nibabel",
        "pydicom",
        "SimpleITK",
        "imagecodecs",
        "bs4",
    }
    assert "torch" in imported and not imported & unavailable
    assert set(normsweep.trials(tmp_path / "out").status) == {"done"}
    ranking = normsweep.rank(tmp_path / "out")
    assert len(ranking) == 3 and ranking.dsc.min() > 0.4  # IN, and BN with both statistics
