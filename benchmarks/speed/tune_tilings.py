"""Times candidate tilings for each convolution of the published network, on a GPU."""

import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from kernels import MEMBER_COUNTS, create_trainer, time_call
from triton.runtime.errors import OutOfResources

from normsweep.models.triton_tilings import Tiling, count_splits, fit_tiling, select_tiling
from normsweep.training.engine_selection import time_step
from normsweep.training.engine_variants import create_engine

TILES = [
    *[(128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (64, 128, 64, 4, 4), (128, 64, 64, 4, 4)],
    *[(64, 64, 64, 4, 4), (64, 64, 128, 4, 3), (128, 256, 64, 8, 3), (256, 128, 64, 8, 3)],
    *[(128, 64, 32, 4, 2), (128, 128, 32, 4, 4)],
]
STRIPS = [  # width, warps, stages, rows
    *[(64, 4, 3, 16), (64, 4, 5, 32), (128, 4, 3, 16), (64, 4, 3, 8), (64, 4, 2, 16)],
    *[(32, 2, 3, 16), (64, 2, 3, 16), (32, 1, 3, 16)],
]
GRADIENT_TILES = [
    *[(64, 64, 64, 4, 3), (64, 64, 128, 4, 3), (64, 128, 64, 4, 3), (128, 128, 64, 8, 3)],
    *[(128, 128, 64, 4, 3), (128, 64, 64, 4, 3), (64, 128, 32, 4, 4), (128, 256, 64, 8, 3)],
    *[(32, 64, 64, 4, 2), (64, 64, 64, 8, 2), (64, 64, 32, 4, 2), (256, 32, 32, 4, 3)],
]
SPLIT_PIXELS = (512, 2048, 8192)


def list_tilings(shape, kind):
    if kind == "weight gradient":
        tilings = [Tiling(*t, 0, pixels) for t in GRADIENT_TILES for pixels in SPLIT_PIXELS]
    else:
        tilings = [Tiling(*tile) for tile in TILES]
        if shape.stride == 1 and shape.in_channels * shape.out_channels <= 64 * 64:
            tilings += [Tiling(width, 0, 0, *rest) for width, *rest in STRIPS]
    fitted = [fit_tiling(shape, kind, tiling) for tiling in [*tilings, select_tiling(shape, kind)]]
    return list({(t[:6], count_splits(shape, t)): t for t in fitted}.values())


def iterate_candidates(engine):
    """(shape, kind, tiling, a function that creates its launches)."""
    for shape, convolution in {b.source.shape: b.source for b in engine.blocks}.items():
        creators = {
            "forward": lambda tiling, c=convolution: c.create_forward(tiling)[:1],
            "input gradient": lambda tiling, c=convolution: [c.create_input_gradient(tiling)],
            "weight gradient": convolution.create_weight_update,
        }
        for kind, create in creators.items():
            for tiling in list_tilings(shape, kind):
                yield shape, kind, tiling, partial(create, tiling)


def compile_shard(shard, shard_count):
    """Fill Triton's cache. The tensors are on the CPU, as only their types matter."""
    engines = [create_engine(create_trainer(size, gpus=0), "triton", 1) for size in MEMBER_COUNTS]
    candidates = itertools.chain.from_iterable(map(iterate_candidates, engines))
    launches = itertools.chain(
        engines[0].kernel_launches, (create()[0] for *_, create in candidates)
    )
    indices = {}
    for launch in launches:
        if indices.setdefault(launch.variant_key, len(indices)) % shard_count == shard:
            launch.compile()


def compile_candidates():
    count = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_shard, range(count), [count] * count))


def time_candidates(engine):
    """For each shape and kind, the seconds of each tiling."""
    member_count, times = len(engine.slots), {}
    for shape, kind, tiling, create in iterate_candidates(engine):
        launches = create()
        try:
            seconds = time_call(lambda: [launch.run(member_count) for launch in launches])  # noqa: B023
        except OutOfResources:
            continue
        times.setdefault((shape, kind), {})[tiling] = seconds
    return times


def main():
    compile_candidates()
    for batch_size, member_count in MEMBER_COUNTS.items():
        trainer = create_trainer(batch_size)
        engine = create_engine(trainer, "triton", member_count)
        time_step(engine, trainer.create_run(1, 0, 0))  # fills the buffers with real values
        scale = 1e6 / member_count / batch_size
        for (shape, kind), times in time_candidates(engine).items():
            best, selected = min(times, key=times.get), times[select_tiling(shape, kind)]
            print(
                f"{tuple(shape)} {kind}: {selected * scale:.2f} us for each slice; "
                f"{times[best] * scale:.2f} with {tuple(best)}"
            )


if __name__ == "__main__":
    main()
