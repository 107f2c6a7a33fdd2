"""Process-wide torch and allocator settings, and the environment of a record."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch

from normsweep.resources.estimates import ResourceRequest
from normsweep.resources.hardware import get_cpu_model
from normsweep.utils.errors import SweepError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# Otherwise large blocks are returned to the OS, and cause page faults in every step.
_KEEP_FREED_MEMORY = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# They cannot be read back; glibc converges to these once large blocks have been freed.
_MALLOC_DEFAULTS = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
_OUT_OF_MEMORY_MARKERS = ("allocate memory", "out of memory", "ALLOC_FAILED")  # CPU, CUDA, cuBLAS


def get_device(resources: ResourceRequest) -> torch.device:
    return torch.device("cuda" if resources.gpus else "cpu")


@contextmanager
def use_training_settings(resources: ResourceRequest) -> Iterator[torch.device]:
    threads = torch.get_num_threads()
    torch.set_num_threads(resources.cpus)
    torch.set_flush_denormal(True)  # decayed momentum is denormal, which is slow on a CPU
    _set_allocator(_KEEP_FREED_MEMORY)
    try:
        # Algorithms chosen by timing, or with atomics, would change the result from run to run.
        with torch.backends.cudnn.flags(
            True, benchmark=False, deterministic=True, allow_tf32=False
        ):
            yield get_device(resources)
    finally:
        _set_allocator(_MALLOC_DEFAULTS)
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def release_gpu_memory() -> None:
    """Free the engines that are no longer referenced, with the memory pools of their graphs."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        gc.collect()
        torch.cuda.empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        marker in str(error) for marker in _OUT_OF_MEMORY_MARKERS
    )


@contextmanager
def translate_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise SweepError(message) from error
        raise


def get_environment(device: torch.device) -> dict[str, str]:
    """The properties outside the trial key that can affect a result."""
    return _get_versions() | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else get_cpu_model(),
        "threads": str(torch.get_num_threads()),
    }


@cache
def _get_versions() -> dict[str, str]:
    try:
        package_version = version("normsweep")
    except PackageNotFoundError:  # a source tree on the path
        package_version = "unknown"
    others = {"torch": str(torch.__version__), "numpy": np.__version__}
    return {"normsweep": package_version, "python": platform.python_version(), **others}


def _set_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
