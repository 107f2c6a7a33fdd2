"""Segmenting one case on each core, while the caller reads and writes others.

Threads that share one forward pass wait for each other at every layer, and for the caller.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from threading import Event
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from normsweep.datasets.geometry import Shape, Window
from normsweep.deployment.inference import ModelSegmenter
from normsweep.resources.hardware import Machine
from normsweep.training.mask_assembly import ProbabilityArray

_BYTES_PER_THREAD = 2**30  # for a case that `ModelSegmenter.supports_concurrency` accepts
MaskCallback = Callable[[NDArray[np.uint8]], None]


class CasePool:
    def __init__(
        self, segmenter: ModelSegmenter, executor: ThreadPoolExecutor, size: int, case_count: int
    ) -> None:
        self._segmenter, self._executor, self._size = segmenter, executor, size
        # The cases of an incomplete last round would leave cores idle, so each gets all cores.
        self._concurrent_count = case_count - case_count % size if size > 1 else 0
        self._pending = deque[tuple[Future[NDArray[np.uint8]], MaskCallback]]()

    def submit_case(
        self,
        callback: MaskCallback,
        image: NDArray[Any],
        window: Window,
        original_shape: Shape,
        is_volume: bool,
        probabilities: ProbabilityArray | None = None,
    ) -> None:
        """A case with `probabilities` is complete on return. `run_callbacks` passes its mask on."""
        arguments = image, window, original_shape, is_volume, probabilities
        self._concurrent_count -= 1
        is_concurrent = self._concurrent_count >= 0 and probabilities is None
        if is_concurrent and self._segmenter.supports_concurrency(image.shape, original_shape):
            future = self._executor.submit(self._segmenter.segment_image, *arguments)
        else:
            wait([other for other, _ in self._pending])
            future = Future()
            future.set_result(self._segmenter.segment_image(*arguments))
        self._pending.append((future, callback))

    def run_callbacks(self, *, wait_for_all: bool = False) -> None:
        """In the order of submission. One case stays queued, so that no thread waits for input."""
        max_pending = 0 if wait_for_all else self._size + 1
        while self._pending and (len(self._pending) > max_pending or self._pending[0][0].done()):
            future, callback = self._pending.popleft()
            callback(future.result())


@contextmanager
def open_case_pool(
    segmenter: ModelSegmenter, machine: Machine, case_count: int
) -> Iterator[CasePool]:
    """All callbacks have run once the block ends without an exception."""
    size, is_closed = max(1, min(machine.cpus, machine.memory // _BYTES_PER_THREAD)), Event()

    def configure_thread() -> None:
        torch.get_num_threads()  # initializes this thread's count, which would reset it later
        torch.set_num_threads(machine.cpus // size)
        torch.set_flush_denormal(True)

    def check_cancellation(*_: object) -> None:
        if is_closed.is_set():  # Ctrl-C must not wait for the rest of a case
            raise CancelledError

    with segmenter.apply_settings(), ExitStack() as stack:
        for network in segmenter.networks:
            stack.enter_context(network.register_forward_pre_hook(check_cancellation))
        executor = stack.enter_context(ThreadPoolExecutor(size, initializer=configure_thread))
        stack.callback(is_closed.set)
        yield (pool := CasePool(segmenter, executor, size, case_count))
        pool.run_callbacks(wait_for_all=True)
