import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from normsweep.models.surface import SURFACE_TOLERANCE, compute_surface_scores

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
PLAIN = {"pixel_mm": None, "slice_mm": None, "is_volume": False}


def create_blob_masks(seed, shape=(6, 40, 48)):
    """A prediction and a truth that are alike, and touch the border."""
    shared, own = gaussian_filter(
        np.random.default_rng(seed).normal(size=(2, *shape)), (0, 1, 4, 4)
    )
    return (shared + 0.5 * own > 0.01).astype(np.uint8), (shared > 0.01).astype(np.uint8)


def create_noisy_masks(seed, fraction):
    rng = np.random.default_rng(seed)
    _, y, x = np.indices((5, 120, 130))
    truth = (np.hypot(y - 50, x - 70) < rng.uniform(8, 25, (5, 1, 1))).astype(np.uint8)
    return truth ^ (rng.random(truth.shape) < fraction), truth


def compute_monai_scores(monai, prediction, truth, spacing):
    pair = [torch.from_numpy(mask == 1)[None, None] for mask in (prediction, truth)]
    options = {"include_background": True, "spacing": spacing}
    return (
        monai.metrics.compute_hausdorff_distance(*pair, percentile=95, **options).item(),
        monai.metrics.compute_surface_dice(*pair, [SURFACE_TOLERANCE], **options).item(),
    )


CASES = [
    *map(create_blob_masks, range(4)),
    *(create_noisy_masks(0, fraction) for fraction in (0.001, 0.03, 0.5)),
]


@pytest.mark.parametrize("masks", CASES)
@pytest.mark.parametrize("spacing", [None, (2.5, 0.7, 1.3)])
def test_volumes_match_monai(monai, masks, spacing):
    known = {"slice_mm": spacing and spacing[0], "pixel_mm": spacing and spacing[1:]}
    scores = compute_surface_scores(*masks, 1, **known, is_volume=True)
    assert scores == pytest.approx(compute_monai_scores(monai, *masks, spacing), rel=1e-5)


@pytest.mark.parametrize("masks", CASES)
def test_unrelated_slices_pool_monais_distances(monai, masks):
    prediction, truth = masks[0].copy(), masks[1].copy()
    prediction[0] = truth[1] = 0
    spacing = (0.7, 1.3)
    diagonal = math.hypot(*np.multiply(spacing, truth.shape[1:]))
    ways = [], []
    for pair in zip(torch.from_numpy(prediction == 1), torch.from_numpy(truth == 1), strict=True):
        edges, distances, _ = monai.metrics.utils.get_edge_surface_distance(
            *pair, spacing=spacing, symmetric=True, warn_empty=False
        )
        for way, edge, found in zip(ways, edges, distances, strict=True):
            way += found.tolist() if all(map(torch.any, pair)) else [diagonal] * int(edge.sum())
    expected = (
        max(np.percentile(w, 95) for w in ways),
        np.mean(np.concatenate(ways) <= SURFACE_TOLERANCE),
    )
    scores = compute_surface_scores(
        prediction, truth, 1, pixel_mm=spacing, slice_mm=8, is_volume=False
    )
    assert scores == pytest.approx(expected, rel=1e-5)


def test_a_volume_of_one_slice_is_2d(monai):
    prediction, truth = (mask[2:3] for mask in create_blob_masks(0))
    scores = compute_surface_scores(
        prediction, truth, 1, pixel_mm=(0.7, 1.3), slice_mm=None, is_volume=True
    )
    assert scores == pytest.approx(
        compute_monai_scores(monai, prediction[0], truth[0], (0.7, 1.3)), rel=1e-5
    )


def test_a_volume_without_slice_spacing_is_measured_in_pixels(monai):
    scores = compute_surface_scores(
        *create_blob_masks(1), 1, pixel_mm=(0.7, 1.3), slice_mm=None, is_volume=True
    )
    assert scores == pytest.approx(
        compute_monai_scores(monai, *create_blob_masks(1), None), rel=1e-5
    )


@pytest.mark.parametrize(("volume", "diagonal"), [(False, 50), (True, 130)])
def test_an_empty_prediction_scores_the_diagonal(volume, diagonal):
    truth = np.zeros((12, 15, 40), np.uint8)
    truth[3:5, 4:9, 4:9] = 2
    scores = compute_surface_scores(
        truth // 2, truth, 2, pixel_mm=(2, 1), slice_mm=10, is_volume=volume
    )
    assert scores == (diagonal, 0)


@pytest.mark.parametrize("volume", [False, True])
def test_what_is_predicted_on_ignored_pixels_changes_nothing(volume):
    prediction, truth = create_blob_masks(2)
    truth[:, :, 20:30] = 255
    scores = set()
    for value in (0, 1):
        prediction[truth == 255] = value
        scores.add(compute_surface_scores(prediction, truth, 1, **PLAIN | {"is_volume": volume}))
    assert len(scores) == 1


def test_the_border_of_ignored_pixels_is_no_boundary():
    truth = np.full((1, 40, 40), 255, np.uint8)
    truth[0, 10:20, 5:35] = 0
    prediction = np.zeros_like(truth)
    truth[0, 10:20, 5:15] = prediction[0, :, :20] = 1
    # Three sides are cuts, and would match. The only real edges are five pixels apart.
    assert compute_surface_scores(prediction, truth, 1, **PLAIN) == (5, 0)


def test_a_class_enclosed_by_ignored_pixels_has_the_best_or_worst_score():
    truth = np.full((1, 30, 40), 255, np.uint8)
    truth[0, 10:20, 10:20] = 1
    assert compute_surface_scores(np.ones_like(truth), truth, 1, **PLAIN) == (0, 1)
    assert compute_surface_scores(np.zeros_like(truth), truth, 1, **PLAIN) == (50, 0)
