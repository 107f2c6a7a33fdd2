"""The same trials, side by side: plain Ray Tune, MONAI at its best, and normsweep."""

import argparse
import contextlib
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import plain
import psutil
import steps
from work import ON_CPU, ON_GPU, read_sweep

import normsweep
from normsweep.resources.hardware import detect_machine, get_cpu_model
from normsweep.tuning.launch import get_local_environment

HERE = Path(__file__).resolve().parent
STEP_CONTENDERS = ["stock", "normsweep-torch"]  # on a GPU; they have no whole sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ON_CPU | ON_GPU)}")
    parser.add_argument("--store", type=Path, help="a 64x64 store for the small rows")
    parser.add_argument("--steps-only", action="store_true", help="skip the sweeps, which need Ray")
    parser.add_argument("--warm-up", action="store_true", help="only fill the compilers' caches")
    parser.add_argument("--skip", nargs="+", default=[], help="contenders to leave out")
    options = parser.parse_args()
    machine = detect_machine()
    rows = options.rows or (ON_GPU if machine.gpus else ON_CPU)
    with tempfile.TemporaryDirectory() as directory:
        files = {row: write_work(row, Path(directory), options.store) for row in rows}
        if options.warm_up:
            warm_up(files.values())
            return
        print(f"{get_cpu_model()}: {machine}")
        print("| work | contender | step ms | x floor | sweep s | plain / this | peak GiB | DSC |")
        for row, file in files.items():
            compare_contenders(row, file, options.steps_only, options.skip)


def write_work(row: str, directory: Path, store: Path | None) -> Path:
    (directory / row).mkdir()
    file = (ON_CPU | ON_GPU)[row].write(directory / row, store)
    plain.write_slices(read_sweep(file), file.with_name("slices.h5"))
    return file


def warm_up(files) -> None:
    """Compile for all contenders at once, which takes a core and a minute each."""
    contenders = [*STEP_CONTENDERS, "normsweep"]
    with ThreadPoolExecutor() as pool:
        pairs = itertools.product(contenders, files)
        list(pool.map(lambda pair: steps.fill_caches(*pair), pairs))


def compare_contenders(row: str, file: Path, steps_only: bool, skipped: list[str]) -> None:
    device = "cuda" if row in ON_GPU else "cpu"
    contenders = ["plain", "with_monai"] if importlib.util.find_spec("monai") else ["plain"]
    if steps_only and device == "cuda":
        contenders += STEP_CONTENDERS
    floor, reference = steps.measure_floor_seconds(file, device), None
    for contender in [name for name in [*contenders, "normsweep"] if name not in skipped]:
        step = steps.measure_step_seconds(contender, file, device)
        seconds, peak, dsc = (step, 0, 0) if steps_only else time_sweep(contender, file, device)
        reference = reference or seconds
        cells = [row, contender, f"{step * 1e3:.4g}", f"{step / floor:.1f}", f"{seconds:.0f}"]
        cells += [f"{reference / seconds:.2f}", f"{peak / 2**30:.1f}", f"{dsc:.3f}"]
        if steps_only:
            cells[4] = cells[6] = cells[7] = ""
        print("|", " | ".join(cells), "|", flush=True)


def time_sweep(module: str, file: Path, device: str) -> tuple[float, int, float]:
    """Seconds from the command to its exit, the peak memory of its processes, and the slice DSC."""
    output_directory, log = file.with_name("out"), file.with_name("log")
    command = [HERE / "baseline_sweep.py", module, file, device]
    if module == "normsweep":
        command = [
            "-m",
            "normsweep",
            "run",
            file,
            "--out",
            output_directory,
            *["--gpus", "0"] * (device == "cpu"),
        ]
    environment = get_local_environment()
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(HERE), environment["PYTHONPATH"]])
    )
    peak, started = 0, time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, *command], env=environment, stdout=output, stderr=subprocess.DEVNULL
        )
        while True:
            with contextlib.suppress(psutil.TimeoutExpired):
                status = process.wait(2)
                break
            with contextlib.suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in processes))
    seconds = time.perf_counter() - started
    assert status == 0, f"{command} failed"
    if module != "normsweep":
        return seconds, peak, float(log.read_text().split()[-1])
    trials = normsweep.trials(output_directory)
    assert (trials.status == "done").all(), "a trial ended early, so the work was not the same"
    return seconds, peak, trials[trials.bn_stats != "train"].slice_dsc_mean.mean()


if __name__ == "__main__":
    main()
