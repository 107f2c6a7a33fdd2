"""The MONAI contender: its cached data set and transforms, reused actors, and AMP on a GPU."""

from functools import cache

import h5py
import monai_compat  # noqa: F401
import plain
import torch
from monai.data import CacheDataset, ThreadDataLoader, set_track_meta
from monai.transforms import Compose, EnsureTyped, RandomizableTrait, Rotate, Transform
from torch.utils.data import DataLoader, Subset

MAX_CACHE_PIXELS = 2**28  # pixels; below this the rotations are cached too, which is fastest


class RotatePair(Transform):
    def __call__(self, item):
        image, mask = item["turn"](item["image"]), item["turn"](item["mask"], mode="nearest")
        return {"pair": (image, mask[0].long())}


class UncachedRotatePair(RotatePair, RandomizableTrait):
    """MONAI caches what comes before the first random transform."""


class PairSubset(Subset):
    def __getitems__(self, numbers):
        return [self.dataset[self.indices[number]]["pair"] for number in numbers]


@cache
def create_cached_dataset(path, device, angles):
    """Every slice at every angle: made once for each worker, and kept on the training device."""
    with h5py.File(path, "r") as file:
        images, masks = (
            torch.tensor(file[name][()], device=device).float() for name in ("images", "masks")
        )
    rotations = [Rotate(angle * torch.pi / 180, padding_mode="zeros") for angle in angles]
    items = [
        {"image": image, "mask": mask[None], "turn": rotation}
        for image, mask in zip(images, masks, strict=True)
        for rotation in rotations
    ]
    rotation = (
        RotatePair() if images.numel() * len(angles) <= MAX_CACHE_PIXELS else UncachedRotatePair()
    )
    transforms = Compose([EnsureTyped(["image", "mask"], track_meta=False), rotation])
    return CacheDataset(items, transforms, copy_cache=False, progress=False)


class Contender(plain.Contender):
    reuse_actors = True

    def create_loader(self, indices):
        set_track_meta(False)
        torch.backends.cudnn.benchmark = True
        count = len(self.angles)
        sample_indices = [int(index) * count + angle for index in indices for angle in range(count)]
        data = PairSubset(
            create_cached_dataset(self.path, self.device, self.angles), sample_indices
        )
        # A loading thread only pays where the step runs elsewhere.
        loader_class = ThreadDataLoader if self.device.type == "cuda" else DataLoader
        return loader_class(
            data, batch_size=self.configuration.batch_size, shuffle=True, drop_last=True
        )

    def autocast(self):
        return torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda")
