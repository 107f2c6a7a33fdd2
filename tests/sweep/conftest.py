import pytest

from normsweep.config.resolver import resolve_sweep
from normsweep.config.schema import Settings
from normsweep.datasets.phantoms import write_phantoms
from normsweep.datasets.store import Store
from normsweep.scheduling.scheduler import Scheduler
from normsweep.scheduling.worker_pool import Capacity, WorkerPool
from normsweep.storage.sweep_directory import SweepDirectory


class InMemoryDirectory(SweepDirectory):
    def write_artifact(self, kind, trial, content):
        """The scheduler's records in memory suffice."""

    def write_sweep(self, sweep):
        """So does its sweep."""


@pytest.fixture(scope="session")
def create_pool(tmp_path_factory):
    path = tmp_path_factory.mktemp("pool") / "store.h5"
    write_phantoms(path, subjects=6, slices=2, size=256)

    def create_pool(devices, precision="fp32", max_cpus=None, max_gpus=None, **keys):
        keys = {"norms": ["in"], "batch_sizes": [1], "lrs": [0.1]} | keys
        with Store(path) as store:
            sweep = resolve_sweep(Settings(store=path, **keys), store, precision)
        on_gpu = devices[0].gpu_id is not None
        scheduler = Scheduler(InMemoryDirectory(path.parent), sweep, on_gpu=on_gpu)
        pool = WorkerPool(scheduler, max_cpus, max_gpus)
        pool.set_capacity(Capacity(tuple(devices)))
        return pool

    return create_pool
