"""Training statistics for the norms that compute theirs from the input.

A sliding window can hold far less structure than any training slice. Normalizing it by its own
variance amplifies its noise, which the network then labels as foreground.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from normsweep.models.norms import BatchNorm, MomentNorm

# By module name, (4, groups): the mean of means and of variances, and the variance's min and max.
NormStatistics = dict[str, Tensor]
_TOLERANCE = 1.2  # a factor below the smallest reference variance
_MAX_VARIANCE_SHIFT = 16  # between sites; a case with a lower variance counts as empty
_EPSILON = 1e-5  # torch's default


def find_input_norms(network: nn.Module, bn_stats: str | None) -> dict[str, nn.Module]:
    types = (nn.GroupNorm, BatchNorm) if bn_stats == "test" else (nn.GroupNorm,)
    return {
        name: module
        for name, module in network.named_modules()
        if type(module) in types or isinstance(module, MomentNorm)
    }


@contextmanager
def record_statistics(network: nn.Module, bn_stats: str | None) -> Iterator[NormStatistics]:
    """Yield a dictionary that describes the block's forward passes once the block ends."""
    statistics: NormStatistics = {}
    counts: dict[str, int] = {}

    def record_input(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        variance, mean = torch.var_mean(_group_values(module, inputs[0]), 2, correction=0)
        batch = torch.stack([mean.sum(0), variance.sum(0), variance.amin(0), variance.amax(0)])
        if (total := statistics.get(name)) is not None:
            batch[:2] += total[:2]
            batch[2], batch[3] = batch[2].minimum(total[2]), batch[3].maximum(total[3])
        statistics[name], counts[name] = batch, counts.get(name, 0) + len(mean)

    with ExitStack() as hooks:
        for name, module in find_input_norms(network, bn_stats).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(record_input, name)))
        yield statistics
    for name, count in counts.items():
        statistics[name][:2] /= count


def select_reference(training: NormStatistics, case: NormStatistics) -> NormStatistics:
    """`case` is from a case's highest-variance window. It replaces `training` if it is lower.

    Otherwise every window from a scanner with less contrast would count as an outlier, and the
    norm would lose its invariance to contrast.
    """
    first = next(iter(case))
    _, variance, minimum, _ = training[first].to(case[first].device)
    ratios = case[first][1] / variance
    if not 1 / _MAX_VARIANCE_SHIFT < ratios.nanmedian() < 1:
        return training
    case[first][2] = (minimum * ratios).nan_to_num()  # its own may be that of an empty slice
    return case


@contextmanager
def substitute_statistics(network: nn.Module, statistics: Mapping[str, Tensor]) -> Iterator[None]:
    """Normalize outliers with the means in `statistics`, and all other inputs as usual.

    An outlier is an input whose variance at the first norm is below their minimum in at
    least half of the groups.
    """
    outliers: list[Tensor] = []  # the flags of the current forward pass, once they are known

    def replace_output(
        reference: Tensor, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> None:
        x = inputs[0]
        mean, variance, minimum, _ = reference.to(x.device)
        if not outliers:
            actual = _group_values(module, x).var(2, correction=0)
            is_inside = actual * _TOLERANCE >= minimum
            outliers.append((is_inside.float().mean(1) <= 0.5).expand(len(x)))
        if (flags := outliers[0]).any():
            output[flags] = _normalize(module, x[flags].float(), mean, variance).to(output.dtype)

    with ExitStack() as hooks:
        hooks.enter_context(network.register_forward_pre_hook(lambda *_: outliers.clear()))
        for name, reference in statistics.items():
            module = network.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(replace_output, reference)))
        yield


def _normalize(module: nn.Module, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """As `module` does, but with this `mean` and `variance` of each group."""
    if isinstance(module, MomentNorm):
        return module.apply_moments(x, mean.expand(len(x), -1), variance.expand(len(x), -1))
    channel_count = x.shape[1] // len(mean)  # in a group
    return nn.functional.batch_norm(
        x,
        mean.repeat_interleave(channel_count),
        variance.repeat_interleave(channel_count),
        getattr(module, "weight", None),
        getattr(module, "bias", None),
        eps=getattr(module, "eps", _EPSILON),
    )


def _group_values(module: nn.Module, x: Tensor) -> Tensor:
    """(samples, groups, values) as `module` normalizes them. For BN, a batch is one sample."""
    if isinstance(module, nn.GroupNorm):
        return x.float().reshape(len(x), module.num_groups, -1)
    if isinstance(module, MomentNorm):
        return x.float().flatten(2)
    return x.float().transpose(0, 1).reshape(1, x.shape[1], -1)
