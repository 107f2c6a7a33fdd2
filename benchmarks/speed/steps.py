"""Seconds per training step, batches included, each contender in fresh processes. Needs no Ray."""

import importlib
import itertools
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import stock
import torch
from torch.utils.flop_counter import FlopCounterMode
from work import GPU_MEMBER_COUNT, read_sweep

from normsweep.config.schema import ResourceSettings
from normsweep.models.training import Population
from normsweep.resources.estimates import ResourceRequest, get_fold_groups
from normsweep.training.engine_variants import create_engine
from normsweep.training.model_factory import build_network
from normsweep.training.torch_settings import use_training_settings
from normsweep.training.worker import Worker

SECONDS = {"cpu": 4, "cuda": 2}


def measure_step_seconds(contender, file, device):
    """For each trial, so trials that train together divide their time between them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_time_steps, contender, file, device).result()


def fill_caches(contender, file):
    """Compile what a contender needs on a GPU, with one member."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_compile_step, contender, file).result()


def _compile_step(contender, file):
    sweep, resources = read_sweep(file, "bf16"), ResourceRequest(1, 1)
    if contender == "stock":
        stock.Member(sweep.configurations[0].canvas[0], sweep.configurations[0].batch_size)
        return
    with use_training_settings(resources):
        trainer = Worker(sweep, sweep.settings.store, resources).create_trainer(
            sweep.configurations[0]
        )
        create_engine(trainer, "triton" if contender == "normsweep" else "compiled", 1)


def measure_floor_seconds(file, device):
    """A step's FLOPs over the best rate of a large matrix product on one core, or on the GPU."""
    sweep = read_sweep(file)
    configuration = sweep.configurations[0]
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        network = build_network(
            sweep.build_architecture(configuration.model_copy(update={"norm": "none"}))
        )
        network(torch.empty(configuration.batch_size, 1, *configuration.canvas)).sum().backward()
    torch.set_num_threads(1)
    side, dtype = (8192, torch.bfloat16) if device == "cuda" else (1024, torch.float32)
    a = torch.randn(side, side, device=device, dtype=dtype)
    # As a 1x1 convolution too: that is oneDNN's product, twice as fast as MKL's on AMD.
    pixels = a.view(16, -1, 8, side).permute(0, 3, 1, 2)
    products = [lambda: a @ a, lambda: torch.nn.functional.conv2d(pixels, a[..., None, None])]
    seconds = []
    for product in products * 10:
        started = time.perf_counter()
        product()[(0,) * 2].sum().item()
        seconds.append(time.perf_counter() - started)
    return counter.get_total_flops() / (2 * side**3 / min(seconds))


def _time_steps(contender, file, device):
    torch.set_num_threads(1)
    sweep = read_sweep(file, "bf16" if device == "cuda" else "fp32")
    if contender == "stock":
        return stock.time_best_step(sweep)
    resources = ResourceRequest(1, int(device == "cuda"))
    is_normsweep = contender.startswith("normsweep")
    with use_training_settings(resources) if is_normsweep else nullcontext():
        if is_normsweep:
            take_steps = _start_population(sweep, resources, contender.partition("-")[2] or "auto")
        else:
            take_steps = _start_baseline(contender, sweep, file, device)
        take_steps()
        taken, started = 0, time.perf_counter()
        while time.perf_counter() < started + SECONDS[device]:
            taken += take_steps()
        return (time.perf_counter() - started) / taken


def _start_population(sweep, resources, engine):
    """A function that takes some steps, and returns how many."""
    sweep, configuration = (
        sweep.with_settings(resources=ResourceSettings(engine=engine)),
        sweep.configurations[0],
    )
    member_count = (
        GPU_MEMBER_COUNT if resources.gpus else len(get_fold_groups(sweep, configuration)[0])
    )
    selector = Worker(sweep, sweep.settings.store, resources).get_selector(configuration)
    population = Population(selector.get_engine(member_count))
    print(f"{len(population.free_slots)} slots: {selector.describe_engine()}", file=sys.stderr)
    for seed in population.free_slots:
        training = selector.trainer.create_run(1, seed, 0.01)
        training.steps = 10**8
        population.add(training)

    def take_steps():
        before = sum(len(training.losses) for training in population.slots)
        population.train_segment()
        assert not any(training.stop_reason for training in population.slots)
        return sum(len(training.losses) for training in population.slots) - before

    return take_steps


def _start_baseline(module, sweep, file, device):
    configuration = sweep.configurations[0]
    chunk = (
        20 if device == "cuda" or configuration.canvas[0] * configuration.batch_size <= 64 else 2
    )
    contender = importlib.import_module(module).Contender
    steps = contender(sweep, configuration, file.with_name("slices.h5"), device).train(
        0.01, 1, 10**8
    )
    return lambda: len(list(itertools.islice(steps, chunk)))
