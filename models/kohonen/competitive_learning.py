"""Winner-take-all learning. Samples are (columns, pixels), and weights (neurons, columns)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from normsweep.models.errors import ModelError
from normsweep.models.kohonen.features import FloatArray

TARGET_ERROR = 0.1
MAX_EPOCHS = 150
MAX_STARTS = 8
INITIAL_WEIGHT_STD = 0.1
CONVERGENCE_TOLERANCE = 1e-3  # of the largest weight change in an epoch


class KohonenFit(NamedTuple):
    weights: FloatArray
    error: float  # root mean square of sample minus weight, for the neuron where it is largest
    start_count: int


def find_winners(samples: FloatArray, weights: FloatArray) -> NDArray[np.uint8]:
    """The nearest neuron of each sample; the first on ties."""
    similarity = weights @ samples
    similarity -= (weights * weights).sum(axis=1, keepdims=True) / 2
    best, winners = similarity[0], np.zeros(samples.shape[1], np.uint8)
    for neuron in range(1, len(weights)):  # argmax along a short axis is several times slower
        np.maximum(winners, (similarity[neuron] > best) * np.uint8(neuron), out=winners)
        np.maximum(best, similarity[neuron], out=best)
    return winners


def fit_weights(samples: FloatArray, neuron_count: int, rng: np.random.Generator) -> KohonenFit:
    """Start from new weights until the error is low enough, and keep the closest overall fit."""
    fits: list[tuple[float, float, FloatArray]] = []
    while len(fits) < MAX_STARTS:
        weights = rng.normal(0, INITIAL_WEIGHT_STD, (neuron_count, len(samples))).astype(np.float32)
        winners = _reseed_dead_neurons(samples, weights, rng)
        for _ in range(MAX_EPOCHS):
            previous, weights = weights, compute_centroids(samples, winners, neuron_count)
            winners = _reseed_dead_neurons(samples, weights, rng)
            if np.abs(weights - previous).max() < CONVERGENCE_TOLERANCE:
                break
        error_sums = np.bincount(winners, _compute_squared_errors(samples, weights, winners))
        # By neuron: over all pixels, two rare stains in one cluster would add too little error.
        error = float(np.sqrt((error_sums / np.bincount(winners)).max() / len(samples)))
        fits.append((error_sums.sum(), error, weights))
        if error <= TARGET_ERROR:
            break
    _, error, weights = min(fits, key=lambda fit: fit[0])
    return KohonenFit(weights, error, len(fits))


def compute_centroids(
    samples: FloatArray, winners: NDArray[np.uint8], neuron_count: int
) -> FloatArray:
    """The limit of moving each neuron 1/n of the way to the nth sample that it wins."""
    members = (winners == np.arange(neuron_count, dtype=np.uint8)[:, None]).astype(np.float32)
    return np.asarray(members @ samples.T / members.sum(axis=1, keepdims=True))


def _compute_squared_errors(
    samples: FloatArray, weights: FloatArray, winners: NDArray[np.uint8]
) -> NDArray[np.float64]:
    return np.asarray(np.square(samples - weights.T.take(winners, axis=1)).sum(axis=0), np.float64)


def _reseed_dead_neurons(
    samples: FloatArray, weights: FloatArray, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """The winners, after moving each neuron that wins nothing onto a badly fitted sample."""
    for _ in range(4 * len(weights)):
        winners = find_winners(samples, weights)
        unused = [neuron for neuron in range(len(weights)) if neuron not in winners]
        if not unused:
            return winners
        # Sampled in proportion to the error, since the worst sample is likely to be an outlier.
        errors = _compute_squared_errors(samples, weights, winners)
        if not errors.any():
            break
        weights[unused[0]] = samples[:, rng.choice(len(errors), p=errors / errors.sum())]
    raise ModelError(f"the colours are too similar for classes={len(weights)}. Lower --classes.")
