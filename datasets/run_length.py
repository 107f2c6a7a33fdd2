"""Masks as runs of equal values. A mask has few, so counting and relabelling them is cheap."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CHUNK_SIZE = 2**18


@dataclass(frozen=True)
class RunLengthArray:
    values: NDArray[Any]
    lengths: NDArray[np.intp]
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> "RunLengthArray":
        flat = array.reshape(-1)
        # In chunks that fit the CPU's cache, which is twice as fast for a large volume.
        chunks = ((i, flat[i : i + _CHUNK_SIZE + 1]) for i in range(0, flat.size, _CHUNK_SIZE))
        changes = [np.flatnonzero(chunk[1:] != chunk[:-1]) + (i + 1) for i, chunk in chunks]
        edges = np.concatenate([[0], *changes, [flat.size]])
        return cls(flat[edges[:-1]], edges[1:] - edges[:-1], array.shape)

    def count_values(self, excluded: Collection[int | None] = ()) -> dict[int, int]:
        """The pixel count of each value that is not in `excluded`, sorted by value."""
        distinct = np.unique(self.values)
        totals = np.bincount(distinct.searchsorted(self.values), self.lengths).tolist()
        counts = zip(distinct.tolist(), totals, strict=True)
        return {value: int(count) for value, count in counts if value not in excluded}

    def map_values(self, function: Callable[[int], int], dtype: DTypeLike) -> "RunLengthArray":
        distinct = np.unique(self.values)
        table = np.array([function(value) for value in distinct.tolist()], dtype)
        return replace(self, values=table[distinct.searchsorted(self.values)])

    def to_array(self) -> NDArray[Any]:
        return np.repeat(self.values, self.lengths).reshape(self.shape)
