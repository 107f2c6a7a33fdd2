import numpy as np
import pytest
from scipy.ndimage import generic_filter

from normsweep.models.errors import ModelError
from normsweep.models.kohonen.features import WINDOW_SIZE, FeatureExtractor, FeatureScaler, to_hsi
from normsweep.models.kohonen.training_set import MAX_PIXELS, Region, TrainingSet

IMAGE = np.random.default_rng(0).integers(256, size=(3, 12, 15), dtype=np.uint8)


def test_rgb_features_match_scipys_filters():
    unit, window = IMAGE / 255, (1, WINDOW_SIZE, WINDOW_SIZE)
    local = [generic_filter(unit, f, window, mode="nearest") for f in (np.mean, np.std)]
    expected = np.concatenate([unit, *local])[:, 2:12, 0:7].reshape(9, -1)
    patches = TrainingSet.from_image(IMAGE, Region(0, 2, 7, 10)).patches
    for count in (3, 6, 9):
        np.testing.assert_allclose(
            FeatureExtractor(count).extract_features(patches), expected[:count], atol=1e-5
        )


def test_hsi_matches_the_textbook_formulas():
    rgb = IMAGE.reshape(3, -1) / 255
    r, g, b = rgb = rgb[:, np.ptp(rgb, axis=0) > 0.15]
    angle = np.arccos((r - g + r - b) / 2 / np.sqrt((r - g) ** 2 + (r - b) * (g - b)))
    hue = np.where(b > g, 2 * np.pi - angle, angle)
    expected = np.cos(hue), np.sin(hue), 1 - 3 * rgb.min(axis=0) / (r + g + b), (r + g + b) / 3
    np.testing.assert_allclose(to_hsi(rgb.astype(np.float32)), expected, atol=1e-5)


def test_black_and_grey_have_no_hue_or_saturation():
    greys = np.float32([[0, 0.5, 1]] * 3)
    np.testing.assert_allclose(to_hsi(greys), [[0] * 3] * 3 + [[0, 0.5, 1]], atol=1e-6)


def test_the_mean_of_reds_on_both_sides_of_zero_is_red_with_little_spread():
    reds = np.uint8([[200, 44, 40], [200, 40, 44]]).T[:, np.indices((4, 4)).sum(axis=0) % 2]
    values = FeatureExtractor(9, "hsi").extract_features(reds)
    assert values[4].min() > 0.99 and np.abs(values[5]).max() < 0.01 and values[8].max() < 0.03


@pytest.mark.parametrize("space", ["rgb", "hsi"])
@pytest.mark.parametrize("count", [3, 6, 9])
def test_scaling_puts_the_training_pixels_within_one_of_zero(count, space):
    features = FeatureExtractor(count, space)
    values = features.extract_features(IMAGE)
    scaled = FeatureScaler.from_values(values, features).scale_values(values)
    np.testing.assert_allclose(scaled.min(axis=1), -scaled.max(axis=1), atol=1e-5)
    assert scaled.max() == pytest.approx(1, abs=1e-5) == scaled[2].max()


def test_a_constant_channel_scales_to_zero():
    values = FeatureExtractor(9).extract_features(
        np.stack([IMAGE[0], IMAGE[1], np.full_like(IMAGE[2], 77)])
    )
    assert (
        not FeatureScaler.from_values(values, FeatureExtractor(9)).scale_values(values)[2::3].any()
    )


def test_a_large_region_is_sampled_evenly_from_inside_it():
    image = np.indices((1, 600, 700), dtype=np.uint16)[:, 0]
    _, rows, columns = TrainingSet.from_image(image, Region(100, 50, 500, 400)).centre_pixels
    assert len(set(zip(rows.tolist(), columns.tolist(), strict=True))) == MAX_PIXELS
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (50, 449, 100, 599)
    assert rows.mean() == pytest.approx(249.5, abs=2)


@pytest.mark.parametrize("region", [(-1, 0, 5, 5), (11, 0, 5, 5), (0, 8, 5, 5), (3, 3, 0, 5)])
def test_a_region_outside_the_image_is_rejected(region):
    with pytest.raises(ModelError, match="outside the 15x12 image"):
        TrainingSet.from_image(IMAGE, Region(*region))
