"""Scans whose intensities follow their masks, so that a misplaced mask is detectable."""

import numpy as np

CLASS_1_PIXELS, CLASS_2_PIXELS = 12 * 9, 8 * 12  # in each slice


def create_phantom(seed, class_count=1, shape=(6, 40, 48)):
    """(image, mask) in (z, y, x) order. No flip or transposition leaves the mask unchanged."""
    mask = np.zeros(shape, np.uint8)
    for index in range(shape[0]):
        row, column = 3 + index % 7, 4 + 2 * (index % 3)
        mask[index, row : row + 12, column : column + 9] = 1
        if class_count > 1:
            mask[index, row + 14 : row + 22, column + 14 : column + 26] = 2
    noise = np.random.default_rng(seed).integers(10, 40, shape)
    return (noise + 60 * mask).astype(np.int16), mask


def read_truths(store):
    return [store.truth(case) for case in store.catalog.cases]


def assert_masks_match_images(store):
    """The intensity of a phantom's pixel determines its class."""
    for case in store.catalog.cases:
        assert case.foreground_pixels > 0
        np.testing.assert_array_equal(store.truth(case), store.image(case)[:, 0] // 60)
