"""The layers of a `UNet` and their connections, recorded from one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from normsweep.models.errors import ModelError
from normsweep.models.norms import BatchNorm


@dataclass(eq=False)
class TracedLayer:
    """A 3x3 convolution with its norm and ReLU, or the final 1x1 convolution."""

    name: str  # the convolution's prefix in the `state_dict`
    inputs: tuple["TracedLayer", ...]  # concatenated along the channels; empty for the image
    pools_input: bool
    transposed: bool
    shape: tuple[int, ...]  # (channels, H, W) of the output
    norm_name: str | None = None
    group_size: int = 1  # channels that share statistics
    batch_statistics: bool = False


def trace_layers(network: nn.Module, image_shape: tuple[int, ...]) -> list[TracedLayer]:
    """The layers in order of execution. `network` must be on the meta device.

    Raises ModelError if it uses an operation that a `TracedLayer` cannot describe.
    """
    image = torch.empty((2, *image_shape), device="meta")
    tracer = _LayerTracer(network, image)
    with torch.no_grad(), tracer:
        network(image)
    return tracer.layers


class _LayerTracer(TorchFunctionMode):
    def __init__(self, network: nn.Module, image: Tensor) -> None:
        self.layers: list[TracedLayer] = []
        self._modules = dict(network.named_modules())
        self._owners: dict[Tensor, str] = {
            p: name.rpartition(".")[0] for name, p in network.named_parameters()
        }
        # For each activation: the layers that produced it, and whether it was pooled since.
        self._sources: dict[Tensor, tuple[tuple[TracedLayer, ...], bool]] = {image: ((), False)}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **(kwargs or {}))
        if isinstance(output, Tensor):
            operands = [*args, *(kwargs or {}).values()]
            self._sources[output] = self._record_operation(function, operands, output)
        return output

    def _record_operation(
        self, function: Callable[..., Any], operands: list[Any], output: Tensor
    ) -> tuple[tuple[TracedLayer, ...], bool]:
        if function is torch.cat:
            return tuple(layer for part in operands[0] for layer in self._sources[part][0]), False
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        inputs, pooled = self._sources[tensors[0]]
        name = next((self._owners[tensor] for tensor in tensors if tensor in self._owners), "")
        module = self._modules[name]
        if function in (torch.conv2d, torch.conv_transpose2d):
            transposed = function is torch.conv_transpose2d
            shape = tuple(output.shape[1:])
            self.layers.append(TracedLayer(name, inputs, pooled, transposed, shape))
            return (self.layers[-1],), False
        if function is functional.group_norm and isinstance(module, nn.GroupNorm):
            inputs[0].norm_name = name
            inputs[0].group_size = module.num_channels // module.num_groups
        elif function is functional.batch_norm and isinstance(module, BatchNorm):
            inputs[0].norm_name, inputs[0].batch_statistics = name, True
        elif function not in (functional.relu, functional.max_pool2d):
            raise ModelError(f"The triton engine has no kernel for {function.__name__}.")
        return inputs, function is functional.max_pool2d
