"""The CPUs that this process may use, and the control groups that limit it."""

import os
import re
from pathlib import Path


def count_usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for fields in read_cgroup_limits(root, "cpu", "max", "cfs_quota_us", "cfs_period_us"):
        cpus = min(cpus, max(1, int(fields[0]) // int(fields[1])))
    return cpus


def read_cgroup_limits(root: Path, controller: str, *files: str) -> list[list[str]]:
    """The fields of `files`, for each of this process's groups and ancestors with a limit."""
    directories = []
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:  # version 1, or version 2
            mount_point, leaf = _locate_cgroup(root, controllers, Path(path))
            directories += [root / mount_point.lstrip("/") / p for p in (leaf, *leaf.parents)]
    groups = (
        " ".join(_read_text(directory / f"{controller}.{name}") for name in files).split()
        for directory in directories
    )
    return [fields for fields in groups if fields and fields[0].isdigit()]  # not "max" or -1


def _locate_cgroup(root: Path, controllers: str, group: Path) -> tuple[str, Path]:
    """The mount point of a hierarchy, and `group` below it. A container mounts only a subtree."""
    expected = {"cgroup", *controllers.split(",")} if controllers else {"cgroup2"}
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        subtree, mount_point = mount.split()[3:5]
        if expected <= set(re.split("[ ,]", file_system)) and group.is_relative_to(subtree):
            return mount_point, group.relative_to(subtree)
    return f"/sys/fs/cgroup/{controllers}", group.relative_to("/")


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # not Linux, no such limit, or no permission
        return ""
