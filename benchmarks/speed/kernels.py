"""The Triton engine's time by kind of kernel, for the published network at 256x256 on a GPU."""

import collections
import tempfile
from pathlib import Path

import torch
from work import GPU_MEMBER_COUNT, ON_GPU, read_sweep

from normsweep.resources.estimates import ResourceRequest
from normsweep.training.engine_selection import time_step
from normsweep.training.engine_variants import create_engine
from normsweep.training.worker import Worker

MEMBER_COUNTS = {1: GPU_MEMBER_COUNT, 16: 4}  # by batch size


def create_trainer(batch_size, gpus=1):
    with tempfile.TemporaryDirectory() as directory:
        sweep = read_sweep(ON_GPU[f"gpu-256-{batch_size}"].write(Path(directory), None), "bf16")
        return Worker(sweep, sweep.settings.store, ResourceRequest(1, gpus)).create_trainer(
            sweep.configurations[0]
        )


def time_call(function, repeats=5):
    """The median seconds on the GPU, with a cold L2 cache."""
    function()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    flushed = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(500_000)  # lets the host run ahead of the GPU
    for start, end in events:
        flushed.view(torch.float32).sum()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return sorted(start.elapsed_time(end) for start, end in events)[repeats // 2] / 1e3


def profile_kernels(engine):
    """Seconds for each launch of a step, run one at a time."""
    member_count = len(engine.slots)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        torch.cuda._sleep(50_000_000)
        engine.sample_batches(member_count)
        for launch in engine.kernel_launches:
            launch.run(member_count)
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    seconds = [e.device_time / 1e6 for e in sorted(events, key=lambda e: e.time_range.start)][1:]
    count = len(engine.kernel_launches)
    return sum(seconds[:-count]), list(zip(engine.kernel_launches, seconds[-count:], strict=True))


def print_profile(engine, step_seconds):
    sampling, launches = profile_kernels(engine)
    totals = collections.Counter(sampling=sampling)
    for launch, seconds in launches:
        totals[launch.label] += seconds
    scale = 1e6 / len(engine.slots) / engine.spec.batch_size
    kinds = ", ".join(f"{label} {seconds * scale:.1f}" for label, seconds in totals.most_common())
    print(f"{len(engine.slots)} members at batch size {engine.spec.batch_size}, us for each slice:")
    print(f"  {kinds}; sum {totals.total() * scale:.0f}, overlapped {step_seconds * scale:.0f}")


if __name__ == "__main__":
    for batch_size, member_count in MEMBER_COUNTS.items():
        trainer = create_trainer(batch_size)
        engine = create_engine(trainer, "triton", member_count)
        print_profile(engine, time_step(engine, trainer.create_run(1, 0, 0.01), 0.5))
