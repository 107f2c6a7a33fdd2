"""An import uses no more threads than it has CPUs."""

import os
import subprocess
import sys
import threading
import time

import pytest
from scans import save_volumes

from normsweep.datasets.importing import parallel


@pytest.mark.parametrize("cpu_count", [1, 3])
def test_the_thread_count_follows_the_cpu_quota(monkeypatch, cpu_count):
    def identify_thread(task):
        time.sleep(0.002)
        return task, threading.get_ident()

    monkeypatch.setattr(parallel, "count_usable_cpus", lambda: cpu_count)
    results = parallel.map_parallel(identify_thread, range(20), lambda _: 1)
    tasks, threads = zip(*results, strict=True)
    assert tasks == tuple(range(20)) and len(set(threads)) <= cpu_count
    assert (set(threads) == {threading.get_ident()}) == (cpu_count == 1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it lists /proc/self/task")
@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".tif"])
def test_no_library_starts_a_thread_under_a_quota_of_one_cpu(tmp_path, extension):
    code = (
        "import os, sys; from normsweep.utils import cgroups;"
        "cgroups.read_cgroup_limits = lambda *_: [['100000', '100000']];"
        "from normsweep.cli import app; app(sys.argv[1:], standalone_mode=False);"
        "print(len(os.listdir('/proc/self/task')))"
    )
    arguments = ["import", save_volumes(tmp_path / "data", extension), tmp_path / "s.h5"]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment)
    assert output.split()[-1] == b"1"
