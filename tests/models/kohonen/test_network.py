import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.color import rgb2hed
from skimage.data import immunohistochemistry
from stains import create_stained_image, segment_image

from normsweep.models.errors import ModelError
from normsweep.models.kohonen import competitive_learning
from normsweep.models.kohonen.cluster_names import build_palette, get_mask_values, name_clusters
from normsweep.models.kohonen.competitive_learning import find_winners, fit_weights
from normsweep.models.kohonen.features import FeatureExtractor
from normsweep.models.kohonen.network import KohonenNetwork
from normsweep.models.kohonen.training_set import Region, TrainingSet
from normsweep.models.metrics import compute_dice, count_pixels

parametrize_features = pytest.mark.parametrize(
    ("count", "space"), [(count, space) for count in (3, 6, 9) for space in ("rgb", "hsi")]
)


@parametrize_features
@pytest.mark.parametrize("seed", range(3))
def test_three_noisy_stains_are_found_and_named(count, space, seed):
    image, truth = create_stained_image(seed)
    mask = segment_image(image, count, space, seed)
    assert (mask == truth).mean() >= 0.95
    assert compute_dice(count_pixels(mask[None], truth[None], 3)).min() >= 0.95


@pytest.mark.parametrize("seed", range(8))
def test_rare_stains_are_not_merged(seed):
    image, truth = create_stained_image(seed, fraction=0.01, noise=4)
    assert (
        compute_dice(count_pixels(segment_image(image, seed=seed)[None], truth[None], 3)).min()
        >= 0.95
    )


@pytest.mark.parametrize("count", [3, 6, 9])
def test_a_stain_whose_hue_straddles_zero_is_one_cluster(count):
    image, truth = create_stained_image(stains=[(215, 240, 215), (190, 60, 60), (70, 70, 170)])
    assert (segment_image(image, count, "hsi") == truth).mean() >= 0.99


def train_online(samples, neurons, rng):
    """The textbook rule, started again until it meets the error."""
    for _ in range(50):
        weights = rng.normal(0, 0.1, (neurons, samples.shape[1]))
        for rate in (0.1, 0.03, 0.01):
            for sample in rng.permutation(samples):
                winner = np.linalg.norm(weights - sample, axis=1).argmin()
                weights[winner] += rate * (sample - weights[winner])
        distances = np.linalg.norm(samples[:, None] - weights, axis=2)
        if np.sqrt((distances.min(axis=1) ** 2).mean() / samples.shape[1]) <= 0.1:
            return weights, distances.argmin(axis=1)
    raise AssertionError("the reference did not converge")


@pytest.mark.parametrize(("neurons", "columns"), [(2, 3), (3, 3), (3, 9), (5, 6)])
def test_winners_match_learning_one_sample_at_a_time(neurons, columns):
    rng = np.random.default_rng(neurons)
    centres = 1.4 * np.eye(neurons, columns) - 0.5
    samples = centres[rng.integers(neurons, size=600)] + rng.normal(0, 0.05, (600, columns))
    weights, expected = train_online(samples, neurons, rng)
    fit = fit_weights(samples.T.astype(np.float32), neurons, rng)
    permutation = np.linalg.norm(fit.weights[:, None] - weights, axis=2).argmin(axis=1)
    assert permutation[find_winners(samples.T, fit.weights)].tolist() == expected.tolist()
    np.testing.assert_allclose(fit.weights, weights[permutation], atol=0.02)
    assert fit.error == pytest.approx(0.05, abs=0.01)


def test_training_stops_at_the_target_and_restarts_are_bounded():
    rng = np.random.default_rng(0)
    noise = rng.uniform(-1, 1, (3, 500)).astype(np.float32)
    fit = fit_weights(noise, 3, rng)
    assert (
        fit.start_count == competitive_learning.MAX_STARTS
        and fit.error > competitive_learning.TARGET_ERROR
    )
    assert fit_weights(noise / 20, 3, rng).start_count == 1


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.integers(2, 12), st.integers(0, 5), st.sampled_from([3, 6, 9]), st.integers(0, 2**32))
def test_no_neuron_is_left_unused(classes, extra_count, count, seed):
    rng = np.random.default_rng(seed)
    image = np.full((3, 20, 20), 255, np.uint8)  # white, but for as few pixels as will do
    image[:, 0, : classes - 1 + extra_count] = rng.integers(
        200, size=(3, classes - 1 + extra_count)
    )
    network = KohonenNetwork.from_training_set(
        TrainingSet.from_image(image), FeatureExtractor(count), classes, seed
    )
    assert np.unique(network.predict_clusters(image)).tolist() == list(range(classes))


def test_the_seed_fixes_the_result():
    noise = TrainingSet.from_image(
        np.random.default_rng(0).integers(256, size=(3, 30, 30), dtype="u1")
    )
    first, again, other = (
        KohonenNetwork.from_training_set(noise, FeatureExtractor(), 7, s).weights for s in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_scaling_comes_from_the_training_pixels_not_the_labelled_image():
    network = KohonenNetwork.from_training_set(
        TrainingSet.from_image(create_stained_image()[0]), FeatureExtractor(9)
    )
    background, _ = create_stained_image(strength=0)
    assert not network.predict_clusters(background).any()


def test_a_network_serves_every_bit_depth():
    image, _ = create_stained_image()
    network = KohonenNetwork.from_training_set(TrainingSet.from_image(image), FeatureExtractor(6))
    for other in (image.astype(np.uint16) * 257, image / 255):
        assert np.array_equal(network.predict_clusters(other), network.predict_clusters(image))


@parametrize_features
def test_tiles_leave_no_seams(count, space):
    image = immunohistochemistry().transpose(2, 0, 1)[:, 250:311, 200:283]
    network = KohonenNetwork.from_training_set(
        TrainingSet.from_image(image), FeatureExtractor(count, space), 5
    )
    whole = network.scaler.scale_values(
        network.features.extract_features(TrainingSet.from_image(image).patches)
    )
    nearest = np.linalg.norm(whole.T[:, None] - network.weights, axis=2).argmin(axis=1)
    for tile in (5, 20, 1000):
        assert network.predict_clusters(image, tile).ravel().tolist() == nearest.tolist()


def test_labelling_needs_little_more_memory_than_its_result():
    image, _ = create_stained_image()
    network = KohonenNetwork.from_training_set(TrainingSet.from_image(image), FeatureExtractor(9))
    large = np.tile(image, (12, 10))
    tracemalloc.start()
    clusters = network.predict_clusters(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < clusters.nbytes + 8e6


def test_real_tissue_agrees_with_colour_deconvolution():
    rgb = immunohistochemistry()
    mask = segment_image(rgb.transpose(2, 0, 1), region=Region(200, 250, 109, 199))
    haematoxylin, _, dab = rgb2hed(rgb).transpose(2, 0, 1)
    assert (mask[dab > np.quantile(dab, 0.6)] == 1).mean() > 0.9
    assert (mask[rgb.min(axis=2) > 215] == 0).mean() > 0.95
    blue_only = (haematoxylin > 0.04) & (dab < 0.03)
    assert (mask[blue_only] == 2).mean() > 0.8


def test_a_grey_image_is_clustered_by_brightness_in_rgb_and_rejected_in_hsi():
    image, truth = create_stained_image(stains=[(230,) * 3, (140,) * 3, (50,) * 3])
    assert (segment_image(image[:1]) == truth).mean() > 0.99
    for grey in (image[:1], image[[0, 0, 0]]):
        with pytest.raises(ModelError, match=r"grey.*--space rgb"):
            segment_image(grey, space="hsi")


def test_too_few_colours_are_rejected():
    image = np.full((3, 9, 9), 120, np.uint8)
    with pytest.raises(ModelError, match="only 1 colour"):
        segment_image(image)
    image[0, :4] = 0
    with pytest.raises(ModelError, match="only 2 colours"):
        segment_image(image, 9)


def test_names_follow_colour_not_darkness():
    white, pink, brown, blue = (0.9, 0.9, 0.9), (0.9, 0.6, 0.6), (0.4, 0.2, 0.1), (0.4, 0.4, 0.7)
    assert name_clusters(np.float32([white, blue, brown])) == ("background", "nuclei", "vessel")
    assert name_clusters(np.float32([white, pink, blue])) == ("background", "vessel", "nuclei")
    assert name_clusters(np.float32([white, pink])) == ("background", "nuclei")
    assert name_clusters(np.float32([white, pink, blue, brown]))[1::2] == ("cluster2", "vessel")


def test_every_name_has_its_own_value_and_colour():
    names = ["fat", "Nuclei", "background", "fat", "dust"]
    assert get_mask_values(names).tolist() == [3, 2, 0, 3, 4]
    assert len(np.unique(build_palette(), axis=0)) == 256


def test_the_method_and_the_metrics_load_without_torch():
    modules = "normsweep.models.kohonen.network, normsweep.models.surface, normsweep.verdicts"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
