"""Training a network on a training set, and labelling images with it."""

import itertools
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from normsweep.models.errors import ModelError
from normsweep.models.kohonen.cluster_names import check_names, get_mask_values, name_clusters
from normsweep.models.kohonen.competitive_learning import (
    compute_centroids,
    find_winners,
    fit_weights,
)
from normsweep.models.kohonen.features import (
    RADIUS,
    FeatureExtractor,
    FeatureScaler,
    FloatArray,
    Pixels,
    to_unit_rgb,
)
from normsweep.models.kohonen.training_set import TrainingSet
from normsweep.utils.text import format_count

MAX_CLASSES = 250  # mask values are bytes
TILE_SIZE = 160  # a tile's features stay in the cache


def check_class_count(classes: int) -> None:
    if not 2 <= classes <= MAX_CLASSES:
        raise ModelError(f"classes must be from 2 to {MAX_CLASSES}, got {classes}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class KohonenNetwork:
    """One neuron for each cluster, from the brightest to the darkest."""

    features: FeatureExtractor
    scaler: FeatureScaler
    weights: FloatArray  # (clusters, columns)
    colours: FloatArray  # (clusters, 3): the mean RGB, from 0 to 1, of the training pixels won
    names: tuple[str, ...]
    error: float
    starts: int

    def __post_init__(self) -> None:
        clusters, columns = len(self.weights), self.features.column_count
        check_class_count(clusters)
        check_names(self.names, clusters)
        arrays = self.weights, self.colours, self.scaler.centre, self.scaler.factor
        shapes = [(clusters, columns), (clusters, 3), (columns,), (columns,)]
        actual = [array.shape for array in arrays]
        if actual != shapes or not all(np.isfinite(array).all() for array in arrays):
            raise ModelError(f"the arrays must be finite with shapes {shapes}, got {actual}.")

    @classmethod
    def from_training_set(
        cls, training_set: TrainingSet, features: FeatureExtractor, classes: int = 3, seed: int = 0
    ) -> Self:
        if (colour_count := training_set.count_colours(limit=classes)) < classes:
            raise ModelError(
                f"the training pixels have only {format_count(colour_count, 'colour')}, too few "
                f"for classes={classes}. Train on a region that shows every stain."
            )
        features.check_colour(training_set.centre_pixels)
        values = features.extract_features(training_set.patches)
        scaler = FeatureScaler.from_values(values, features)
        samples = scaler.scale_values(values)
        fit = fit_weights(samples, classes, np.random.default_rng(seed))
        winners = find_winners(samples, fit.weights)
        colours = compute_centroids(to_unit_rgb(training_set.centre_pixels), winners, classes)
        order = np.argsort(-colours.sum(axis=1), kind="stable")
        return cls(
            features=features,
            scaler=scaler,
            weights=fit.weights[order],
            colours=colours[order],
            names=name_clusters(colours[order]),
            error=fit.error,
            starts=fit.start_count,
        )

    def predict_clusters(self, image: Pixels, tile_size: int = TILE_SIZE) -> NDArray[np.uint8]:
        """The cluster of each pixel of a (colour, height, width) image, whatever the tile size."""
        self.features.check_colour(image)
        self._check_range(image)
        _, height, width = image.shape
        clusters = np.empty((height, width), np.uint8)
        for top, left in itertools.product(range(0, height, tile_size), range(0, width, tile_size)):
            target = clusters[top : top + tile_size, left : left + tile_size]
            block = _extract_padded_tile(image, top, left, *target.shape)
            samples = self.scaler.scale_values(self.features.extract_features(block))
            target[:] = find_winners(samples, self.weights).reshape(target.shape)
        return clusters

    def _check_range(self, image: Pixels) -> None:
        """12 bits saved as 16 are a sixteenth as bright, so one cluster would win every pixel."""
        max_value = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1
        background = self.colours[get_mask_values(self.names) == 0].max(initial=0)
        # By the background too, since a nearly black stain is as dark as such an image.
        is_dark = image.max() / max_value < max(self.colours[-1].max() / 4, background / 8)
        is_bright = image[:, ::8, ::8].mean() / max_value > 4 * self.colours[0].max()
        if is_dark or is_bright:
            raise ModelError(
                f"the image is far {'darker' if is_dark else 'brighter'} than the training image. "
                "Save it with the same bit depth, or train on it."
            )


def _extract_padded_tile(image: Pixels, top: int, left: int, height: int, width: int) -> Pixels:
    """A tile with its real neighbours. Past the image's border, the last pixel is repeated."""
    bottom, right = top + height + RADIUS, left + width + RADIUS
    block = image[:, max(top - RADIUS, 0) : bottom, max(left - RADIUS, 0) : right]
    before, after = (RADIUS - top, RADIUS - left), np.subtract((bottom, right), image.shape[1:])
    padding = np.maximum([(0, 0), *zip(before, after, strict=True)], 0)
    return np.pad(block, padding, mode="edge") if padding.any() else block
