"""Comparing an engine's steps with the eager fp32 step, tensor by tensor."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from normsweep.models.engine import Engine, State, get_weights
from normsweep.models.optimizers import SQUARE_PREFIX
from normsweep.models.schedules import Schedule
from normsweep.models.training import TrainingRun, train_population

# They differ by step and by member, so that a constant or wrongly indexed LR is detected.
_LRS = ((1e-3, 3e-3), (4e-3, 2e-3), (5e-4, 1e-3))
MEMBER_COUNT = len(_LRS)
_BF16_ERROR_FACTOR = 2  # the allowed error, in units of the error of PyTorch's own bf16
_RELATIVE_FLOOR = 0.02  # for tensors where PyTorch's bf16 happens to be almost exact
# From 0, AdamW's first update is the gradient's sign, which rounding flips. This starts its divisor
# at 0.1, so that the update is continuous in the gradient.
_INITIAL_SQUARE = 1e-5


def measure_changes(engine: Engine, trainings: Sequence[TrainingRun]) -> State:
    """The losses and each tensor's change over two steps, stacked over MEMBER_COUNT trainings."""
    trainings = [replace(t, state=t.state | _create_squares(engine, t.state)) for t in trainings]
    copies = [
        replace(training, steps=2, schedule=Schedule(first, "step", first / second, 0.5), losses=[])
        for training, (first, second) in zip(trainings, _LRS, strict=True)
    ]
    train_population(engine, copies)
    changes = {"loss": torch.tensor([[*copy.losses, math.nan][:2] for copy in copies])}
    state = copies[0].state  # the content of unused optimizer state is undefined
    for name in state if engine.spec.optimizer.uses_state else get_weights(state):
        after = torch.stack([copy.state[name] for copy in copies]).float()
        if name in trainings[0].state:
            after -= torch.stack([t.state[name] for t in trainings]).to(after)
        changes[name] = after
    return changes


def _create_squares(engine: Engine, weights: State) -> State:
    """AdamW's second moments; empty for other optimizers."""
    return {
        SQUARE_PREFIX + name: torch.full_like(weight, _INITIAL_SQUARE)
        for name, weight in weights.items()
        if SQUARE_PREFIX + name in engine.slots[0]
    }


def get_error_ratios(actual: State, fp32: State, bf16: State) -> dict[str, float]:
    """For each tensor, the error of `actual` over the allowed error. NaN gives infinity.

    The arguments come from `measure_changes`; `fp32` and `bf16` from the eager engine.
    """
    ratios = {}
    for name, expected in fp32.items():
        error = float(torch.dist(actual[name], expected))
        allowed = _BF16_ERROR_FACTOR * float(torch.dist(bf16[name], expected))
        allowed += _RELATIVE_FLOOR * float(torch.linalg.vector_norm(expected))
        allowed += torch.finfo().eps * math.sqrt(expected.numel()) / 8  # rounding of the weights
        ratios[name] = error / allowed if math.isfinite(error + allowed) else math.inf
    return ratios
