"""The best of stock PyTorch on a GPU: bf16, compiled, channels-last, and CUDA graphs on streams.

Only its step is timed, on one batch that stays on the GPU, so it pays nothing for augmentation.
"""

import sys
import time

import plain
import torch
from torch import nn
from torch.nn import functional

STREAM_COUNTS = (1, 2, 4, 8, 16)
SECONDS = 0.5


class DecomposedInstanceNorm(nn.Module):
    """From elementary operations, since torch's own instance norm leaves channels-last."""

    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x):
        variance, mean = torch.var_mean(x.float(), (2, 3), keepdim=True, correction=0)
        normalized = (x.float() - mean) * torch.rsqrt(variance + 1e-5)
        return (normalized * self.weight + self.bias).to(x.dtype)


def compute_loss(network, images, labels):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        return functional.cross_entropy(network(images).float(), labels)


class Member:
    def __init__(self, size, batch_size):
        torch.backends.cudnn.benchmark = True
        plain.NORMS["decomposed"] = DecomposedInstanceNorm
        layout = torch.channels_last
        self.network = plain.UNet("decomposed", 6, 16).to("cuda", memory_format=layout)
        self.images = torch.rand(batch_size, 1, size, size, device="cuda").to(memory_format=layout)
        self.labels = (self.images[:, 0] > 0.9).long()
        self.optimizer = torch.optim.SGD(self.network.parameters(), 1e-3, momentum=0.9, fused=True)
        self.compute_loss = torch.compile(compute_loss, dynamic=False)
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for _ in range(3):
                self.step()
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.step()

    def step(self):
        self.optimizer.zero_grad()
        self.compute_loss(self.network, self.images, self.labels).backward()
        self.optimizer.step()


def time_members(members):
    torch.cuda.synchronize()
    step_count, started = 0, time.perf_counter()
    while time.perf_counter() < started + SECONDS:
        for member in members * 8:
            with torch.cuda.stream(member.stream):
                member.graph.replay()
        torch.cuda.synchronize()
        step_count += 8 * len(members)
    return (time.perf_counter() - started) / step_count


def time_best_step(sweep):
    """The seconds for a member's step, with the best number of streams."""
    size, batch_size = sweep.configurations[0].canvas[0], sweep.configurations[0].batch_size
    members, seconds = [], {}
    for count in STREAM_COUNTS:
        if count * batch_size * size**2 <= 128 * 256**2 or not members:
            members += [Member(size, batch_size) for _ in range(count - len(members))]
            seconds[count] = time_members(members)
    times = ", ".join(f"{count}: {value * 1e3:.2f}" for count, value in seconds.items())
    print(f"stock, ms by stream count: {times}", file=sys.stderr)
    return min(seconds.values())
