"""`plan`: the trial counts, time and memory of a sweep on this machine."""

import heapq
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from normsweep.commands.run import get_sweep_directory, load_sweep
from normsweep.config.loader import SweepSource
from normsweep.config.parameter_count import count_parameters
from normsweep.resources import estimates
from normsweep.resources.hardware import Machine, detect_machine
from normsweep.scheduling.job_formation import WorkerLoad, get_work_limit
from normsweep.scheduling.progress import TrialCounts, count_trials
from normsweep.scheduling.scheduler import Scheduler
from normsweep.search import get_trial_bounds
from normsweep.training.profiler import Profiler
from normsweep.tuning.callback_loader import load_callback_class
from normsweep.utils.dataframes import build_dataframe

_RAY_START_SECONDS = 5


class _Simulation(NamedTuple):
    makespan: float
    balanced_seconds: float  # the makespan if no worker were ever idle
    worker_seconds: dict[str, float]  # by configuration key
    job_sizes: dict[str, int]  # of each configuration's largest job


def plan(
    sweep_file: SweepSource,
    out: str | Path | None = None,
    *,
    cpus: int | None = None,
    gpus: int | None = None,
) -> pd.DataFrame:
    """Estimate a sweep by timing a few real steps. Nothing is written.

    Args:
        sweep_file, out, cpus, gpus: As for `run`.

    Returns:
        One row per configuration; for an adaptive search, up to the current round. `attrs` has the
        counts `trials`, `done`, `min_trials` and `max_trials`; the remaining `seconds` (an upper
        bound for an adaptive search) and `min_seconds`; `budget_seconds`, which is what remains of
        `budget.hours`; and the `search`, the `machine` and the `precision`.

    Raises:
        SweepError: The input is invalid, or the machine cannot run the sweep.
    """
    directory, machine = get_sweep_directory(sweep_file, out), detect_machine(cpus, gpus)
    sweep = load_sweep(sweep_file, directory, lambda: machine)
    estimates.check_resources(machine, sweep)
    for name in sweep.settings.callbacks:
        load_callback_class(name, sweep.sources)
    scheduler = Scheduler(directory, sweep, on_gpu=bool(machine.gpus))
    counts = {key: count_trials(scheduler, key) for key in scheduler.configurations}
    known_count = sum(count.total for count in counts.values())
    request_count = sum(map(len, scheduler.requests.values()))
    bounds = get_trial_bounds(sweep) if request_count else (0, 0)
    if sweep.trial_budget or not request_count:
        bounds = max(bounds[0], known_count), max(bounds[1], known_count)
    simulation = _simulate_jobs(scheduler, machine, counts)
    rows = []
    for configuration in sweep.configurations:
        count = counts[configuration.key]
        resources = estimates.get_resource_request(machine, sweep, configuration)
        concurrent_count = estimates.count_workers(machine, resources)
        if scheduler.uses_populations:
            max_members = estimates.estimate_max_members(machine, sweep, configuration)
            member_count = min(simulation.job_sizes.get(configuration.key, 1), max_members)
            concurrent_count = min(count.total, concurrent_count * member_count)
        row = {
            "steps": round(sum(configuration.steps) / len(configuration.steps)),
            "trials": count.total,
            "done": count.done,
            "memory_gib": estimates.estimate_peak_memory(sweep, configuration) / 2**30,
            "at_once": concurrent_count,
            "worker_seconds": simulation.worker_seconds[configuration.key],
            "parameters": count_parameters(sweep, configuration),
        }
        rows.append(sweep.describe_row(configuration, None) | row)
    table = build_dataframe(rows).drop(columns="bn_stats")
    seconds = simulation.makespan + _RAY_START_SECONDS if simulation.makespan else 0.0
    # A trial of a later adaptive round takes as long as the mean trial of this round.
    trial_seconds = simulation.balanced_seconds / max(request_count, 1) if sweep.trial_budget else 0
    min_seconds, seconds = (seconds + (count - known_count) * trial_seconds for count in bounds)
    table.attrs = {
        "seconds": seconds,
        "min_seconds": min_seconds,
        "budget_seconds": scheduler.remaining_seconds if sweep.settings.budget.hours else None,
        "trials": bounds[1] if sweep.trial_budget else known_count,
        "min_trials": bounds[0],
        "max_trials": bounds[1],
        "search": sweep.settings.search,
        "done": sum(count.done for count in counts.values()),
        "machine": str(machine),
        "precision": sweep.precision,
    }
    return table


def _simulate_jobs(
    scheduler: Scheduler, machine: Machine, counts: dict[str, TrialCounts]
) -> _Simulation:
    """The trials that a race or Optuna requires now approximate its later ones."""
    sweep, profiler = scheduler.sweep, Profiler(scheduler.sweep)
    scales = {key: counts[key].remaining / len(r) for key, r in scheduler.requests.items()}
    waiting = chain(*map(scheduler.get_waiting_requests, scheduler.requests))
    waiting_work = sum(map(scheduler.get_remaining_work, waiting))
    worker_seconds, job_sizes = defaultdict[str, float](float), dict[str, int]()
    # For each resource request, a heap of its workers' (end time, work per second).
    pools: dict[estimates.ResourceRequest, list[tuple[float, float]]] = {}
    while offer := next(scheduler.list_offers(), None):
        first = scheduler.configurations[offer.trials[0].configuration]
        resources = estimates.get_resource_request(machine, sweep, first)
        workers = pools.setdefault(
            resources, [(0, 0)] * estimates.count_workers(machine, resources)
        )
        now, _ = heapq.heappop(workers)
        loads = [WorkerLoad((end_time - now) * rate) for end_time, rate in workers]
        job = scheduler.start_job(offer, get_work_limit(waiting_work, 1, loads))
        size, seconds = len(job.requests), 0.0
        for key, trial_count in Counter(trial.configuration for trial in job.trials).items():
            job_seconds = profiler.estimate_job_seconds(
                scheduler.configurations[key], resources, size
            )
            worker_seconds[key] += (share := job_seconds * trial_count * scales[key] / size)
            job_sizes[key] = max(job_sizes.get(key, 1), size)
            seconds += share
            # Otherwise every later offer would scan the started trials again.
            scheduler.requests[key] = list(scheduler.get_waiting_requests(key))
        work = sum(map(scheduler.get_remaining_work, job.requests))
        waiting_work -= work
        heapq.heappush(workers, (now + seconds, work / seconds))
    end_times = [[end_time for end_time, _ in workers] for workers in pools.values()]
    makespan, balanced_seconds = sum(map(max, end_times)), sum(map(fmean, end_times))
    return _Simulation(makespan, balanced_seconds, worker_seconds, job_sizes)
