"""The Makefile's and the cluster files' install commands, run against an offline package index."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from checkout import BASE_PYTHON, CHECKOUT, PYTHON_VERSION, copy_checkout, create_home
from phantom_scans import create_phantom
from ray.autoscaler._private.util import prepare_config
from scans import save_scan
from tiny import write_sweep_file

UV = Path(sys.executable).with_name("uv")
AWS_FILE = "examples/cluster-aws.yaml"
USE_MODELS = """
import sys
import nibabel, numpy, normsweep, onnxruntime

scan = nibabel.load("scans/images/case0.nii.gz")
mask = normsweep.load_model("model.safetensors").predict(scan.get_fdata(), affine=scan.affine)
assert mask.shape == scan.shape and "ray" not in sys.modules
session = onnxruntime.InferenceSession("model.onnx")
images = numpy.zeros((1, 1, 24, 32), numpy.float32)
assert session.run(None, {session.get_inputs()[0].name: images})[0].shape == (1, 2, 24, 32)
print(normsweep.__file__)
"""


class Host:
    """A home directory with a checkout, and a PATH that has neither uv nor a venv."""

    def __init__(self, home, package_index):
        self.home = create_home(home, package_index)
        self.checkout = copy_checkout(home / "checkout")
        self.bin = home / ".local/bin"
        (self.bin / "python3").symlink_to(BASE_PYTHON)
        self.environment = {
            "HOME": str(home),
            "PATH": f"{self.bin}:/usr/bin:/bin",
            **{name: os.environ[name] for name in ("NETWORK_GUARD_LOG", "PYTHONPATH")},
        }

    def start_command(self, command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            ["bash", "-c", command], cwd=self.checkout, env=self.environment, **pipes
        )

    def run_command(self, command, expected_status=0):
        process = self.start_command(command)
        output, _ = process.communicate(timeout=600)
        assert process.returncode == expected_status, output
        return output

    def copy_file_mounts(self, file_mounts):
        for target, source in file_mounts.items():
            self.run_command(f"mkdir -p $(dirname {target}) && cp -Rp {source} {target}")


def write_script(path, body):
    path.unlink(missing_ok=True)  # it may be a symlink to a real interpreter
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def read_cluster_file(name):
    """With Ray's defaults, and `setup_commands` merged into the head's and the workers'."""
    return prepare_config(yaml.safe_load((CHECKOUT / name).read_text()))


@pytest.fixture
def host(tmp_path, package_index):
    return Host(tmp_path, package_index)


@pytest.fixture
def host_with_uv(host):
    (host.bin / "uv").symlink_to(UV)
    return host


@pytest.mark.slow
def test_make_bootstraps_uv_and_installs_once(host):
    write_script(host.bin / "uv", "echo uv 0.4.0")  # too old to use
    assert "Installing uv" in host.run_command("make install")
    code = "import normsweep, pip, pytest, sys; print(normsweep.__file__, sys.version)"
    path, version, *_ = host.run_command(f".venv/bin/python -c '{code}'").split()
    assert Path(path) == host.checkout / "sweep/__init__.py"
    assert version.startswith(f"{PYTHON_VERSION}.")
    assert host.run_command("make --silent install") == ""

    [site_packages] = host.checkout.glob(".venv/lib/*/site-packages")
    (site_packages / "user_module.py").touch()
    output = host.run_command("touch constraints.txt && make install")
    assert output == "Installing packages into .venv.\n"
    assert (site_packages / "user_module.py").exists()


@pytest.mark.parametrize("interpreter", ["other_version", "deleted"])
def test_make_replaces_an_unusable_venv_despite_its_stamp_file(host_with_uv, interpreter):
    host, venv = host_with_uv, host_with_uv.checkout / ".venv"
    host.run_command("python3 -m venv --without-pip .venv && touch .venv/installed .venv/stale")
    if interpreter == "other_version":
        write_script(venv / "bin/python", "echo Python 3.11.7")
    else:
        (venv / "bin/python").unlink()
        (venv / "bin/python").symlink_to(host.home / "deleted")
    assert "Replacing .venv" in host.run_command("make install")
    assert host.run_command(".venv/bin/python --version").startswith(f"Python {PYTHON_VERSION}.")
    assert not (venv / "stale").exists() and not (host.checkout / ".uv").exists()


def test_a_missing_python_gives_install_commands_and_keeps_the_venv(host_with_uv):
    host = host_with_uv
    host.run_command("python3 -m venv --without-pip .venv && echo 3.99 > .python-version")
    output = host.run_command("make demo", expected_status=2)
    assert "Python 3.99 is required" in output and "pyenv install 3.99" in output
    assert host.run_command(".venv/bin/python --version").startswith(f"Python {PYTHON_VERSION}.")


def test_a_python_without_venv_gives_an_install_hint(host):
    write_script(host.bin / "python3", "exit 1")
    write_script(host.bin / "uv", "exit 127")
    assert "Install python3-venv, or uv" in host.run_command("make demo", expected_status=2)


def test_constraints_are_the_export_of_an_up_to_date_lock_file(host_with_uv):
    host = host_with_uv
    shutil.copy(CHECKOUT / "uv.lock", host.checkout)
    host.run_command("mkdir -p .venv/bin && ln -s ~/.local/bin/uv .venv/bin/uv")
    host.run_command("rm constraints.txt && make lock ARGS=--check")
    exported, committed = (root / "constraints.txt" for root in (host.checkout, CHECKOUT))
    assert exported.read_text() == committed.read_text(), "run `make lock`"


def test_the_lock_file_refers_only_to_pypi():
    text = (CHECKOUT / "uv.lock").read_text()
    sources = {str(package["source"]) for package in tomllib.loads(text)["package"]}
    assert sources == {"{'registry': 'https://pypi.org/simple'}", "{'editable': '.'}"}
    assert set(re.findall(r"\w+://([^/]*)", text)) == {"pypi.org", "files.pythonhosted.org"}


@pytest.mark.slow
def test_node_setup_installs_runtime_dependencies_and_picks_up_source_changes(host_with_uv):
    host, config = host_with_uv, read_cluster_file("cluster.yaml")
    host.copy_file_mounts(config["file_mounts"])
    python = "cd && .normsweep/venv/bin/python"
    for revision in ("first", "second"):
        (host.home / ".normsweep/source/sweep/revision.py").write_text(f"print('{revision}')")
        host.run_command(" && ".join(config["worker_setup_commands"]))
        assert host.run_command(f"{python} -m normsweep.revision") == f"{revision}\n"
    assert "2." in host.run_command("~/.normsweep/bin/ray --version")
    for module in ("pytest", "boto3", "mlflow", "onnx", "tensorboard", "wandb"):
        assert "ModuleNotFoundError" in host.run_command(f"{python} -c 'import {module}'", 1)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_extras_run_outside_the_checkout(host_with_uv, package_index, source):
    host, directory = host_with_uv, host_with_uv.home / "work"
    host.environment |= {
        "PATH": f"{host.home}/venv/bin:{host.environment['PATH']}",
        "UV_DEFAULT_INDEX": f"{package_index.as_uri()}/simple",
        "ORT_DISABLE_TELEMETRY": "1",
        "WANDB_MODE": "offline",
    }
    if source == "wheel":
        host.run_command("uv build --wheel --python python3 --out-dir ~")
        url = next(host.home.glob("*.whl")).as_uri()
    else:
        identity = "-c user.name=test -c user.email=test@example.org"
        host.run_command(f"git init && git add . && git {identity} commit -m Test")
        url = f"git+{host.checkout.as_uri()}"
    host.run_command(
        "uv venv --no-project --python python3 ~/venv && "
        f"uv pip install --python ~/venv 'normsweep[onnx,tensorboard,wandb] @ {url}' pip"
    )
    shutil.rmtree(host.checkout)
    host.checkout = directory  # the working directory of further commands
    for index in range(4):
        for kind, array in zip(("images", "labels"), create_phantom(index), strict=True):
            save_scan(directory / f"scans/{kind}/case{index}.nii.gz", array)
    trackers = ["tensorboard", "mlflow", "wandb"]
    train = {"largest_component": [False, True], "steps": 150, "dice_weight": 1}
    write_sweep_file(directory, "scans.h5", folds=2, train=train, tracking=trackers)
    host.run_command("normsweep import scans scans.h5 --class-name 1=lesion")

    run_sweep = "normsweep run sweep.yaml --out out --cpus 1 --gpus 0"
    output = host.run_command(run_sweep, expected_status=2)
    host.run_command(re.search(r"tracking: mlflow .* Install it with: (.*)", output)[1])
    host.run_command(run_sweep)
    assert "tracking:" not in host.run_command(run_sweep)  # waits for a tracker that is behind
    for name in trackers:
        [journal] = directory.glob(f"out/tracking/{name}/sent-*.jsonl")
        assert journal.read_text().count('"done"') >= 4

    host.run_command("normsweep export out ensemble.safetensors --ensemble --rank 1 --gpus 0")
    host.run_command("normsweep export out model.safetensors --onnx model.onnx --rank 1 --gpus 0")
    host.run_command(
        "normsweep predict ensemble.safetensors scans/images masks --tta --probabilities"
    )
    assert len(list(directory.glob("masks/*"))) == 8
    assert "lesion" in host.run_command("normsweep score masks scans.h5 --against out")
    (directory / "use_models.py").write_text(USE_MODELS)
    assert f"{host.home}/venv/" in host.run_command("python use_models.py")


@pytest.mark.slow
def test_aws_head_setup_installs_what_the_autoscaler_imports(host_with_uv):
    host, config = host_with_uv, read_cluster_file(AWS_FILE)
    host.copy_file_mounts(config["file_mounts"])
    write_script(host.bin / "sudo", "exit 0")  # the next test covers the apt-get command
    write_script(host.bin / "pip", "exit 1")  # as on Ubuntu 24.04, under PEP 668
    host.run_command(" && ".join(config["head_setup_commands"]))
    code = "import ray.autoscaler._private.aws.node_provider as p; print(p.AWSNodeProvider)"
    assert "AWSNodeProvider" in host.run_command(f"~/.normsweep/venv/bin/python -c '{code}'")


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt-get")
@pytest.mark.parametrize("lock_file", ["var/lib/apt/lists/lock", "var/cache/apt/archives/lock"])
def test_aws_setup_waits_for_apts_locks(host, lock_file):
    """Runs the real apt-get in a root directory with no sources and python3-venv installed."""
    root = host.home / "apt"
    for directory in ("var/lib/apt/lists/partial", "var/cache/apt/archives/partial", "etc/apt"):
        (root / directory).mkdir(parents=True)
    (root / "etc/apt/sources.list").touch()
    (root / "status").write_text(
        "Package: python3-venv\nStatus: install ok installed\nArchitecture: all\nVersion: 1\n"
    )
    (root / "apt.conf").write_text(f'Dir "{root}";\nDir::State::status "{root}/status";\n')
    host.environment["APT_CONFIG"] = str(root / "apt.conf")
    write_script(host.bin / "sudo", 'exec "$@"')
    with (root / lock_file).open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        process = host.start_command(read_cluster_file(AWS_FILE)["setup_commands"][0])
        assert any(f"Could not get lock {lock.name}" in line for line in process.stdout)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
