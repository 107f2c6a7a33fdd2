"""Selects a population's engine variant and slot count by measurement."""

import logging
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch

from normsweep.models.engine import Engine
from normsweep.models.training import TrainingRun
from normsweep.resources.estimates import get_first_level_size, get_member_limit, supports_triton
from normsweep.training.engine_variants import EngineVariant, EngineVerifier, create_engine
from normsweep.training.torch_settings import release_gpu_memory
from normsweep.training.trainer import Trainer
from normsweep.utils.errors import SweepError
from normsweep.utils.text import get_first_line

_MAX_SLOTS = 32
_TIMED_SECONDS = 0.05
_MEMORY_FRACTION = 0.8  # of the free memory; the rest is for scoring
_MIN_SPEEDUP = 1.03  # required to double the slot count
_MIN_COMPILED_WORK = 30_000 * 16 * 256**2  # in a trial: 30,000 slices of the published size
_MAX_COMPILED_SPEEDUP = 2.5  # assumed over the uncompiled graph; beyond it, compiling is skipped
_HINT = "Set resources.engine to torch."
log = logging.getLogger("normsweep")


class StepMeasurement(NamedTuple):
    seconds: float  # for one member's step
    slot_count: int


@dataclass
class EngineChoice:
    """Made once for a `population_key`, so that it never depends on the members of a job."""

    variant: EngineVariant | None = None
    max_slots: int = _MAX_SLOTS
    errors: dict[EngineVariant, str] = field(default_factory=dict)  # why a variant is not used


class EngineSelector:
    """For the populations of one `population_key` on one device."""

    def __init__(self, trainer: Trainer, choice: EngineChoice | None = None) -> None:
        self.trainer, self.choice = trainer, choice or EngineChoice()
        self.requested = trainer.sweep.settings.resources.engine
        self.uses_grouped_network = trainer.device.type != "cuda" and self.requested != "triton"
        self._engine: Engine | None = None

    def get_engine(self, member_count: int) -> Engine:
        """With exactly `member_count` slots if grouped, otherwise with at most that many."""
        choice, slot_count = self.choice, member_count
        choice.variant = choice.variant or self._select_variant()
        if not self.uses_grouped_network:  # balanced: 33 members get 17 slots, not 32
            slot_count = math.ceil(member_count / math.ceil(member_count / choice.max_slots))
        if not self._engine or len(self._engine.slots) != slot_count:
            self._engine = None
            self._engine = create_engine(self.trainer, choice.variant, slot_count)
        return self._engine

    def halve_slots(self, member_count: int) -> bool:
        """After running out of memory. Returns False if there is no smaller population."""
        slot_count = len(self._engine.slots) if self._engine else member_count
        slot_count, self._engine = min(slot_count, self.choice.max_slots), None
        if self.uses_grouped_network or slot_count == 1:
            return False
        self.choice.max_slots = slot_count // 2
        log.warning("Out of memory with %d slots; continuing with %d.", slot_count, slot_count // 2)
        return True

    def describe_engine(self) -> dict[str, str]:
        """For the environment of a record."""
        variant, errors = self.choice.variant, self.choice.errors
        assert variant
        fields = {"engine": "torch", "step": variant}
        fields = {"engine": "triton"} if variant == "triton" else fields
        notes = [f"Training without the {name} step: {error}" for name, error in errors.items()]
        return fields | ({"note": " ".join(notes)} if notes else {})

    def _select_variant(self) -> EngineVariant:
        if self.uses_grouped_network:
            return "eager"
        trainer, verifier = self.trainer, EngineVerifier(self.trainer)
        measured: dict[EngineVariant, StepMeasurement] = {}
        if self.requested != "torch" and supports_triton(trainer.configuration):
            measured |= self._evaluate_variant("triton", verifier)
        if self.requested != "triton":
            measured |= self._evaluate_variant("captured", verifier)
        elif not measured:
            error = self.choice.errors["triton"]
            raise SweepError(f"resources.engine=triton cannot be used: {error} {_HINT}")
        if "captured" in measured and self._is_worth_compiling(measured):
            measured |= self._evaluate_variant("compiled", verifier)
        variant: EngineVariant = min(measured, key=measured.__getitem__, default="eager")
        slot_count = measured[variant].slot_count if measured else 1
        self.choice.max_slots = min(self.choice.max_slots, slot_count)
        return variant

    def _is_worth_compiling(self, measured: dict[EngineVariant, StepMeasurement]) -> bool:
        sweep, configuration = self.trainer.sweep, self.trainer.configuration
        key = configuration.population_key
        steps = max(max(c.steps) for c in sweep.configurations if c.population_key == key)
        work, fastest = steps * get_first_level_size(configuration), min(measured.values())
        can_be_fastest = measured["captured"].seconds < _MAX_COMPILED_SPEEDUP * fastest.seconds
        return work >= _MIN_COMPILED_WORK and can_be_fastest

    def _evaluate_variant(
        self, variant: EngineVariant, verifier: EngineVerifier
    ) -> dict[EngineVariant, StepMeasurement]:
        """Empty unless the variant works on this device and matches the eager step."""
        max_slots = min(_MAX_SLOTS, get_member_limit(self.trainer.sweep) or _MAX_SLOTS)
        try:
            if not (mismatch := verifier.find_mismatch(variant)):
                return {variant: measure_throughput(verifier, variant, max_slots)}
            self.choice.errors[variant] = mismatch
        except Exception as error:  # compilers and drivers raise arbitrary exception types
            log.debug("The %s step failed.", variant, exc_info=True)
            message = get_first_line(error)
            self.choice.errors[variant] = f"{type(error).__name__}: {message}."
            if variant == "triton" and isinstance(error, torch.AcceleratorError):
                log.error("The triton step caused a CUDA error: %s. %s", message, _HINT)
        return {}


def measure_throughput(
    verifier: EngineVerifier, variant: EngineVariant, max_slots: int
) -> StepMeasurement:
    if verifier.trainer.device.type != "cuda":  # Triton's interpreter is the only candidate
        return StepMeasurement(math.inf, max_slots)
    measure_step = partial(_measure_step, verifier.trainer, variant, verifier.test_runs[0])
    return find_best_slot_count(measure_step, max_slots)


def find_best_slot_count(
    measure_step: Callable[[int], tuple[float, float]], max_slots: int
) -> StepMeasurement:
    """Double the slots for as long as they fit in memory and a member's step gets faster.

    `measure_step` gives a slot count's seconds for a step, and its fraction of the free memory.
    """
    best, slot_count = StepMeasurement(math.inf, 0), 1
    while slot_count > best.slot_count:
        try:
            seconds, memory_fraction = measure_step(slot_count)
        except Exception:  # out of memory, or beyond a limit of the launch grid
            if not best.slot_count:
                raise
            break
        previous, best = best, min(best, StepMeasurement(seconds / slot_count, slot_count))
        if best.seconds * _MIN_SPEEDUP > previous.seconds:
            break
        fitting_count = int(slot_count * _MEMORY_FRACTION / memory_fraction)
        slot_count = min(2 * slot_count, max_slots, fitting_count)
    return best


def _measure_step(
    trainer: Trainer, variant: EngineVariant, training: TrainingRun, slot_count: int
) -> tuple[float, float]:
    release_gpu_memory()
    free_bytes, reserved_bytes = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
    engine = create_engine(trainer, variant, slot_count)
    seconds = time_step(engine, training)
    log.debug("%s step with %d slots: %.3f ms in total.", variant, slot_count, seconds * 1e3)
    return seconds, max(1, torch.cuda.memory_reserved() - reserved_bytes) / free_bytes


def time_step(engine: Engine, training: TrainingRun, seconds: float = _TIMED_SECONDS) -> float:
    """The seconds for one step of all slots, each holding a copy of `training`."""
    state = {name: tensor.to(engine.spec.device) for name, tensor in training.state.items()}
    slots, training = range(len(engine.slots)), replace(training, steps=10**8)
    for slot in slots:
        engine.load_state(slot, state)

    def time_segment(step_count: int) -> float:
        segments = dict.fromkeys(slots, training.get_next_segment(step_count))
        started = time.perf_counter()
        engine.train_segments(segments).tolist()  # synchronizes
        return (time.perf_counter() - started) / step_count

    time_segment(1)
    first = time_segment(1)
    if first > seconds:
        return first
    step_count = min(engine.step_limit, math.ceil(seconds / first))
    repeat_count = math.ceil(seconds / first / step_count)
    return statistics.median(time_segment(step_count) for _ in range(repeat_count))
