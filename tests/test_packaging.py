import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("sweep", "models", "datasets")


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    actual = {
        ".".join(("normsweep", *path.parent.relative_to(ROOT).parts)).replace(".sweep", "", 1)
        for source in SOURCES
        for path in (ROOT / source).rglob("*.py")
    }
    assert actual == set(listed)


@pytest.mark.slow
@pytest.mark.parametrize("package", ["models", "datasets"])
def test_the_lower_packages_stand_alone(package):
    code = (
        f"import importlib, pkgutil, sys, normsweep.{package} as p\n"
        "for m in pkgutil.walk_packages(p.__path__, p.__name__ + '.'):\n"
        "    importlib.import_module(m.name)\n"
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {n.split(".")[1] for n in loaded if n.startswith("normsweep.")} - {"utils"} == {package}
    assert not {"ray", "optuna"} & set(loaded)


@pytest.mark.slow
def test_installed_from_a_wheel_or_a_git_url_the_demo_runs(tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    clone = tmp_path / "clone"
    for source in SOURCES:
        shutil.copytree(ROOT / source, clone / source, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE")):
        shutil.copy(path, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *arguments)
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, clone)
    installed = {}
    for name, source in {
        "wheel": next(tmp_path.glob("*.whl")),
        "git": f"git+{clone.as_uri()}",
    }.items():
        run(*pip, "install", *offline, "--no-compile", "--target", tmp_path / name, source)
        top = {path.name for path in (tmp_path / name).iterdir() if path.suffix != ".dist-info"}
        assert top == {"bin", "normsweep"}
        package = tmp_path / name / "normsweep"
        installed[name] = {p.relative_to(package): p.read_bytes() for p in package.rglob("*.*")}
    assert installed["git"] == installed["wheel"]

    search_path = os.pathsep.join([str(tmp_path / "git"), os.environ.get("PYTHONPATH", "")])
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": search_path}}
    where = run(sys.executable, "-c", "import normsweep.models as m; print(m.__file__)", **there)
    assert where.startswith(str(tmp_path / "git"))
    assert "best" in run(tmp_path / "git" / "bin" / "normsweep", "demo", **there)
    assert (tmp_path / "runs" / "demo" / "report.html").exists()
