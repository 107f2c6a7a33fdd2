import numpy as np
import pytest
import torch

from normsweep.models.metrics import compute_dice, compute_iou, count_pixels


@pytest.mark.parametrize("classes", [2, 3, 7])
def test_counts_match_a_confusion_matrix_without_the_ignored_pixels(classes):
    rng = np.random.default_rng(classes)
    prediction, truth = rng.integers(classes, size=(2, 4, 9, 11), dtype=np.uint8)
    truth[rng.random(truth.shape) < 0.2] = 255
    truth[3] = 255
    counts = count_pixels(prediction, truth, classes)
    assert counts.dtype == np.int64
    for predicted, true, row in zip(prediction, truth, counts, strict=True):
        confusion = np.zeros((classes, classes), int)
        np.add.at(confusion, (true[true != 255], predicted[true != 255]), 1)
        true_positives = confusion.diagonal()
        assert row.T.tolist() == [
            true_positives.tolist(),
            (confusion.sum(0) - true_positives).tolist(),
            (confusion.sum(1) - true_positives).tolist(),
        ]


def test_dice_and_iou_match_monai(monai):
    masks = np.random.default_rng(0).integers(3, size=(2, 5, 16, 16), dtype=np.uint8)
    one_hot = torch.nn.functional.one_hot(torch.from_numpy(masks).long()).movedim(-1, 2)
    counts = count_pixels(*masks, 3)
    np.testing.assert_allclose(
        compute_dice(counts), monai.metrics.compute_dice(*one_hot), rtol=1e-6
    )
    np.testing.assert_allclose(compute_iou(counts), monai.metrics.compute_iou(*one_hot), rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("score", [compute_dice, compute_iou])
def test_only_two_empty_masks_have_no_score(score):
    counts = [[0, 0, 0], [0, 4, 0], [0, 0, 4], [4, 0, 0]]
    np.testing.assert_equal(score(counts), [np.nan, 0, 0, 1])
