"""A version string with a source hash, since checkouts of one version can differ."""

import hashlib
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

from normsweep.utils.errors import SweepError

_PACKAGES = ("normsweep", "normsweep.datasets", "normsweep.models")  # separate in a checkout


class VersionMismatch(SweepError):
    """A node has a different source version."""


@cache
def get_source_version() -> str:
    """Such as "0.1.0 (source 1f0c9a2e)"."""
    roots = (Path(import_module(name).__path__[0]) for name in _PACKAGES)
    # Other directories, such as Jupyter's .ipynb_checkpoints, never reach a node.
    packages = {marker.parent for root in roots for marker in root.rglob("__init__.py")}
    files = (path for package in packages for path in package.glob("[!.]*.py"))
    sources = sorted(path.read_bytes().replace(b"\r\n", b"\n") for path in files)
    digest = hashlib.sha256(b"\0".join(sources)).hexdigest()
    return f"{metadata.version('normsweep')} (source {digest[:8]})"


def check_source_version(expected: str, actual: str, node: str) -> None:
    if actual != expected:
        installed = "no normsweep" if actual == "none" else f"normsweep {actual}"
        raise VersionMismatch(
            f"{node} has {installed}, but the sweep was started with {expected}. "
            "Install the same version on both, for example with `ray up` from this checkout."
        )
