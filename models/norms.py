"""The norm layers that torch lacks. norm_specs.py lists the norms.

Axis 0 of each parameter and buffer is ordered by the members of a grouped network.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPSILON = 1e-5  # torch's default
_MOMENTUM = 0.1  # torch's default


class ChannelAffine(nn.Module):
    """A learned scale and shift for each channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return _scale_and_shift(x, self.weight, self.bias)


class BatchNorm(ChannelAffine):
    """BN that can evaluate with the test batch's statistics, without updating the running ones."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.uses_test_statistics = False

    def forward(self, x: Tensor) -> Tensor:
        if self.uses_test_statistics and not self.training:
            return functional.batch_norm(x, None, None, self.weight, self.bias, training=True)
        return functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training
        )


class BatchRenorm(BatchNorm):
    """Batch renormalization (Ioffe, 2017), with its schedule scaled to `step_count` steps.

    The schedule's position is in buffers, so that checkpoints and CUDA graphs include it.
    """

    PUBLISHED_STEP_COUNT = 130_000
    step: Tensor
    step_count: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.register_buffer("step", torch.zeros(channels, dtype=torch.int64))
        self.register_buffer("step_count", torch.full((channels,), self.PUBLISHED_STEP_COUNT))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        r, d = self._update_statistics(x)
        scale, shift = self.weight * r, torch.addcmul(self.bias, self.weight, d)
        return functional.batch_norm(x, None, None, scale, shift, training=True)

    @torch.no_grad()
    def _update_statistics(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corrections r and d, from the moving averages before this step."""
        # At momentum 1, BN's kernel writes the batch's statistics. It is faster than `var_mean`.
        mean, variance = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        functional.batch_norm(x, mean, variance, self.weight, self.bias, True, 1.0)
        std = (variance * (1 - x.shape[1] / x.numel()) + EPSILON).sqrt()  # not Bessel-corrected
        running_std = (self.running_var + EPSILON).sqrt()
        time_scale = self.PUBLISHED_STEP_COUNT / self.step_count
        relaxed_steps = self.step * time_scale - 5_000
        r_max = 1 + 2 * (relaxed_steps / 35_000).clamp(0, 1)
        d_max = 5 * (relaxed_steps / 20_000).clamp(0, 1)
        r = (std / running_std).clamp(1 / r_max, r_max)
        d = ((mean - self.running_mean) / running_std).clamp(-d_max, d_max)
        self.step += 1
        # In a short schedule, the published rate of 0.01 would lag far behind the weights.
        rate = (0.01 * time_scale).clamp(0.01, _MOMENTUM).maximum(1 / self.step).to(mean.dtype)
        self.running_mean.lerp_(mean, rate)
        self.running_var.copy_(running_std.lerp(std, rate).square() - EPSILON)
        return r, d


class MomentNorm(ChannelAffine):
    """A norm that depends on the mean and variance of each channel of each sample."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        return self.apply_moments(x, *_InstanceMoments.apply(x))

    def apply_moments(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """`mean` and `variance` are (batch, channels)."""
        raise NotImplementedError


class FilterResponseNorm(MomentNorm):
    """FRN and its activation, the thresholded linear unit (TLU; Singh and Krishnan, 2020)."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.threshold: Tensor | None = nn.Parameter(torch.zeros(channels))  # None: no TLU

    def apply_moments(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        scale = self.weight * torch.rsqrt(variance + mean.square() + 1e-6)
        if self.threshold is None:
            return _scale_and_shift(x, scale, self.bias)
        # max(y, t) = relu(y - t) + t, whose backward pass is faster than that of `maximum`.
        excess = _scale_and_shift(x, scale, self.bias - self.threshold).relu_()
        return excess + self.threshold[:, None, None]


class SwitchableNorm(MomentNorm):
    """SN (Luo et al., 2019): learned mixtures of the means and variances of IN, LN and BN.

    Inference takes BN's from moving averages. Training at batch size 1 removes BN from the
    mixtures, also for inference: it equals IN there, which its moving averages would not.
    """

    running_mean: Tensor
    running_var: Tensor
    uses_batch: Tensor

    def __init__(self, channels: int, member_count: int = 1) -> None:
        super().__init__(channels)
        self.mean_logits = nn.Parameter(torch.ones(3 * member_count))
        self.variance_logits = nn.Parameter(torch.ones(3 * member_count))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.register_buffer("uses_batch", torch.ones(member_count))

    def apply_moments(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        member_count = len(self.uses_batch)
        instance = [moment.view(x.shape[0], member_count, -1) for moment in (mean, variance)]
        batch = [
            buffer.view(1, member_count, -1) for buffer in (self.running_mean, self.running_var)
        ]
        if self.training:
            self.uses_batch.fill_(len(x) > 1)
            running, batch = batch, _pool_moments(instance, axis=0)
            for average, moment in zip(running, batch, strict=True):
                average.lerp_(moment.detach(), _MOMENTUM)
        mean, variance = self._mix_moments([*instance, *_pool_moments(instance, axis=2), *batch])
        scale = self.weight * torch.rsqrt(variance + EPSILON)
        return _scale_and_shift(x, scale, self.bias - mean * scale)

    def _mix_moments(self, moments: list[Tensor]) -> Tensor:
        """From the mean and variance of IN, LN and BN, to (2, batch, channels)."""
        offsets = functional.pad(self.uses_batch.log()[:, None], (2, 0))  # 0, or -inf for BN
        logits = torch.stack([self.mean_logits, self.variance_logits]).view(2, -1, 3)
        weights = (logits + offsets).softmax(2).permute(2, 0, 1)[:, :, None, :, None]
        stacked = torch.stack(torch.broadcast_tensors(*moments))  # type: ignore[no-untyped-call]
        # (3 norms, 2 moments, batch, members, features)
        return (stacked.view(3, 2, *stacked.shape[1:]) * weights).sum(0).flatten(2)


class _InstanceMoments(torch.autograd.Function):
    """`var_mean` over height and width, several times faster on a CPU: (mean, variance)."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        values = x.flatten(2)
        mean = values.mean(2)
        deviation = torch.linalg.vector_norm(values - mean[..., None], dim=2)
        context.save_for_backward(x, mean)
        return mean, deviation.square() / values.shape[2]

    @staticmethod
    def backward(context: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        x, mean = context.saved_tensors
        pixel_count = x.shape[2] * x.shape[3]
        slope = variance_gradient * (2 / pixel_count)
        return _scale_and_shift(x, slope, mean_gradient / pixel_count - slope * mean)


def _pool_moments(moments: list[Tensor], axis: int) -> list[Tensor]:
    """The mean and variance of the union of equally large sets, by the law of total variance."""
    mean, variance = moments
    pooled_mean = mean.mean(axis, keepdim=True)
    return [pooled_mean, (variance + (mean - pooled_mean).square()).mean(axis, keepdim=True)]


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`scale` and `shift` have the shape (channels,) or (batch, channels)."""
    return (x * scale[..., None, None]).add_(shift[..., None, None])


def set_bn_stats(network: nn.Module, bn_stats: str | None) -> None:
    """Evaluate BN with running statistics ("train") or with those of each batch ("test")."""
    for module in network.modules():
        if isinstance(module, BatchNorm):
            module.uses_test_statistics = bn_stats == "test"


def start_norm_schedules(network: nn.Module, step_count: int) -> None:
    """Start the schedule of each BRN layer, for a training of `step_count` steps."""
    for module in network.modules():
        if isinstance(module, BatchRenorm):
            module.step.zero_()
            module.step_count.fill_(step_count)


def removes_channel_mean(layer: nn.Module) -> bool:
    """Whether, in training, a constant that is added to one input channel has no gradient."""
    if type(layer) is nn.GroupNorm:
        return layer.num_groups == layer.num_channels
    return type(layer) in (BatchNorm, BatchRenorm)
