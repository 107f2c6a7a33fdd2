"""A parallel map with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from normsweep.utils.cgroups import count_usable_cpus

_MAX_PENDING_VALUES = 2**29


def map_parallel[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], get_size: Callable[[Task], int]
) -> Generator[Result, None, None]:
    """Yield results in order, a few tasks ahead of the consumer, and fewer if they are large.

    Threads suffice, since decoding, resizing and hashing release the interpreter lock.
    """
    workers = count_usable_cpus()
    if workers == 1:  # a worker beside the consumer would use a second CPU
        yield from map(function, tasks)
        return
    pending: deque[tuple[Future[Result], int]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for task in tasks:
            size = get_size(task)
            while pending and (
                len(pending) >= 2 * workers
                or size + sum(n for _, n in pending) > _MAX_PENDING_VALUES
            ):
                yield pending.popleft()[0].result()
            pending.append((pool.submit(function, task), size))
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
