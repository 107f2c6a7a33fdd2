"""Segmenting images with an exported model, for `evaluate`, `predict` and `load_model`."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ValidationError
from torch import Tensor, nn

from normsweep.config.schema import TrainSettings
from normsweep.datasets.geometry import Shape, Window
from normsweep.deployment.model_file import ExportedModel, ModelMember
from normsweep.models.errors import ModelError
from normsweep.resources.estimates import ResourceRequest
from normsweep.resources.hardware import Machine
from normsweep.training.any_size import AnySizeSegmenter
from normsweep.training.inference import Segmenter
from normsweep.training.mask_assembly import ProbabilityArray
from normsweep.training.model_factory import build_on_device
from normsweep.training.torch_settings import (
    get_device,
    translate_out_of_memory,
    use_training_settings,
)
from normsweep.training.tta import Transform, list_transforms
from normsweep.utils.text import escape_text

_TTA_KEYS = ("flip", "rotate_max", "rotate_step", "scale", "shift", "gamma")
_CPU_BATCH_LOGITS = 2**19  # a batch amortizes the transforms of the weights in a forward pass
# Limits for a case that runs beside others: of its image or mask, and of a first-level tensor.
_MAX_CONCURRENT_PIXELS, _MAX_CONCURRENT_VALUES = 2**25, 2**23


class ModelSegmenter:
    """The networks of a model, on the device. Use them inside `apply_settings`."""

    def __init__(self, model: ExportedModel, machine: Machine, *, tta: bool = False) -> None:
        self._resources = ResourceRequest(machine.cpus, len(machine.gpus[:1]))
        card, transforms = model.card, _list_tta_transforms(model) if tta else ()
        inputs, inference = card.inputs, card.inference
        # On a CPU, a training batch can exceed the cache. Use it only if it may affect the result.
        uses_batch = machine.gpus or inference.bn_stats == "test" or card.architecture.custom_names
        logit_count = card.architecture.classes * math.prod(inputs.canvas)
        cpu_batch_size = max(1, _CPU_BATCH_LOGITS // logit_count)
        batch_size = inference.batch_size if uses_batch else cpu_batch_size

        def load_member(member: ModelMember) -> AnySizeSegmenter:
            segmenter = Segmenter(
                load_network(model, member.weights, get_device(self._resources)).eval(),
                inference.patch_shape or inputs.canvas,
                inference.precision if machine.precision == "bf16" else "fp32",
                inference.bn_stats,
                batch_size,
                inference.largest_component,
                card.architecture.model.context_slices,
                uses_windows=inference.patch_shape is not None,
                transforms=transforms,
            )
            return AnySizeSegmenter(
                segmenter,
                card.architecture,
                inputs.canvas,
                member.intensity,
                inputs.scaled_means,
                lambda: member.norm_statistics,
            )

        self._members = list(map(load_member, model.members))
        self.networks = [member.segmenter.network for member in self._members]

    def supports_concurrency(self, image_shape: tuple[int, ...], original_shape: Shape) -> bool:
        """Whether `segment_image` is thread-safe for such a case, and needs little memory."""
        first = self._members[0]
        segmenter, architecture = first.segmenter, first.architecture
        if self._resources.gpus or architecture.custom_names:
            return False
        slice_count, channel_count, height, width = image_shape
        if not segmenter.uses_windows and (height > first.canvas[0] or width > first.canvas[1]):
            return False  # hooks substitute the statistics of the norms
        pixel_count = slice_count * max(channel_count * height * width, math.prod(original_shape))
        batch_size = min(slice_count, segmenter.get_inference_batch_size())
        value_count = batch_size * max(
            architecture.model.features * math.prod(segmenter.canvas),
            architecture.classes * math.prod(original_shape) * len(self._members),
        )
        return pixel_count <= _MAX_CONCURRENT_PIXELS and value_count <= _MAX_CONCURRENT_VALUES

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        with use_training_settings(self._resources):
            yield

    def segment_image(
        self,
        image: NDArray[Any],
        window: Window,
        original_shape: Shape,
        is_volume: bool,
        probabilities: ProbabilityArray | None = None,
    ) -> NDArray[np.uint8]:
        """Class indices (slices, *original_shape) for an `image` cropped to `window` and resized.

        `probabilities` receives those of the pixels in `window`.
        """
        first, shape = self._members[0], (len(image), *original_shape)
        message = "Out of memory on slices of {}x{}.".format(*first.canvas)
        with translate_out_of_memory(message), ExitStack() as stack:
            members = [
                stack.enter_context(closing(member.iterate_logits(image, window[2:], is_volume)))
                for member in self._members
            ]
            return first.segmenter.build_mask(members, shape, window, is_volume, probabilities)


@contextmanager
def open_segmenter(
    model: ExportedModel, machine: Machine, *, tta: bool = False
) -> Iterator[Callable[..., NDArray[np.uint8]]]:
    """Yield `ModelSegmenter.segment_image`."""
    segmenter = ModelSegmenter(model, machine, tta=tta)
    with segmenter.apply_settings():
        yield segmenter.segment_image


def _list_tta_transforms(model: ExportedModel) -> tuple[Transform, ...]:
    try:
        recorded = model.card.training["train"]
        train = TrainSettings(**{key: recorded[key] for key in _TTA_KEYS if key in recorded})
    except (KeyError, TypeError, ValidationError) as error:
        raise ModelError(f"--tta: {model.path} records no valid `train` settings.") from error
    if not (transforms := list_transforms(train)):
        raise ModelError(
            f"--tta would have no effect: {model.path} was trained without flip, rotate_max, "
            "scale, shift or gamma. Omit the option."
        )
    return transforms


def load_network(
    model: ExportedModel, weights: dict[str, Tensor], device: torch.device
) -> nn.Module:
    architecture, settings = model.card.architecture, model.card.architecture.model
    try:
        # Checked before allocating a network that the file's weights could not fill.
        max_features = settings.features * 2 ** (settings.levels - 1)
        outer_count = settings.features * (architecture.input_channels + architecture.classes)
        weight_count = sum(weight.numel() for weight in weights.values())
        if not settings.network and weight_count < max_features**2 + outer_count:
            raise ValueError(f"too few weights ({weight_count}) for {settings}")
        network = build_on_device(architecture, device)
        network.load_state_dict(weights)
    except Exception as error:  # custom code can raise any type, such as ImportError
        cause = escape_text(" ".join(f"{type(error).__name__}: {error}".split())[:200])
        raise ModelError(f"The network in {model.path} cannot be built. {cause}") from error
    return network
