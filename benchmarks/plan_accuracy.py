"""Compare `plan`'s estimate with real sweeps of different shapes, on one core without Ray.

Both are measured in CPU time, so that other processes matter little. A virtual machine's speed
still varies from second to second, so `plan` runs before and after the sweep.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import normsweep
from normsweep.datasets.phantoms import write_phantoms
from normsweep.scheduling.local_runner import run_in_process

LIMITS = {"cpus": 1, "gpus": 0}
SMALL = {"levels": 4, "features": 8}
ADAMW, PATCHES = {"optimizer": "adamw", "dice_weight": 1}, {"patch_size": 96}
SHAPES = {  # the side of a slice, the steps of a trial, and other keys of the sweep file
    "grouped": (64, 60, {"norms": ["none", "bn", "gn"], "batch_sizes": [1], "model": SMALL}),
    "small-batch16": (64, 20, {"norms": ["none", "in"], "batch_sizes": [16], "model": SMALL}),
    "wide": (64, 15, {"norms": ["bn", "gn"], "batch_sizes": [1]}),
    "published": (256, 8, {"norms": ["in"], "batch_sizes": [1]}),
    "published-batch8": (256, 2, {"norms": ["in"], "batch_sizes": [8]}),
    "frn-adamw": (96, 25, {"norms": ["frn"], "batch_sizes": [4], "model": SMALL, "train": ADAMW}),
    "patches": (160, 25, {"norms": ["bn"], "batch_sizes": [2], "model": SMALL, "train": PATCHES}),
}


def time_plan(sweep, directory):
    """The CPU seconds of `plan` itself, and its estimate."""
    started = time.process_time()
    with patch("time.perf_counter", time.process_time):
        estimate = normsweep.plan(sweep, directory / "unused", **LIMITS).worker_seconds.sum()
    return time.process_time() - started, estimate


def compare_times(directory, side, steps, keys):
    """The results of `time_plan`, and the CPU seconds of the sweep."""
    write_phantoms(store := directory / "store.h5", subjects=6, slices=3, size=side)
    sweep = {"store": str(store), "folds": 2, "groups": 4, "lrs": 0.01} | keys
    sweep["train"] = {"steps": steps} | keys.get("train", {})
    before, started = time_plan(sweep, directory), time.process_time()
    normsweep.run(sweep, directory / "out", **LIMITS, quiet=True, runner=run_in_process)
    actual = time.process_time() - started
    return before, time_plan(sweep, directory), actual


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="|".join(SHAPES))
    assert normsweep.plan and normsweep.run  # imported before anything is timed
    print(f"{'CPU seconds':18}{'plan':>8}{'sweep':>8}{'error before':>14}{'error after':>14}")
    for name in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as directory:
            *plans, actual = compare_times(Path(directory), *SHAPES[name])
        errors = "".join(f"{estimate / actual - 1:+14.0%}" for _, estimate in plans)
        print(f"{name:18}{plans[0][0]:8.1f}{actual:8.1f}{errors}", flush=True)


if __name__ == "__main__":
    main()
