"""Generated images of stained tissue, with their true masks."""

import numpy as np
from scipy.ndimage import gaussian_filter

from normsweep.models.kohonen.cluster_names import get_mask_values
from normsweep.models.kohonen.features import FeatureExtractor
from normsweep.models.kohonen.network import KohonenNetwork
from normsweep.models.kohonen.training_set import TrainingSet

# Background, vessel, nuclei: nearly white, brown as DAB, blue as haematoxylin.
STAINS = (232, 226, 224), (150, 100, 60), (75, 80, 150)


def create_stained_image(
    seed=0, shape=(160, 200), noise=10, strength=1.0, fraction=0.15, stains=STAINS
):
    """A (3, height, width) image and its mask. Each stain covers about `fraction` of it."""
    rng = np.random.default_rng(seed)
    winding, spots = (gaussian_filter(rng.normal(size=shape), sigma) for sigma in (14, 5))
    truth = (np.abs(winding) < np.quantile(np.abs(winding), fraction)).astype(np.uint8)
    truth[spots > np.quantile(spots, 1 - fraction)] = 2
    colours = stains[0] + strength * np.subtract(stains, stains[0])
    image = colours.T[:, truth] + rng.normal(0, noise, (3, *shape))
    return image.round().clip(0, 255).astype(np.uint8), truth


def segment_image(image, count=3, space="rgb", seed=0, region=None):
    network = KohonenNetwork.from_training_set(
        TrainingSet.from_image(image, region), FeatureExtractor(count, space), seed=seed
    )
    return get_mask_values(network.names)[network.predict_clusters(image)]
