"""Time `import` on a Decathlon task against a plain loop, and against decoding alone.

python benchmarks/importing.py ../shared/data/Task04_Hippocampus
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import nibabel
import numpy as np

from normsweep import import_store
from normsweep.utils.cgroups import count_usable_cpus

Pairs = list[tuple[Path, Path]]


class Times(NamedTuple):
    wall: float
    cpu: float  # of this process


def convert_serially(pairs: Pairs, store: Path) -> None:
    """A conversion script: no checks, no hash, no fsync and, like a store, no compression."""
    with h5py.File(store, "w") as file:
        for image, mask in pairs:
            group = file.create_group(image.name)
            group["image"] = np.asanyarray(nibabel.load(image).dataobj).T
            group["mask"] = np.asanyarray(nibabel.load(mask).dataobj).T.astype(np.uint8)


def decode_pair(pair: tuple[Path, Path]) -> int:
    return sum(np.asanyarray(nibabel.load(path).dataobj).size for path in pair)


def decode_in_processes(pairs: Pairs) -> None:
    with ProcessPoolExecutor(count_usable_cpus(), multiprocessing.get_context("fork")) as pool:
        list(pool.map(decode_pair, pairs, chunksize=8))


def decode_in_threads(pairs: Pairs) -> None:
    with ThreadPoolExecutor(count_usable_cpus()) as pool:
        list(pool.map(decode_pair, pairs))


def create_linked_copy(pairs: Pairs, directory: Path, times: int) -> Path:
    """Each copy is another case of the same subject, or import would refuse the duplicates."""
    for side, name in enumerate(("images", "labels")):
        (directory / name).mkdir(parents=True)
        for pair in pairs:
            for copy in range(times):
                (directory / name / f"{copy}-{pair[0].name}").symlink_to(pair[side].resolve())
    return directory


def time_jobs(jobs: dict[str, Callable[[], object]], rounds: int, store: Path) -> list[Times]:
    """Print each job's median times. They alternate, after a first round that warms the cache."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            store.unlink(missing_ok=True)
            wall, cpu = time.perf_counter(), time.process_time()
            job()
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = []
    for name, samples in times.items():
        wall, cpu = map(statistics.median, zip(*samples[1:], strict=True))
        print(f"{name:28} {wall:7.2f} s   ({cpu:.2f} s of CPU in this process)")
        medians.append(Times(wall, cpu))
    return medians


def measure_peak_megabytes(job: Callable[[], object]) -> float:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-scaling", action="store_true", help="skip ten times the data")
    args = parser.parse_args()
    masks = sorted((args.task / "labelsTr").glob("[!.]*.nii.gz"))
    pairs = [(args.task / "imagesTr" / mask.name, mask) for mask in masks]
    print(f"{len(pairs)} volumes, {count_usable_cpus()} cores")
    with tempfile.TemporaryDirectory() as temporary_directory:
        store = Path(temporary_directory, "store.h5")
        jobs = {
            "plain nibabel and h5py loop": lambda: convert_serially(pairs, store),
            "decoding, in processes": lambda: decode_in_processes(pairs),
            "decoding, in threads": lambda: decode_in_threads(pairs),
            "import": lambda: import_store(args.task, store),
        }
        loop, processes, threads, ours = time_jobs(jobs, args.rounds, store)
        print(f"import is {loop.wall / ours.wall:.2f} times as fast as the loop")
        print(f"the loop takes {loop.cpu / ours.cpu:.2f} times the CPU time of import")
        decoding = min(processes.wall, threads.wall)
        print(f"import takes {ours.wall / decoding:.2f} times as long as decoding\n")
        if args.no_scaling:
            return
        copies = {n: create_linked_copy(pairs, store.with_name(str(n)), n) for n in (1, 10)}
        jobs = {
            f"import, {n}x the data": lambda directory=directory: import_store(
                directory, store, subject=r"-(.*)\.nii", overwrite=True
            )
            for n, directory in copies.items()
        }
        once, tenfold = time_jobs(jobs, 1, store)
        print(f"ten times the data takes {tenfold.wall / once.wall:.1f} times as long")
        print(
            "peak memory:",
            " and ".join(f"{measure_peak_megabytes(j):.0f} MB" for j in jobs.values()),
        )


if __name__ == "__main__":
    main()
