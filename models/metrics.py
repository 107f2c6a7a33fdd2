"""Overlap scores, from pixel counts that can be added up over slices."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

IGNORED = 255  # in the truth: padding and unlabelled pixels


def count_pixels(
    prediction: NDArray[np.uint8], truth: NDArray[np.uint8], class_count: int
) -> NDArray[np.int64]:
    """True positives, false positives and false negatives, as (slices, classes, 3).

    Both masks are (slices, height, width) class indices. Ignored pixels count nowhere.
    """
    assert prediction.shape == truth.shape and truth.ndim == 3
    counts = np.empty((len(truth), class_count, 3), np.int64)
    # A slice at a time stays in the cache, and count_nonzero is fast only without an axis.
    for predicted, true, row in zip(prediction, truth, counts, strict=True):
        scored = true != IGNORED
        for label in range(class_count):
            positive, present = (predicted == label) & scored, true == label
            tp = np.count_nonzero(positive & present)
            row[label] = tp, np.count_nonzero(positive) - tp, np.count_nonzero(present) - tp
    return counts


def compute_dice(counts: ArrayLike) -> NDArray[np.float64]:
    """The DSC of (..., 3) counts. NaN where truth and prediction are both empty."""
    return _compute_overlap(counts, tp_weight=2)


def compute_iou(counts: ArrayLike) -> NDArray[np.float64]:
    """Intersection over union of (..., 3) counts. NaN where both are empty."""
    return _compute_overlap(counts, tp_weight=1)


def _compute_overlap(counts: ArrayLike, tp_weight: int) -> NDArray[np.float64]:
    tp, fp, fn = np.moveaxis(np.asarray(counts, np.float64), -1, 0)
    with np.errstate(invalid="ignore"):
        return np.asarray(tp_weight * tp / (tp_weight * tp + fp + fn))
