"""Winograd's 3x3 convolution on a CPU, with 2.25 to 4 times fewer multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (arXiv 1509.09308). With one row
of channels per pixel, each of the three transforms is a sparse matrix that includes the padding and
the tiling. The backward pass uses their transposes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from normsweep.models.memory_formats import (
    is_channels_last,
    to_channels_last,
    to_contiguous,
    uses_cpu_kernels,
)

_INTERPOLATION_POINTS = (0, 1, -1, 2, -2)  # and infinity
# By tile size, the least in_channels * out_channels at which the savings exceed the transforms.
_MIN_KERNEL_COUNTS = {4: 32 * 64, 2: 128 * 128}
_MIN_TILE_COUNT = 64  # with fewer, the weight transform dominates
_MAX_PIXEL_COUNT = 128 * 128  # with more, a sample's tiles do not fit the cache


class _SparseMatrix(NamedTuple):
    """In compressed sparse row format."""

    columns: Tensor
    offsets: Tensor
    values: Tensor

    def multiply_dense(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns,
            dense,
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


def _compress_rows(rows: Tensor, columns: Tensor, values: Tensor, row_count: int) -> _SparseMatrix:
    rows, order = rows.sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange(row_count + 1))
    return _SparseMatrix(columns[order].int(), offsets.int(), values[order])


class _TileTransform:
    """Applies the 1D transform `matrix` along both axes of each tile.

    `tiles` (tiles, pixels) has the row index of each pixel, or -1 for padding.
    """

    def __init__(self, matrix: Tensor, tiles: Tensor) -> None:
        matrix = torch.kron(matrix, matrix).float()
        self.point_count, tile_count = len(matrix), len(tiles)
        tile, point, pixel = ((tiles[:, None] >= 0) & (matrix != 0)).nonzero(as_tuple=True)
        sources, values = tiles[tile, pixel], matrix[point, pixel]
        # Writing by tile reads each pixel once; bmm returns its result by point.
        by_tile, by_point = tile * self.point_count + point, point * tile_count + tile
        self._matrix = _compress_rows(by_tile, sources, values, tile_count * self.point_count)
        self._transposed = _compress_rows(sources, by_point, values, int(tiles.max()) + 1)

    def transform(self, x: Tensor) -> Tensor:
        """(n, channels, H, W) -> (points, tiles, channels)"""
        rows = to_channels_last(x.detach()).permute(0, 2, 3, 1).flatten(0, 2)
        transformed = self._matrix.multiply_dense(rows)
        return transformed.view(-1, self.point_count, x.shape[1]).transpose(0, 1)

    def transform_transposed(self, x: Tensor, size: Sequence[int], channels_last: bool) -> Tensor:
        """(points, tiles, channels) -> (n, channels, *size)"""
        rows = self._transposed.multiply_dense(x.flatten(0, 1))
        result = rows.view(-1, *size, x.shape[2]).permute(0, 3, 1, 2)
        return result if channels_last else to_contiguous(result)


def _build_vandermonde(tile_size: int, column_count: int) -> Tensor:
    """The matrix that evaluates a polynomial at `tile_size + 2` interpolation points."""
    points = torch.tensor(_INTERPOLATION_POINTS[: tile_size + 1], dtype=torch.float64)
    at_infinity = torch.eye(column_count)[-1:]
    return torch.cat([torch.vander(points, column_count, increasing=True), at_infinity])


@lru_cache(16)
def _build_image_transforms(
    tile_size: int, size: torch.Size
) -> tuple[_TileTransform, _TileTransform]:
    """The input transform, and the transpose of the output transform."""
    indices = torch.arange(size.numel()).view(size)

    def index_tiles(padding: int) -> Tensor:
        padded, side = functional.pad(indices, [padding] * 4, value=-1), tile_size + 2 * padding
        return padded.unfold(0, side, tile_size).unfold(1, side, tile_size).reshape(-1, side**2)

    # Rounding restores the exact zeros of the inverse.
    interpolation = _build_vandermonde(tile_size, tile_size + 2).inverse().round(decimals=12)
    return (
        _TileTransform(interpolation.T.contiguous(), index_tiles(padding=1)),
        _TileTransform(_build_vandermonde(tile_size, tile_size), index_tiles(padding=0)),
    )


@lru_cache(16)
def _build_weight_transform(tile_size: int, out_channels: int) -> _TileTransform:
    kernels = torch.arange(9 * out_channels).view(-1, 9)
    return _TileTransform(_build_vandermonde(tile_size, 3), kernels)


class _WinogradFunction(torch.autograd.Function):
    """Runs sample by sample, so that the transformed tiles stay in the cache."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, tile_size: int) -> Tensor:
        inputs, outputs = _build_image_transforms(tile_size, x.shape[2:])
        weights = _build_weight_transform(tile_size, len(weight))
        context.transforms = inputs, weights, outputs
        context.channels_last = is_channels_last(x), is_channels_last(weight)
        kernels = weights.transform(weight)
        tiles = [inputs.transform(sample) for sample in torch.split(x, 1)]
        context.save_for_backward(kernels, *tiles)
        size, channels_last = x.shape[2:], is_channels_last(x)
        samples = [outputs.transform_transposed(t @ kernels.mT, size, channels_last) for t in tiles]
        return _concatenate_samples(samples)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, weights, outputs = context.transforms
        x_channels_last, weight_channels_last = context.channels_last
        kernels, *tiles = context.saved_tensors
        x_gradients, kernel_gradient = [], kernels.new_empty(kernels.shape)
        for index, sample in enumerate(torch.split(gradient, 1)):
            products = outputs.transform(sample)
            kernel_gradient.baddbmm_(products.mT, tiles[index], beta=min(index, 1))
            x_gradients.append(
                inputs.transform_transposed(products @ kernels, sample.shape[2:], x_channels_last)
            )
        weight_gradient = weights.transform_transposed(
            kernel_gradient, (3, 3), weight_channels_last
        )
        return _concatenate_samples(x_gradients), weight_gradient, None


def _concatenate_samples(samples: list[Tensor]) -> Tensor:
    return samples[0] if len(samples) == 1 else torch.cat(samples)


def convolve(x: Tensor, weight: Tensor, tile_size: int) -> Tensor:
    """`conv2d(x, weight, padding=1)` in float32. `tile_size`, 2 or 4, must divide H and W."""
    y: Tensor = _WinogradFunction.apply(x, weight, tile_size)
    return y


def select_tile_size(x: Tensor, weight: Tensor) -> int | None:
    """The `tile_size` at which `convolve` is faster than oneDNN, or None."""
    if not (uses_cpu_kernels(x) and x.dtype == torch.float32 and _has_fast_matmul()):
        return None
    if torch.is_autocast_enabled("cpu") or x.shape[1] != weight.shape[1]:  # grouped
        return None
    height, width = x.shape[2:]
    for tile_size, min_kernel_count in _MIN_KERNEL_COUNTS.items():
        if (
            height % tile_size == width % tile_size == 0
            and _MIN_TILE_COUNT * tile_size**2 <= height * width <= _MAX_PIXEL_COUNT
            and weight.shape[0] * weight.shape[1] >= min_kernel_count
        ):
            return tile_size
    return None


def _has_fast_matmul() -> bool:
    has_mkl: bool = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    # On AMD CPUs with AVX-512, MKL's matrix product has half the throughput of oneDNN's kernels.
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and has_mkl
