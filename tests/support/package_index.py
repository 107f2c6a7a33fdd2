"""A package index on disk that serves this environment's distributions, for offline installs.

Each wheel has the real metadata and scripts, so pip and uv resolve the real dependencies. Instead
of the code it has a .pth file, which points to symlinks to that distribution's top-level modules.
A venv installed from the index can therefore import only what was installed into it.
"""

import sysconfig
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

_SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
_WHEEL_METADATA = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_index(directory: Path) -> None:
    """Writes a PEP 503 index to `directory`/simple."""
    for distribution in metadata.distributions(path=[str(_SITE_PACKAGES)]):
        name = canonicalize_name(distribution.name)
        if name == "normsweep":
            continue
        module_directory = directory / "modules" / name
        _link_modules(distribution, module_directory)
        wheel = _write_wheel(distribution, module_directory, directory / "simple" / name)
        wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>\n')


def _link_modules(distribution, module_directory):
    module_directory.mkdir(parents=True)
    top_level = {line.partition(",")[0].partition("/")[0] for line in _read_record(distribution)}
    for name in top_level - {"..", "__pycache__"}:
        if not name.endswith((".dist-info", ".pth")):
            (module_directory / name).symlink_to(_SITE_PACKAGES / name)


def _read_record(distribution):
    # `distribution.files` would stat each of about 60,000 files.
    return [line.removeprefix('"') for line in distribution.read_text("RECORD").splitlines()]


def _write_wheel(distribution, module_directory, output_directory):
    stem = f"{module_directory.name.replace('-', '_')}-{distribution.version}"
    files = {
        f"{stem}.pth": f"{module_directory}\n",
        f"{stem}.dist-info/METADATA": distribution.read_text("METADATA"),
        f"{stem}.dist-info/WHEEL": _WHEEL_METADATA,
        f"{stem}.dist-info/entry_points.txt": distribution.read_text("entry_points.txt") or "",
    }
    output_directory.mkdir(parents=True)
    path = output_directory / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
        if distribution.name == "uv":  # a native executable, not an entry point
            wheel.write(Path(sysconfig.get_path("scripts"), "uv"), f"{stem}.data/scripts/uv")
        record = f"{stem}.dist-info/RECORD"
        wheel.writestr(record, "".join(f"{name},,\n" for name in [*wheel.namelist(), record]))
    return path
