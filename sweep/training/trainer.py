"""One configuration on one device: connects the store's slices to the training loop."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from normsweep.config.resolver import build_epochs
from normsweep.config.spec import Configuration, Sweep
from normsweep.datasets.augmentation import copy_to_device
from normsweep.datasets.batches import SampleStream, SliceDataset, SliceSampler, apply_windows
from normsweep.datasets.epochs import EpochSampler
from normsweep.datasets.intensity import IntensityScaler
from normsweep.models.engine import State, StepSpec, get_weights
from normsweep.models.learner import create_autocast
from normsweep.models.losses import compute_cross_entropy
from normsweep.models.norms import set_bn_stats
from normsweep.models.training import TrainingRun
from normsweep.training.custom_loss import load_loss
from normsweep.training.inference import Segmenter
from normsweep.training.initial_weights import build_initial_state
from normsweep.training.model_factory import build_on_device

PROBE_SLICES = 32


class Trainer:
    def __init__(
        self,
        sweep: Sweep,
        configuration: Configuration,
        slices: SliceDataset,
        empty_slices: NDArray[np.bool_] | None = None,
    ) -> None:
        self.sweep, self.configuration, self.slices = sweep, configuration, slices
        self.empty_slices, self.device = empty_slices, slices.device
        self.architecture = sweep.build_architecture(configuration)
        self._eval_network = build_on_device(self.architecture, self.device)

    def with_configuration(self, configuration: Configuration) -> "Trainer":
        """For a configuration with the same `population_key`, sharing the network."""
        trainer = copy.copy(self)
        trainer.configuration = configuration
        return trainer

    @property
    def step_spec(self) -> StepSpec:
        train = self.configuration.train
        return StepSpec(
            device=self.device,
            batch_size=self.configuration.batch_size,
            image_shape=(self.architecture.input_channels, *self.configuration.canvas),
            create_sampler=partial(SliceSampler, self.slices, spec=self.configuration.sampler_spec),
            precision=self.sweep.precision,
            optimizer=train.create_optimizer(),
            custom_loss=load_loss(self.sweep, self.configuration),
            dice_weight=train.dice_weight,
        )

    def create_run(
        self, fold: int | None, seed: int, lr: float, state: State | None = None
    ) -> TrainingRun:
        """A training without `fold`. Fold and seed determine its sample order and default state."""
        train, entropy = self.configuration.train, (seed, fold or 0)
        epochs = self._get_epochs(fold, seed)
        torch_seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        step_count = train.steps or train.epochs * epochs.step_count
        spec, assign_regions = self.configuration.sampler_spec, None
        if spec.patch_shape:
            locator = self.slices.patch_locator
            assign_regions = partial(locator.assign_regions, spec, train.foreground_patches)
        stream = SampleStream(epochs, entropy, self._get_window(fold, seed), assign_regions)
        if state is None:
            state = build_initial_state(
                self.architecture, self.configuration, torch_seed, step_count
            )
        return TrainingRun(
            state=state,
            steps=step_count,
            schedule=train.create_schedule(lr),
            draw_samples=stream.draw_samples,
            ignores_input=partial(self._ignores_input, fold, seed),
            seed=torch_seed if self.architecture.sources or train.loss else None,
        )

    def create_segmenter(self, state: State, bn_stats: str | None) -> Segmenter:
        """Valid until this trainer loads another state."""
        self._eval_network.load_state_dict(get_weights(state))
        configuration = self.configuration
        return Segmenter(
            self._eval_network,
            configuration.canvas,
            self.sweep.precision,
            bn_stats,
            configuration.batch_size,
            configuration.train.largest_component,
            configuration.model.context_slices,
            uses_windows=configuration.patch_shape is not None,
        )

    def read_case(
        self, case_index: int, fold: int | None, seed: int = 0
    ) -> tuple[NDArray[Any], IntensityScaler]:
        """A case's unscaled image, and its scaling for a network trained without `fold`."""
        store = self.slices.store
        image = store.image(store.catalog.cases[case_index])
        if window := self._get_window(fold, seed):
            return image, IntensityScaler.from_image(image, window)
        return image, self.slices.get_scaler(case_index)

    def compute_running_loss(self, fold: int, state: State, seed: int = 0) -> float:
        """The loss on training slices under BN's running statistics. It may not be finite."""
        probes = self._probe_network(fold, seed, state, "train")
        losses = [compute_cross_entropy(logits, y[:, None].long()) for logits, y in probes]
        return float(torch.stack(losses).mean())

    def count_probe_slices(self, fold: int, seed: int = 0) -> int:
        """Those of `compute_running_loss`. With patches, a slice can occur several times."""
        return min(PROBE_SLICES, len(self._get_epochs(fold, seed).fixed_indices))

    def _ignores_input(self, fold: int | None, seed: int, state: State) -> bool:
        first = None
        for logits, _ in self._probe_network(fold, seed, state, "test"):
            first = logits[:1] if first is None else first
            if not torch.allclose(logits, first, rtol=1e-6, atol=1e-6):
                return False
        return True

    def _probe_network(
        self, fold: int | None, seed: int, state: State, bn_stats: str
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Logits and labels of a fixed sample of the training slices."""
        self._eval_network.load_state_dict(get_weights(state))
        set_bn_stats(self._eval_network.eval(), bn_stats)
        indices = self._get_epochs(fold, seed).fixed_indices
        random, spec = np.random.default_rng(0), self.configuration.sampler_spec
        sample = random.permutation(indices)[:PROBE_SLICES]
        size = max(2, self.configuration.batch_size)
        for start in range(0, len(sample), size):
            batch, shape, corners = sample[start : start + size], spec.patch_shape, None
            if shape:
                fraction = self.configuration.train.foreground_patches
                corners = self.slices.patch_locator.draw_corners(batch, shape, fraction, random)
            images, labels = self.slices.read_batch(batch, spec.context_slices, shape, corners)
            if window := self._get_window(fold, seed):
                images = apply_windows(images, copy_to_device(np.array([window]), self.device))
            with torch.no_grad(), create_autocast(self.device, self.sweep.precision):
                logits = self._eval_network(images)
            yield logits, labels

    def _get_window(self, fold: int | None, seed: int) -> tuple[float, float] | None:
        """None if `slices` are already scaled."""
        return self.sweep.get_foreground_window(fold, seed) if self.slices.is_unscaled else None

    def _get_epochs(self, fold: int | None, seed: int) -> EpochSampler:
        subjects = self.sweep.get_training_subjects(fold, seed)
        train, batch_size = self.configuration.train, self.configuration.batch_size
        return build_epochs(self.slices.store, subjects, train, batch_size, self.empty_slices)
