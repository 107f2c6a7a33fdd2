"""The U-Net of Zhou and Yang (2019)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from normsweep.models.convolutions import Convolution, TransposedConvolution
from normsweep.models.errors import ModelError
from normsweep.models.memory_formats import to_channels_last, to_contiguous, uses_cpu_kernels
from normsweep.models.norm_specs import NO_NORM, get_norm_spec
from normsweep.models.norms import FilterResponseNorm, removes_channel_mean


class UNet(nn.Module):
    """Maps images (batch, channels, H, W) of any size to logits (batch, classes, H, W).

    Args:
        norm: A key of `NORMS`, such as "bn", or a function from a channel count to a layer.
        groups: The group count of "gn". It must divide `features`.
        levels: The number of resolutions.
        features: The channel count of the first level. It doubles at each further level.
        channels: The channel count of the images.
        classes: The class count, including the background.
        lanes: The number of independent networks (members) computed as grouped convolutions.
            Input and output channels, and axis 0 of every weight, are ordered by member.
        initialized: False skips the published initialization, for loading other weights.

    Raises:
        ModelError: `norm` is unknown or does not support `groups` or `lanes`.
    """

    def __init__(
        self,
        *,
        norm: str | Callable[[int], nn.Module] = NO_NORM,
        groups: int | None = None,
        levels: int = 6,
        features: int = 16,
        channels: int = 1,
        classes: int = 2,
        lanes: int = 1,
        initialized: bool = True,
    ) -> None:
        super().__init__()
        create_norm = norm if callable(norm) else _get_norm_factory(norm, groups, features, lanes)
        self.features, self.member_count, self.size_multiple = features, lanes, 2 ** (levels - 1)

        def build_block(inputs: int, outputs: int, up: bool = False) -> list[nn.Module]:
            inputs, outputs = inputs * lanes, outputs * lanes
            convolution = (TransposedConvolution if up else Convolution)(inputs, outputs, lanes)
            layer = create_norm(outputs)
            convolution.skip_bias_gradient = removes_channel_mean(layer)
            has_activation = isinstance(layer, FilterResponseNorm)
            return [convolution, layer, nn.Identity() if has_activation else nn.ReLU(inplace=True)]

        def build_level(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(*build_block(inputs, outputs), *build_block(outputs, outputs))

        widths = [features * 2**depth for depth in range(levels)]
        self.down = nn.ModuleList(map(build_level, [channels, *widths], widths))
        up_blocks = (build_block(2 * w, w, up=True) for w in widths[-2::-1])
        self.up = nn.ModuleList(nn.Sequential(*block) for block in up_blocks)
        self.merge = nn.ModuleList(build_level(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(features * lanes, classes * lanes, 1, groups=lanes)
        if initialized:
            self.initialize_weights()

    def initialize_weights(self, generator: torch.Generator | None = None) -> None:
        """Draw the published initial weights, which are the same for all norms."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                outputs = layer.out_channels // self.member_count
                sigma = math.sqrt(2 / (9 * (self.features if layer is self.head else outputs)))
                nn.init.trunc_normal_(layer.weight, 0, sigma, -2 * sigma, 2 * sigma, generator)
                if layer.bias is not None:
                    nn.init.constant_(layer.bias, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        padding = 0, -width % self.size_multiple, 0, -height % self.size_multiple
        if any(padding):
            return self.forward(functional.pad(x, padding))[..., :height, :width]
        skips: list[Tensor] = []
        for level in self.down:
            x = level(_apply_max_pool(x) if skips else x)
            skips.append(x)
        skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(_concatenate_skip(skips.pop(), up(x), self.member_count))
        return self._compute_logits(x)

    def _compute_logits(self, x: Tensor) -> Tensor:
        if uses_cpu_kernels(x) and (x.is_contiguous() or self.member_count > 1):
            # oneDNN would pad the few classes to 16, and reorder every feature map.
            assert self.head.bias is not None
            features = to_contiguous(x).view(len(x), self.member_count, self.features, -1)
            flat = self.head.weight.view(self.member_count, -1, self.features) @ features
            return flat.view(len(x), -1, *x.shape[2:]) + self.head.bias[:, None, None]
        logits: Tensor = self.head(x)
        return logits


def _get_norm_factory(
    norm: str, groups: int | None, features: int, member_count: int
) -> Callable[[int], nn.Module]:
    spec = get_norm_spec(norm)
    if spec.takes_groups and (not groups or groups < 1 or features % groups):
        raise ModelError(f"norm={norm} requires groups to divide {features=}, got {groups}.")
    if member_count > 1 and not spec.supports_members:
        raise ModelError(f"norm={norm} requires lanes=1, got {member_count}.")
    return lambda channels: spec.create_layer(channels, groups or 1, member_count)


def _apply_max_pool(x: Tensor) -> Tensor:
    if uses_cpu_kernels(x) and x.is_contiguous():
        if not x.requires_grad:  # faster still, but its gradient would be split between ties
            rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
            return torch.maximum(rows[..., ::2], rows[..., 1::2])
        # Only the channels-last CPU kernel is vectorized. It is faster even with the copies.
        return to_contiguous(functional.max_pool2d(to_channels_last(x), 2))
    return functional.max_pool2d(x, 2)


def _concatenate_skip(skip: Tensor, x: Tensor, member_count: int) -> Tensor:
    """Concatenate channels within each member."""
    if member_count == 1:
        return torch.cat([skip, x], 1)
    if x.is_contiguous():
        parts = [torch.unflatten(part, 1, (member_count, -1)) for part in (skip, x)]
        return torch.cat(parts, 2).flatten(1, 2)
    parts = [torch.unflatten(part.permute(0, 2, 3, 1), 3, (member_count, -1)) for part in (skip, x)]
    return torch.cat(parts, 4).flatten(3).permute(0, 3, 1, 2)  # stays channels-last
