"""From a case's image to a mask on its original grid."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from normsweep.datasets.context import list_context_indices
from normsweep.datasets.geometry import Shape, Window
from normsweep.datasets.intensity import IntensityScaler
from normsweep.models.learner import create_autocast
from normsweep.models.norms import set_bn_stats
from normsweep.training.mask_assembly import (
    LogitBlock,
    ProbabilityArray,
    keep_largest_components,
    write_blocks,
)
from normsweep.training.sliding_window import blend_logits, count_windows, resize_bands
from normsweep.training.tta import Transform, average_transforms

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 2**16, 2**20
_InputReader = Callable[[slice, slice], NDArray[np.float32]]  # by slices and rows


@dataclass(frozen=True)
class Segmenter:
    network: nn.Module
    canvas: Shape
    precision: str
    bn_stats: str | None
    batch_size: int  # in training
    largest_component: bool = False
    context_slices: int = 0
    uses_windows: bool = False  # sliding windows of the shape `canvas`, instead of whole slices
    transforms: tuple[Transform, ...] = ()  # for test-time augmentation

    def segment_image(
        self,
        image: NDArray[Any],
        scaling: IntensityScaler,
        window: Window,
        original_shape: Shape,
        is_volume: bool,
    ) -> NDArray[np.uint8]:
        """Class indices (slices, *original_shape) for an `image` cropped to `window`."""
        blocks = self.iterate_logits(image, scaling, window[2:], is_volume)
        return self.build_mask([blocks], (len(image), *original_shape), window, is_volume)

    def build_mask(
        self,
        members: Sequence[Iterable[LogitBlock]],
        shape: tuple[int, int, int],
        window: Window,
        is_volume: bool,
        probabilities: ProbabilityArray | None = None,
    ) -> NDArray[np.uint8]:
        """From the logits of each member of an ensemble. `probabilities` covers only `window`."""
        mask = np.zeros(shape, np.uint8)
        write_blocks(members, window.crop_array(mask), probabilities)
        if self.largest_component:
            keep_largest_components(window.crop_array(mask), is_volume, probabilities)
        return mask

    def iterate_logits(
        self, image: NDArray[Any], scaling: IntensityScaler, output_shape: Shape, is_volume: bool
    ) -> Iterator[LogitBlock]:
        """The logits of `image`, resized to `output_shape`."""
        indices = list_context_indices(len(image), self.context_slices, is_volume)

        def read_inputs(slices: slice, rows: slice) -> NDArray[np.float32]:
            band, selected = image[:, :, rows], indices[slices]
            scaled = np.stack([scaling.scale_image(band, int(index)) for index in selected.flat])
            return scaled.reshape(len(selected), -1, *band.shape[2:])

        if self.uses_windows:
            return self._iterate_windows(read_inputs, image.shape, output_shape)
        return self._iterate_slices(read_inputs, len(image), output_shape)

    def _iterate_slices(
        self, read_inputs: _InputReader, slice_count: int, output_shape: Shape
    ) -> Iterator[LogitBlock]:
        batch_size, rows = self.get_inference_batch_size(), slice(None)
        for start in range(0, slice_count, batch_size):
            slices = slice(start, start + batch_size)
            logits = self.compute_logits(read_inputs(slices, rows))
            if logits.shape[-2:] != output_shape:
                logits = functional.interpolate(logits, output_shape, mode="bilinear")
            yield LogitBlock(slices, rows, logits)

    def _iterate_windows(
        self, read_inputs: _InputReader, image_shape: tuple[int, ...], output_shape: Shape
    ) -> Iterator[LogitBlock]:
        shape = image_shape[2], image_shape[3]
        window_count = self.get_batch_capacity()
        slice_count = max(1, window_count // count_windows(shape[1], self.canvas[1]))
        if self.bn_stats == "test":  # a batch is one window of consecutive slices
            slice_count, window_count = self.batch_size, 1
        for start in range(0, image_shape[0], slice_count):
            slices = slice(start, start + slice_count)
            read_rows = partial(read_inputs, slices)
            bands = blend_logits(read_rows, self.compute_logits, shape, self.canvas, window_count)
            for rows, logits in resize_bands(bands, shape[0], output_shape):
                yield LogitBlock(slices, rows, logits)

    def get_inference_batch_size(self) -> int:
        """Only with test statistics does the batch affect the result."""
        if self.bn_stats == "test":
            return self.batch_size
        return max(self.batch_size, self.get_batch_capacity())

    def get_batch_capacity(self) -> int:
        """The number of canvases that saturate the device."""
        is_cpu = next(self.network.parameters()).device.type == "cpu"
        pixel_count = _CPU_BATCH_PIXELS if is_cpu else _GPU_BATCH_PIXELS
        return max(1, pixel_count // (self.canvas[0] * self.canvas[1]))

    def compute_logits(self, scaled: NDArray[np.float32]) -> Tensor:
        """For one batch (n, channels, height, width), which is centred on the canvas."""
        if self.network.training:
            self.network.eval()
        set_bn_stats(self.network, self.bn_stats)
        device = next(self.network.parameters()).device
        shape = scaled.shape[2], scaled.shape[3]
        canvas = max(self.canvas[0], shape[0]), max(self.canvas[1], shape[1])
        window = Window.from_centre(shape, canvas)
        batch = torch.zeros((*scaled.shape[:2], *canvas), device=device)
        window.crop_array(batch)[:] = torch.from_numpy(scaled).to(device)
        with torch.no_grad(), create_autocast(device, self.precision):
            if self.transforms:
                logits = average_transforms(self.network, batch, self.transforms)
            else:
                logits = self.network(batch)
        cropped: Tensor = window.crop_array(logits)
        return cropped.float()
