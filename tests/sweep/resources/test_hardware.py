import os
import subprocess
import sys

import pytest

from normsweep.resources.hardware import count_usable_cpus, get_usable_memory


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/cpu.max": "150000 100000\n",
            "sys/fs/cgroup/job/memory.max": "5000000\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "5000000\n",
        },
        {  # a container's subtree, with the controllers in another order than in the mount point
            "proc/self/cgroup": "4:memory:/docker/c1/my job\n3:cpuacct,cpu:/docker/c1/my job\n",
            "proc/self/mountinfo": (
                "30 2 0:31 /docker/c1 /groups/cpuset rw - cgroup cgroup rw,cpuset\n"
                "31 2 0:32 /docker/c1 /groups/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
                "32 2 0:33 /docker/c1 /groups/memory rw shared:7 - cgroup cgroup rw,memory\n"
            ),
            "groups/cpu,cpuacct/cpu.cfs_quota_us": "400000\n",
            "groups/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "groups/cpu,cpuacct/my job/cpu.cfs_quota_us": "20000\n",
            "groups/cpu,cpuacct/my job/cpu.cfs_period_us": "100000\n",
            "groups/memory/my job/memory.limit_in_bytes": "5000000\n",
        },
        {  # a cgroup namespace
            "proc/self/cgroup": "0::/\n",
            "proc/self/mountinfo": "30 2 0:31 / /groups rw - cgroup2 none rw\n",
            "groups/cpu.max": "100000 100000\n",
            "groups/memory.max": "5000000\n",
        },
    ],
)
def test_control_group_limits_are_respected(tmp_path, monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (count_usable_cpus(tmp_path), get_usable_memory(tmp_path)) == (1, 5_000_000)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity here")
def test_affinity_is_respected():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from normsweep.resources.hardware import count_usable_cpus; print(count_usable_cpus())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1\n"
