"""Checks that all readers share: size limits and decoding errors."""

import errno
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from normsweep.utils.errors import DataError

MAX_SIDE = 16_384  # pixels or slices along one axis
MAX_VALUES = 2**30  # in one case, over all slices and channels
MIN_MM, MAX_MM = 1e-6, 1e6  # of a spacing that a user gives


def check_size(name: object, shape: Sequence[int]) -> None:
    """Call with the shape that a header claims, before anything is allocated."""
    size = "x".join(map(str, shape))
    if min(shape, default=0) < 1:
        raise DataError(f"{name} holds no pixels (shape {size or 'none'}). Export it again.")
    if max(shape) > MAX_SIDE or math.prod(map(int, shape)) > MAX_VALUES:
        raise DataError(
            f"{name} is {size}, which exceeds the limit of {MAX_SIDE:,} along an axis or "
            f"{MAX_VALUES:,} values in total. Split it into smaller parts."
        )


@contextmanager
def wrap_decode_errors(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into a message that names the file."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # decoders raise anything, from EOFError to struct.error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise DataError(f"{error.filename or path}: {error.strerror}.") from error
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()
        raise DataError(
            f"{path} is truncated, corrupt or not in the format of its extension ({reason}). Copy "
            "or export it again."
        ) from error
