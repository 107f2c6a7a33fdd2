"""Copies of the checkout, and home directories to install them in without a network."""

import shutil
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
BASE_PYTHON = Path(sys.base_prefix, "bin", f"python{PYTHON_VERSION}")

_DIRECTORIES = ("sweep", "models", "datasets", "examples", "scripts")
_FILES = ("pyproject.toml", "constraints.txt", "README.md", "LICENSE", "Makefile", "cluster.yaml")


def copy_checkout(target: Path) -> Path:
    for name in _DIRECTORIES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(CHECKOUT / name, target / name, ignore=ignore)
    for name in (*_FILES, ".python-version"):
        shutil.copy(CHECKOUT / name, target)
    return target


def create_home(home: Path, package_index: Path) -> Path:
    """Points pip at `package_index`, and links this Python version into ~/.local/bin."""
    (home / ".config/pip").mkdir(parents=True)
    (home / ".config/pip/pip.conf").write_text(
        f"[global]\nindex-url = {package_index.as_uri()}/simple\n"
        "disable-pip-version-check = true\n"
        "extra-index-url =\nfind-links =\n"  # override the system's configuration
    )
    (home / ".config/uv").mkdir()
    (home / ".config/uv/uv.toml").write_text('offline = true\npython-downloads = "never"\n')
    (home / ".local/bin").mkdir(parents=True)
    (home / ".local/bin" / BASE_PYTHON.name).symlink_to(BASE_PYTHON)
    return home
