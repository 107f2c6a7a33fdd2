"""The plain contender: eager fp32, and a DataLoader over h5py with SciPy's rotation."""

import itertools
from contextlib import nullcontext
from pathlib import Path

import h5py
import numpy as np
import torch
from scipy import ndimage
from torch import nn
from torch.utils.data import DataLoader, Dataset

from normsweep.datasets import Store
from normsweep.datasets.epochs import list_rotation_angles
from normsweep.datasets.intensity import IntensityScaler

NORMS = {"in": lambda channels: nn.InstanceNorm2d(channels, affine=True), "bn": nn.BatchNorm2d}


def write_slices(sweep, path: Path) -> None:
    """The file that a user's conversion script would make, already scaled. This is not timed."""
    store = Store(sweep.settings.store)
    cases = store.catalog.cases
    images = [
        IntensityScaler.from_image(x, "percentile").scale_image(x, slice(None))
        for x in map(store.image, cases)
    ]
    fold_by_subject = {subject: n for n, fold in enumerate(sweep.folds, 1) for subject in fold}
    with h5py.File(path, "w") as file:
        file["images"] = np.concatenate(images)
        file["masks"] = np.concatenate([store.mask(case) for case in cases])
        file["truths"] = np.concatenate([store.truth(case) for case in cases])
        file["folds"] = np.concatenate(
            [[fold_by_subject[case.subject]] * case.slices for case in cases]
        )
        file.attrs["window"] = cases[0].window


class UNet(nn.Module):
    """The published network as it is usually written."""

    def __init__(self, norm, levels, features):
        super().__init__()

        def create_block(convolution):
            sigma = (2 / (9 * convolution.out_channels)) ** 0.5
            nn.init.trunc_normal_(convolution.weight, 0, sigma, -2 * sigma, 2 * sigma)
            nn.init.constant_(convolution.bias, 0.1)
            return nn.Sequential(convolution, NORMS[norm](convolution.out_channels), nn.ReLU(True))

        def create_level(inputs, width):
            return nn.Sequential(
                *(create_block(nn.Conv2d(n, width, 3, 1, 1)) for n in (inputs, width))
            )

        widths = [features * 2**depth for depth in range(levels)]
        self.down = nn.ModuleList(map(create_level, [1, *widths], widths))
        self.up = nn.ModuleList(
            create_block(nn.ConvTranspose2d(2 * w, w, 3, 2, 1, 1)) for w in widths[:-1]
        )
        self.merge = nn.ModuleList(create_level(2 * w, w) for w in widths[:-1])
        self.head = nn.Conv2d(features, 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class RotatedDataset(Dataset):
    def __init__(self, path, samples):
        self.path, self.samples, self.arrays = path, samples, None

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, number):
        if self.arrays is None:
            file = h5py.File(self.path, "r")
            self.arrays = file["images"], file["masks"]
        index, angle = self.samples[number]
        image = ndimage.rotate(self.arrays[0][index, 0], angle, reshape=False, order=1)
        mask = ndimage.rotate(self.arrays[1][index], angle, reshape=False, order=0)
        return image[None], mask.astype(np.int64)


class Contender:
    reuse_actors = False

    def __init__(self, sweep, configuration, path, device):
        self.sweep, self.configuration, self.path = sweep, configuration, path
        self.device = torch.device(device)
        self.angles = list_rotation_angles(
            configuration.train.rotate_max, configuration.train.rotate_step
        )
        with h5py.File(path, "r") as file:
            self.folds = file["folds"][()]
        model = configuration.model
        self.network = UNet(configuration.norm, model.levels, model.features).to(self.device)

    def create_loader(self, indices):
        # On a CPU each trial has one core, so loader processes would only take turns with it.
        workers = 8 if self.device.type == "cuda" else 0
        return DataLoader(
            RotatedDataset(self.path, list(itertools.product(indices, self.angles))),
            self.configuration.batch_size,
            shuffle=True,
            drop_last=True,
            num_workers=workers,
            persistent_workers=bool(workers),
            pin_memory=bool(workers),
        )

    def autocast(self):
        return nullcontext()

    def train(self, lr, fold, steps):
        """Yields after each step."""
        create_loader = self.create_loader(np.flatnonzero(self.folds != fold))
        optimizer = torch.optim.SGD(self.network.parameters(), lr, momentum=0.9)
        decay = torch.optim.lr_scheduler.StepLR(optimizer, max(1, steps // 2), 0.2)
        batches = itertools.chain.from_iterable(itertools.repeat(create_loader))
        for images, masks in itertools.islice(batches, steps):
            optimizer.zero_grad()
            with self.autocast():
                logits = self.network(images.to(self.device))
                loss = nn.functional.cross_entropy(logits, masks.to(self.device))
            loss.backward()
            optimizer.step()
            decay.step()
            yield loss.item()

    @torch.no_grad()
    def score_fold(self, fold):
        """The mean slice DSC at the original resolution; BN is scored both ways."""
        with h5py.File(self.path, "r") as file:
            indices = np.flatnonzero(self.folds == fold)
            top, left, height, width = file.attrs["window"]
            images = torch.tensor(file["images"][indices])
            truths = torch.tensor(file["truths"][indices, top : top + height, left : left + width])
        for test_statistics in [False, True] if self.configuration.norm == "bn" else [False]:
            self.network.train(test_statistics)
            masks = []
            for batch in images.split(self.configuration.batch_size if test_statistics else 16):
                logits = self.network(batch.to(self.device))
                logits = nn.functional.interpolate(logits, truths.shape[1:], mode="bilinear")
                masks.append((logits[:, 1] > logits[:, 0]).cpu())
            masks = torch.cat(masks)
            dsc = 2 * (masks * truths).sum((1, 2)) / (masks.sum((1, 2)) + truths.sum((1, 2)))
        return dsc.nanmean().item()
