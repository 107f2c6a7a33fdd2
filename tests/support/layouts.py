"""Directories of scans whose pixels show which mask, class and channel belongs to which image."""

import re
import shlex
from pathlib import Path

import numpy as np
from scans import save_scan, save_series


def create_labels(seed, class_count):
    labels = np.zeros((3, 24, 32), np.uint8)
    for value in range(1, class_count + 1):
        labels[:, 5 * value : 5 * value + 4, 2 + seed % 20 : 10 + seed % 20] = value
    return labels


def save_pair(root, images, masks, seed, *, are_classes=False):
    """Channel c is 60 * label + c + noise below 40. Mask n holds the n-th block as 255.

    `images` and `masks` are paths separated by " + ". One that ends in / is a DICOM series.
    """
    masks = masks.split(" + ") if masks else []
    blocks = create_labels(seed, max(1, len(masks)))
    image = np.random.default_rng(seed).integers(0, 40, blocks.shape, np.uint8)
    image += 60 * (blocks if are_classes else np.minimum(blocks, 1))
    files = {path: image + np.uint8(c) for c, path in enumerate(images.split(" + ")) if path}
    files |= {path: np.uint8(255) * (blocks == n) for n, path in enumerate(masks, 1)}
    for path, array in files.items():
        if path.endswith("/"):
            save_series(root / path, array, PatientID=f"id{seed}x")
        else:
            save_scan(root / path, array[0] if path.endswith((".png", ".gif")) else array)


def save_layout(root, images, masks, ids="p1 p2", slices="0", **options):
    """A pair for each subject `{s}` and each `{z}`."""
    names = [{"s": s, "z": z} for s in ids.split() for z in slices.split()]
    for seed, name in enumerate(names):
        save_pair(root, images.format(**name), masks.format(**name), seed, **options)
    return root


def check_pairs(store, subjects="p1 p2", channels=1):
    """Assert that each image has its own mask, and its channels in order."""
    assert store.catalog.subject_ids == sorted(subjects.split())
    assert store.catalog.channels == channels
    for case in store.catalog.cases:
        image = store.image(case).astype(int)
        np.testing.assert_array_equal(store.truth(case), image[:, 0] // 60)
        for channel in range(channels):
            np.testing.assert_array_equal(image[:, channel], image[:, 0] + channel)


def find_draft(message):
    return Path(re.search(r"^  (.*\.draft.*\.csv)$", message, re.M)[1])


def list_option_values(message, option):
    """The values that `message` recommends for `option`, as a shell would pass them."""
    values = re.findall(rf"{option} ('[^']*'|[^\s']*[^\s'.,])", message)
    return [shlex.split(value)[0] for value in values]
