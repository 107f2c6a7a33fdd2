"""A norm is added with one entry in NORMS."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import run_tiny_sweep
from torch import nn

import normsweep
from normsweep.config.schema import Settings
from normsweep.models import ModelError, UNet
from normsweep.models.norm_specs import NORMS, NormSpec
from normsweep.resources.estimates import get_fold_groups


class PixelNorm(nn.Module):
    """It mixes all channels, so a grouped network would mix its members."""

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5)


@pytest.fixture(autouse=True)
def register_pixel_norm(monkeypatch):
    spec = NormSpec("PixN", "pixel normalization (PixN)", lambda *_: PixelNorm())
    monkeypatch.setitem(NORMS, "pn", spec)


def test_unet_accepts_a_registered_norm_for_one_member():
    assert sum(isinstance(m, PixelNorm) for m in UNet(norm="pn", levels=2).modules()) == 7
    with pytest.raises(ModelError, match="norm=pn requires lanes=1, got 2"):
        UNet(norm="pn", lanes=2)


def test_registering_a_norm_does_not_change_the_defaults():
    assert Settings(store="store.h5").norms == ("none", "bn", "gn", "in", "ln")


def test_a_registered_norm_trains_without_a_grouped_network(tmp_path, phantoms):
    results = run_tiny_sweep(
        tmp_path, phantoms, norms=["PN", "none"], batch_sizes=1, train={"steps": 4}
    )
    registered, baseline = results.sweep.configurations
    assert get_fold_groups(results.sweep, registered) == [(1,), (2,), (3,)]
    assert {record.status for record in results.records.values()} == {"done"}
    assert results.get_records(registered)[0].losses != results.get_records(baseline)[0].losses


@pytest.mark.slow
@pytest.mark.full_environment
def test_a_registered_norm_is_ranked_reported_and_exported(tmp_path, phantoms, monkeypatch):
    """With IN without parameters, since PixelNorm needs many more steps to learn."""
    spec = NormSpec("PlainIN", "plain IN", lambda channels, *_: nn.InstanceNorm2d(channels))
    monkeypatch.setitem(NORMS, "plain", spec)
    keys = {"norms": "plain", "folds": 2, "holdout": "synthetic-01", "train": {"steps": 200}}
    results = run_tiny_sweep(
        tmp_path, phantoms, lrs=0.3, model={"levels": 2, "features": 8}, **keys
    )
    directory, model = results.directory.path, tmp_path / "model.safetensors"
    assert normsweep.rank(directory).norm.tolist() == ["plain"]
    html = normsweep.report(directory)[0].read_text()
    assert "with plain IN" in html and "PlainIN at batch size 2" in html
    normsweep.export(directory, model, cpus=1, gpus=0, quiet=True)
    assert normsweep.evaluate(model, phantoms, cpus=1, gpus=0, quiet=True).dsc.iloc[-1] > 0.3


def test_only_the_table_names_a_norm():
    """Except `none`, which is also a null value and a Matplotlib colour."""
    root = Path(__file__).parents[3]
    paths = [*root.glob("sweep/**/*.py"), *root.glob("models/*.py")]
    names_by_file = {
        path.name: node.value
        for path in paths
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and node.value in ("bn", "gn", "in", "ln")
    }
    assert list(names_by_file) == ["norm_specs.py"]


def test_the_triton_engine_rejects_a_norm_without_kernels(tmp_path, phantoms):
    with pytest.raises(normsweep.SweepError, match="engine=triton has no kernels for pn"):
        run_tiny_sweep(tmp_path, phantoms, norms="pn", resources={"engine": "triton"})


def test_the_tables_do_not_import_torch():
    code = "import sys, normsweep.config.spec; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
