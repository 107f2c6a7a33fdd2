"""A reference training loop with torch's own layers and optimizer, to test the engines."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from normsweep.models import UNet
from normsweep.models.engine import StepSpec, get_weights
from normsweep.models.losses import compute_dice_loss
from normsweep.models.norm_specs import get_norm_spec
from normsweep.models.optimizers import OPTIMIZERS, SQUARE_PREFIX
from normsweep.models.schedules import Schedule
from normsweep.models.torch_engines import EagerEngine, GraphEngine
from normsweep.models.training import TrainingRun, train_population

NORMS = {
    "none": lambda channels: nn.Identity(),
    "bn": nn.BatchNorm2d,
    "gn": lambda channels: nn.GroupNorm(2, channels),
    "in": lambda channels: nn.InstanceNorm2d(channels, affine=True),
    "ln": lambda channels: nn.GroupNorm(1, channels),
}
SLICE_COUNT = 12


class TensorSampler:
    def __init__(self, images, labels, capacity):
        self.images, self.labels = images, labels
        self.indices = torch.zeros(capacity, dtype=torch.long, device=images.device)

    def load_samples(self, samples):
        self.indices[: len(samples)] = torch.from_numpy(samples[:, 0])

    def sample_batch(self, count):
        return self.images[self.indices[:count]], self.labels[self.indices[:count]]


@dataclass(frozen=True)
class Problem:
    """A network and random slices. Each member draws its weights and samples from its seed."""

    norm: str
    batch_size: int = 2
    shape: tuple = (1, 16, 16)
    levels: int = 3
    features: int = 4
    classes: int = 2
    optimizer: str = "sgd"
    clip_norm: float | None = None
    momentum: float = 0.9
    weight_decay: float = 0
    dice_weight: float = 0
    precision: str = "fp32"
    device: str = "cpu"

    def create_slices(self):
        images = torch.rand(SLICE_COUNT, *self.shape, generator=torch.Generator().manual_seed(0))
        labels = (images[:, 0] ** 2 * self.classes).to(torch.uint8)
        labels[:, :2] = 255
        return images, labels

    def create_network(self, seed=0, norm=None, member_count=1):
        sizes = {"levels": self.levels, "features": self.features, "classes": self.classes}
        network = UNet(
            norm=norm or self.norm, groups=2, channels=self.shape[0], lanes=member_count, **sizes
        )
        network.initialize_weights(torch.Generator().manual_seed(seed))
        return network

    def create_engine(self, variant, slot_count=1, **options):
        slices = [tensor.to(self.device) for tensor in self.create_slices()]
        spec = StepSpec(
            device=torch.device(self.device),
            batch_size=self.batch_size,
            image_shape=self.shape,
            create_sampler=partial(TensorSampler, *slices),
            precision=self.precision,
            optimizer=OPTIMIZERS[self.optimizer].from_settings(self),
            dice_weight=self.dice_weight,
        )
        if variant == "triton":
            from normsweep.models.triton_engine import TritonEngine

            return TritonEngine(self.create_network().to("meta"), spec, slot_count, **options)
        layout = getattr(torch, get_norm_spec(self.norm).memory_format)

        def create_network(member_count=1):
            return self.create_network(member_count=member_count).to(
                self.device, memory_format=layout
            )

        if variant == "eager":
            return EagerEngine(create_network(slot_count), spec, slot_count)
        return GraphEngine(create_network, spec, slot_count, compiled=variant == "compiled")

    def create_training(self, seed, steps=6, lr=0.05, ignores_input=False):
        """The LR falls to a fifth after half of the steps."""

        def draw_samples(first_step, step_count):
            generators = (np.random.default_rng([seed, first_step + n]) for n in range(step_count))
            shape = self.batch_size, 1
            return np.array([g.integers(SLICE_COUNT, size=shape) for g in generators], float)

        state, schedule = self.create_network(seed).state_dict(), Schedule(lr, "step", 5, 0.5)
        return TrainingRun(state, steps, schedule, draw_samples, lambda _: ignores_input)

    def train_reference(self, training, dtype=torch.float64):
        """The losses and the final weights of a training that has not started."""
        network, losses = self.create_network(norm=NORMS[self.norm]).to(dtype), []
        network.load_state_dict(training.state, strict=False)
        if self.optimizer == "adamw":
            create = partial(torch.optim.AdamW, betas=(self.momentum, 0.999))
        else:
            nesterov = self.optimizer == "nesterov"
            create = partial(torch.optim.SGD, momentum=self.momentum, nesterov=nesterov)
        optimizer = create(network.parameters(), weight_decay=self.weight_decay)
        for name, parameter in network.named_parameters():
            if (square := training.state.get(SQUARE_PREFIX + name)) is not None:
                moments = {"exp_avg": 0 * parameter.data, "exp_avg_sq": square.to(dtype).clone()}
                optimizer.state[parameter] = {"step": torch.zeros(())} | moments
        images, labels = self.create_slices()
        for step, rows in enumerate(training.draw_samples(0, training.steps)):
            optimizer.param_groups[0]["lr"] = training.schedule.lr / (
                5 if step >= round(training.steps / 2) else 1
            )
            optimizer.zero_grad()
            indices = rows[:, 0].astype(int)
            logits, truth = network(images[indices].to(dtype)), labels[indices].long()
            loss = nn.functional.cross_entropy(logits, truth, ignore_index=255)
            loss = loss + self.dice_weight * compute_dice_loss(logits, truth[:, None])[0]
            loss.backward()
            if self.clip_norm:
                nn.utils.clip_grad_norm_(network.parameters(), self.clip_norm)
            optimizer.step()
            losses.append(loss.item())
        return losses, {k: v for k, v in network.state_dict().items() if "num_batches" not in k}

    def assert_matches_plain_loop(self, engine, trainings, tolerance=1e-3, dtype=torch.float64):
        """Each tensor's change is compared with the size of that change."""
        initial = [training.state for training in trainings]
        expected = [self.train_reference(training, dtype) for training in trainings]
        train_population(engine, trainings)
        for training, before, (losses, state) in zip(trainings, initial, expected, strict=True):
            assert training.losses == pytest.approx(losses, rel=tolerance)
            assert get_weights(training.state).keys() == state.keys()
            for name, value in state.items():
                allowed = tolerance * (value - before[name]).abs().max() + 3e-7 * max(
                    1, value.abs().max()
                )
                assert (training.state[name].cpu() - value).abs().max() <= allowed, name
