"""The sweeps that every contender runs."""

import json
from dataclasses import dataclass
from pathlib import Path

from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.config.spec import Sweep
from normsweep.datasets import Store
from normsweep.datasets.phantoms import write_phantoms


@dataclass(frozen=True)
class Work:
    size: int
    batch_size: int
    subjects: int
    slices: int  # of each subject
    keys: dict

    def write(self, directory: Path, small_store: Path | None) -> Path:
        """The sweep file. Phantoms stand in for scans: the time does not depend on the content."""
        store = small_store if self.size == 64 else None
        if not store:
            store = directory / "phantoms.h5"
            write_phantoms(store, subjects=self.subjects, slices=self.slices, size=self.size)
        file = directory / "sweep.yaml"
        keys = {"store": str(store.resolve()), "batch_sizes": self.batch_size, **self.keys}
        file.write_text(json.dumps(keys))
        return file


def read_sweep(file: Path, precision: str = "fp32") -> Sweep:
    settings = read_settings(file)
    return resolve_sweep(settings, Store(settings.store), precision)


def _create_small_work(batch_size: int, lrs: list[float]) -> Work:
    """At LRs where no trial ends early, so that all contenders take the same steps."""
    keys = {"norms": ["in", "bn"], "lrs": lrs, "model": {"levels": 4, "features": 8}}
    return Work(64, batch_size, 44, 18, keys | {"train": {"rotate_max": 20, "rotate_step": 20}})


def _create_published_work(
    size: int, batch_size: int, steps: int, slices: int, seeds: int = 1
) -> Work:
    keys = {"norms": "in", "lrs": 0.1, "folds": 2, "seeds": list(range(seeds))}
    return Work(size, batch_size, 6, slices, keys | {"train": {"steps": steps}})


GPU_MEMBER_COUNT = 15  # a configuration of the published grid: 5 LRs on 3 folds
ON_CPU = {
    "small-1": _create_small_work(1, [0.05, 0.1]),
    "small-16": _create_small_work(16, [0.1, 0.5]),
    "published-1": _create_published_work(256, 1, steps=300, slices=4),
    "published-16": _create_published_work(256, 16, steps=18, slices=4),
}
ON_GPU = {
    f"gpu-{size}-{batch_size}": _create_published_work(
        size, batch_size, 32_000 // batch_size, 40, seeds=2
    )
    for size, batch_size in [(256, 1), (256, 16), (256, 32), (512, 8), (512, 16)]
}
