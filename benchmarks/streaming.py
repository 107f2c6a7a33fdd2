"""One trial on a store ten times the size of the paper's aorta set (36 GB), under a memory cap."""

import argparse
import json
import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from normsweep.config.loader import read_settings
from normsweep.config.resolver import resolve_sweep
from normsweep.datasets import Store
from normsweep.datasets.catalog import CaseMetadata
from normsweep.datasets.geometry import Preprocessing
from normsweep.datasets.store_writer import pack_case, write_store
from normsweep.resources.estimates import ResourceRequest
from normsweep.scheduling.scheduler import Scheduler
from normsweep.storage.sweep_directory import SweepDirectory
from normsweep.training.worker import Worker

SLICES, SIDE, MEMORY_LIMIT = 232, 512, 4 * 2**30
KEYS = {"norms": "in", "batch_sizes": 8, "lrs": 0.5, "model": {"levels": 2, "features": 4}}


def generate_cases(subjects):
    """A bright tube in noise. Every subject has the same one: only the size matters here."""
    y, x = np.ogrid[:SIDE, :SIDE]
    mask = np.broadcast_to(np.hypot(y - 250, x - 270) < 90, (SLICES, SIDE, SIDE)).astype(np.uint8)
    image = np.random.default_rng(0).integers(-99, 99, mask.shape, np.int16) + 300 * mask.astype(
        "i2"
    )
    packed = pack_case(
        CaseMetadata(id="", subject="", volume=True), image[:, None], mask, Preprocessing()
    )
    for number in range(subjects):
        case = packed.case.model_copy(update={"id": str(number), "subject": str(number)})
        yield replace(packed, case=case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=200)
    subjects = parser.parse_args().subjects
    with tempfile.TemporaryDirectory() as directory:
        store, file = Path(directory, "s.h5"), Path(directory, "sweep.yaml")
        write_store(store, generate_cases(subjects), hounsfield=True, synthetic=True)
        keys = KEYS | {"store": str(store), "folds": subjects // 2, "train": {"steps": 150}}
        file.write_text(json.dumps(keys))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
        started = time.perf_counter()
        Store(store).verify()
        verified = time.perf_counter()
        sweep = resolve_sweep(read_settings(file), Store(store), "fp32")
        job = Scheduler(SweepDirectory(directory), sweep).start_next_job()
        *_, (outcome,) = Worker(sweep, store, ResourceRequest(1, 0)).run_job(
            job, lambda trial: None
        )
        record = outcome.record
        assert record.status == "done", record.error
        print(
            f"{subjects * SLICES:,} slices, {store.stat().st_size / 1e9:.1f} GB, "
            f"cap {MEMORY_LIMIT / 2**30:g} GiB: "
            f"verified in {verified - started:.0f} s, {record.steps} steps in "
            f"{record.training_seconds:.0f} s, DSC {record.get_scores(None).get_mean():.3f}"
        )


if __name__ == "__main__":
    main()
