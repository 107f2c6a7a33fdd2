"""Estimates the duration of a job by timing a few real steps."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from normsweep.config.resolver import group_by_training
from normsweep.config.spec import Configuration, Sweep
from normsweep.datasets.batches import SliceDataset
from normsweep.datasets.case_view import orient_case
from normsweep.datasets.geometry import Shape, Window
from normsweep.datasets.intensity import IntensityScaler
from normsweep.datasets.store import Store
from normsweep.models.engine import Engine, State
from normsweep.models.training import TrainingRun
from normsweep.resources.estimates import (
    ResourceRequest,
    estimate_weight_count,
    get_first_level_size,
)
from normsweep.storage.records import RUNGS
from normsweep.training.engine_selection import EngineChoice, EngineSelector, time_step
from normsweep.training.norm_statistics import find_input_norms
from normsweep.training.scoring import score_case
from normsweep.training.sliding_window import count_windows
from normsweep.training.torch_settings import use_training_settings
from normsweep.training.trainer import Trainer

_PROFILE_SECONDS = 0.2  # for each step type
_LONG_STEP_SECONDS = 0.5  # beside it, oneDNN's planning in the first step is negligible
_MAX_CPU_BATCH_SIZE = 16 * 256**2  # first-level values; a larger batch is extrapolated
# From this size on a CPU, norms of similar cost share one timing: the convolutions dominate it.
_MIN_SHARED_WEIGHT_COUNT = 2_000_000


class _TrialOverhead(NamedTuple):
    """In seconds."""

    setup: float
    scoring: float  # in one mode
    running_loss: float  # at one rung


class Profiler:
    """Times each step type in a sweep once."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self._step_seconds: dict[Hashable, float] = {}
        self._overheads: dict[Hashable, _TrialOverhead] = {}
        self._states: dict[Hashable, State] = {}  # of the last network: drawing one is slow
        self._choices: dict[Hashable, EngineChoice] = defaultdict(EngineChoice)
        self._row_counts = {
            k: len(keys) for keys in group_by_training(sweep).values() for k in keys
        }
        similar = [c for c in sweep.configurations if c.norm_spec.is_cheap]
        common = statistics.mode(map(_get_timed_norm, similar)) if similar else None
        self._common_norm = next(
            ({"norm": c.norm, "groups": c.groups} for c in similar if _get_timed_norm(c) == common),
            {},
        )

    def estimate_job_seconds(
        self, configuration: Configuration, resources: ResourceRequest, member_count: int
    ) -> float:
        """For `member_count` trials together, trained to the end and scored."""
        size = configuration.batch_size
        if not resources.gpus:
            max_size = size * _MAX_CPU_BATCH_SIZE // get_first_level_size(configuration)
            size = max(1, min(size, max_size))
        # Few steps, so that torch.compile is skipped.
        sample = configuration.model_copy(update={"batch_size": size, "steps": (1,)})
        is_large = estimate_weight_count(sample.model) >= _MIN_SHARED_WEIGHT_COUNT
        if is_large and not resources.gpus and sample.norm_spec.is_cheap:
            sample = sample.model_copy(update=self._common_norm)
        step, overhead = self._get_timing(sample, resources, member_count)
        step *= configuration.batch_size / size
        is_grouped = member_count > 1 and not resources.gpus  # its idle slots are computed too
        steps = max(configuration.steps) if is_grouped else statistics.fmean(configuration.steps)
        scoring_count = len(configuration.bn_modes) * self._row_counts[configuration.key]
        trial_seconds = overhead.setup + overhead.scoring * scoring_count
        if configuration.norm_spec.has_running_statistics:  # its running loss at each rung
            trial_seconds += len(RUNGS) * overhead.running_loss
        return steps * step + trial_seconds * member_count

    def _get_timing(
        self, sample: Configuration, resources: ResourceRequest, member_count: int
    ) -> tuple[float, _TrialOverhead]:
        """The seconds of one step of all members, and the overhead of each."""
        train = sample.train
        network = (
            _get_timed_norm(sample),
            sample.model,
            sample.canvas,
            sample.sampler_spec,
            resources,
        )
        step_options = train.optimizer, bool(train.clip_norm), train.loss, bool(train.dice_weight)
        kind = network, sample.batch_size, step_options
        if (kind, member_count) not in self._step_seconds:
            with _open_trainer(self.sweep, sample, resources) as trainer:
                setup_started = time.perf_counter()
                training = trainer.create_run(1, 0, 1e-4, self._states.get(network))
                self._states = {network: training.state}
                setup = time.perf_counter() - setup_started
                engine = EngineSelector(trainer, self._choices[kind]).get_engine(member_count)
                step = _time_engine_step(engine, training, resources)
                self._step_seconds[kind, member_count] = step * member_count / len(engine.slots)
                if network not in self._overheads:
                    # cuDNN and oneDNN plan each shape at its first use.
                    if resources.gpus or step < _LONG_STEP_SECONDS:
                        _time_scoring(trainer, training.state)
                    scoring = _time_scoring(trainer, training.state)
                    self._overheads[network] = _TrialOverhead(setup, *scoring)
        return self._step_seconds[kind, member_count], self._overheads[network]


def _time_engine_step(engine: Engine, training: TrainingRun, resources: ResourceRequest) -> float:
    """On a CPU, a long step runs only once."""

    def read_clock() -> float:
        # System time is that of page faults, which end once the allocator has grown.
        return time.perf_counter() - os.times().system / resources.cpus

    if not resources.gpus:
        segments = dict.fromkeys(range(len(engine.slots)), training.get_next_segment(1))
        for slot in segments:
            engine.load_state(slot, training.state)
        started = read_clock()
        engine.train_segments(segments)
        if (seconds := read_clock() - started) > _LONG_STEP_SECONDS:
            return seconds
    return time_step(engine, training, _PROFILE_SECONDS)


def _get_timed_norm(configuration: Configuration) -> str:
    return configuration.norm_spec.timing_equivalent or configuration.norm


@contextmanager
def _open_trainer(
    sweep: Sweep, configuration: Configuration, resources: ResourceRequest
) -> Iterator[Trainer]:
    with Store(sweep.settings.store) as store, use_training_settings(resources) as device:
        slices = SliceDataset(store, configuration.intensity, configuration.slice_canvas, device)
        if resources.gpus:
            slices.make_resident_if_small()
        sweep = sweep.model_copy(update={"configurations": (configuration,)})
        yield Trainer(sweep, configuration, slices)


def _time_scoring(trainer: Trainer, state: State) -> tuple[float, float]:
    """For one fold and the test stores, and for a running loss. From the smallest labelled case."""
    sweep, store = trainer.sweep, trainer.slices.store
    subjects = set(sweep.get_training_subjects(None))
    cases = [case for case in store.catalog.cases if case.subject in subjects]
    case = min(cases, key=lambda case: (not case.foreground_pixels, case.slices))
    segmenter = trainer.create_segmenter(state, None)
    pixels = 2**16 if trainer.device.type == "cpu" else 2**20
    count = max(1, min(case.slices, pixels // math.prod(trainer.configuration.canvas)))
    image, truth = store.image(case)[:count], store.truth(case)[:count]
    window, original_shape, shape = case.window, case.original_shape, case.shape

    def count_passes(shape: Shape) -> int:
        return math.prod(map(count_windows, shape, segmenter.canvas))

    if segmenter.uses_windows:  # a whole slice can have hundreds of windows
        count, (height, width) = 1, segmenter.canvas
        image, truth = image[:1, :, :height, : 4 * width], truth[:1]
        original_shape = shape = image.shape[2], image.shape[3]
        window = Window(0, 0, *shape)
    started = time.perf_counter()
    scaler = IntensityScaler.from_image(image, "slice")
    segmenter.segment_image(image, scaler, window, original_shape, case.volume)
    segmented = time.perf_counter()
    score_case(case, truth, truth, len(sweep.labels))
    per_slice = (time.perf_counter() - segmented) / count
    per_pass = (segmented - started) / count / count_passes(shape)
    pass_count = sum(c.slices * count_passes(c.shape) for c in cases) / len(sweep.folds)
    slice_count = sum(c.slices for c in cases) / len(sweep.folds)
    shapes = list(_list_test_shapes(sweep))
    is_oversized = any(count_passes(shape) > 1 for _, shape in shapes)
    if is_oversized and not segmenter.uses_windows and find_input_norms(segmenter.network, "test"):
        pass_count *= len(sweep.folds)  # norm statistics are measured on the training cases
    pass_count += sum(slices * count_passes(shape) for slices, shape in shapes)
    slice_count += sum(slices for slices, _ in shapes)
    return slice_count * per_slice + pass_count * per_pass, trainer.count_probe_slices(1) * per_pass


def _list_test_shapes(sweep: Sweep) -> Iterator[tuple[int, Shape]]:
    """The slice count and input size of each case of the test stores."""
    for path, external in zip(sweep.settings.test_stores, sweep.external_stores, strict=True):
        with Store(path) as store:
            for case, geometry in zip(store.catalog.cases, external.geometries, strict=True):
                yield orient_case(case, geometry.axis_map).slices, geometry.shape
