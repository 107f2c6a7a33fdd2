"""Creating each variant of the engines for a trainer, and checking it against the eager step."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Literal

import torch

from normsweep.models import verification
from normsweep.models.engine import Engine, State
from normsweep.models.torch_engines import EagerEngine, GraphEngine
from normsweep.models.training import TrainingRun
from normsweep.training.model_factory import build_network, build_on_device
from normsweep.training.torch_settings import is_out_of_memory, release_gpu_memory
from normsweep.training.trainer import Trainer

EngineVariant = Literal["triton", "compiled", "captured", "eager"]  # the last three are `torch`
_CHECK_SLOTS = 2  # fewer than the check has members, so that it also reuses a slot


def create_engine(
    trainer: Trainer, variant: EngineVariant, slot_count: int, precision: str | None = None
) -> Engine:
    release_gpu_memory()
    spec = replace(trainer.step_spec, precision=precision or trainer.sweep.precision)
    create_network = partial(build_on_device, trainer.architecture, trainer.device)
    if variant == "eager":
        return EagerEngine(create_network(slot_count), spec, slot_count)
    if variant != "triton":
        return GraphEngine(create_network, spec, slot_count, compiled=variant == "compiled")
    from normsweep.models.triton_engine import TritonEngine  # CPU builds of torch lack Triton

    with torch.device("meta"):
        network = build_network(trainer.architecture)
    return TritonEngine(network, spec, slot_count)


class EngineVerifier:
    """Compares variants with the eager step, on the trainer's own network and slices."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def find_mismatch(self, variant: EngineVariant) -> str | None:
        """A message that names the tensor furthest out of tolerance, or None."""
        ratios = self.get_error_ratios(variant)
        name = max(ratios, key=ratios.__getitem__)
        if ratios[name] <= 1:
            return None
        return f"{name} differs from the eager step by {ratios[name]:.1f} times the tolerance."

    def get_error_ratios(self, variant: EngineVariant) -> dict[str, float]:
        """With a smaller batch if necessary: the fp32 step needs more memory than training does."""
        configuration = self.trainer.configuration
        try:
            references = self._reference_changes
            actual = self._measure_changes(variant, _CHECK_SLOTS)
            return verification.get_error_ratios(actual, *references)
        except Exception as error:
            if configuration.batch_size == 1 or not is_out_of_memory(error):
                raise
        smaller = configuration.model_copy(update={"batch_size": configuration.batch_size // 2})
        return EngineVerifier(self.trainer.with_configuration(smaller)).get_error_ratios(variant)

    @cached_property
    def test_runs(self) -> list[TrainingRun]:
        seeds = range(verification.MEMBER_COUNT)
        return [self.trainer.create_run(None, seed, 1e-4) for seed in seeds]

    @cached_property
    def _reference_changes(self) -> list[State]:
        return [self._measure_changes("eager", 1, precision) for precision in ("fp32", "bf16")]

    def _measure_changes(
        self, variant: EngineVariant, slot_count: int, precision: str | None = None
    ) -> State:
        engine = create_engine(self.trainer, variant, slot_count, precision)
        return verification.measure_changes(engine, self.test_runs)
