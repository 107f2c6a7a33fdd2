import numpy as np
import pytest
import torch

from normsweep.datasets.catalog import Case
from normsweep.datasets.geometry import Window
from normsweep.datasets.intensity import IntensityScaler
from normsweep.models import UNet
from normsweep.training.inference import Segmenter
from normsweep.training.scoring import score_case, summarize_scores


def score_rows(subject, prediction, truth, classes=3):
    """Each slice is one row of pixels, written as digits; x is ignored."""
    masks = [
        np.array([[[255 if c == "x" else int(c) for c in row]] for row in rows.split()], np.uint8)
        for rows in (prediction, truth)
    ]
    shape = masks[0].shape[1:]
    sizes = {"original_shape": shape, "shape": shape, "window": (0, 0, *shape)}
    case = Case(id="c", subject=subject, slices=len(masks[0]), foreground_pixels=0, **sizes)
    return score_case(case, *masks, classes)


def test_dsc_averages_over_classes_then_cases_then_subjects():
    cases = [
        score_rows("a", "1120", "1122"),
        score_rows("a", "0000", "1000"),
        score_rows("b", "1111", "1111"),
    ]
    scores = summarize_scores(cases)
    assert scores.metrics["dsc"] == pytest.approx([((1 + 2 / 3) / 2 + 0) / 2, 1])
    assert scores.class_dscs == ((0.5, pytest.approx(2 / 3)), (1, None))
    assert scores.get_mean() == pytest.approx((5 / 12 + 1) / 2)


def test_absent_classes_are_counted_separately_and_ignored_pixels_nowhere():
    scores = summarize_scores(
        [score_rows("a", "12211", "100xx"), score_rows("b", "01000", "00000")]
    )
    assert (scores.metrics["dsc"], scores.get_mean()) == ((1, None), 1)
    assert (scores.false_positive_cases, scores.false_positive_pixels) == (2, 3)


def test_slice_dsc_skips_true_negatives_and_scores_false_positives_zero():
    scores = summarize_scores([score_rows("a", "11 00 10 10", "11 00 00 11", classes=2)])
    assert scores.slice_dsc_mean == pytest.approx(np.mean([1, 0, 2 / 3]))
    assert scores.slice_dsc_std == pytest.approx(np.std([1, 0, 2 / 3]))


def segment_image(segmenter, image, volume=False):
    shape = image.shape[2:]
    return segmenter.segment_image(
        image, IntensityScaler.from_image(image, (0.0, 1.0)), Window(0, 0, *shape), shape, volume
    )


def test_bn_test_statistics_come_from_batches_of_the_training_size():
    torch.manual_seed(0)
    network = UNet(norm="bn", levels=2, features=4)
    image = (
        np.random.default_rng(0).random((5, 1, 8, 8), "f4")
        * np.arange(1, 6)[:, None, None, None]
        / 5
    )
    actual = segment_image(Segmenter(network, (8, 8), "fp32", "test", 2), image)
    batches = torch.tensor(image).float().split(2)
    np.testing.assert_array_equal(
        actual, torch.cat([network.train()(b).argmax(1) for b in batches])
    )


@pytest.mark.parametrize(
    ("volume", "expected"), [(False, ["11000", "00011"]), (True, ["00001", "00011"])]
)
def test_the_largest_component_is_kept_in_each_slice_or_in_the_volume(volume, expected):
    threshold = torch.nn.Conv2d(1, 2, 1)
    threshold.load_state_dict(
        {"weight": torch.tensor([0.0, 1]).view(2, 1, 1, 1), "bias": torch.tensor([0.5, 0])}
    )
    image = np.array([[[[1, 1, 0, 0, 1]]], [[[0, 0, 0, 1, 1]]]], "f4")
    actual = segment_image(Segmenter(threshold, (1, 5), "fp32", None, 1, True), image, volume)
    assert ["".join(map(str, row[0])) for row in actual] == expected
