"""The Kohonen segmenter: speed against MiniSom, RGB against HSI, and memory on a large image.

python benchmarks/kohonen.py [speed] [fading] [large]
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from minisom import MiniSom
from PIL import Image

from normsweep.models.kohonen.features import RADIUS, FeatureExtractor, FeatureScaler
from normsweep.models.kohonen.network import KohonenNetwork
from normsweep.models.kohonen.training_set import Region, TrainingSet
from normsweep.models.metrics import compute_dice, count_pixels

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from stains import create_stained_image, segment_image

REGION, NINE = Region(200, 250, 109, 199), FeatureExtractor(9)


def run_normsweep(image):
    return (
        KohonenNetwork.from_training_set(TrainingSet.from_image(image, REGION), NINE)
        .predict_clusters(image)
        .ravel()
    )


def extract_scaled_features(image):
    values = NINE.extract_features(TrainingSet.from_image(image, REGION).patches)
    scaling = FeatureScaler.from_values(values, NINE)
    padded = np.pad(image, [(0, 0), (RADIUS, RADIUS), (RADIUS, RADIUS)], mode="edge")
    return [
        np.ascontiguousarray(scaling.scale_values(v).T)
        for v in (values, NINE.extract_features(padded))
    ]


def run_minisom(training, pixels):
    """The fastest setup: precomputed features, one epoch, and its private vectorized distances."""
    som = MiniSom(1, 3, 9, sigma=0.1, learning_rate=0.1, random_seed=0)
    som.random_weights_init(training)
    som.train(training, len(training), random_order=True)
    return som._distance_from_weights(pixels).argmin(axis=1)


def time_function(function, *arguments):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def measure_speed():
    from skimage.data import immunohistochemistry

    tissue = np.pad(immunohistochemistry(), [(0, 64), (0, 256), (0, 0)], mode="reflect")
    print("Training on 109x199 pixels and labelling 768x576, 9 features, median of 5")
    for name, image in (
        ("generated", create_stained_image(0, (576, 768))[0]),
        ("tissue", tissue.transpose(2, 0, 1)),
    ):
        our_seconds, clusters = time_function(run_normsweep, image)
        their_seconds, their_clusters = time_function(run_minisom, *extract_scaled_features(image))
        agreement = sum(np.bincount(their_clusters[clusters == c]).max() for c in range(3)) / len(
            their_clusters
        )
        print(
            f"{name:10} normsweep {our_seconds:.3f} s   MiniSom {their_seconds:.3f} s   "
            f"{their_seconds / our_seconds:.1f}x   same cluster {agreement:.1%}"
        )


def measure_fading():
    kinds = [(count, space) for space in ("rgb", "hsi") for count in (3, 6, 9)]
    print("Pixels right / vessel DSC, mean of 10 generated images")
    print(f"| stain | {' | '.join(f'{space.upper()} {count}' for count, space in kinds)} |")
    for strength in (1, 0.5, 0.3, 0.2, 0.1):
        scores = np.zeros((len(kinds), 2))
        for seed in range(10):
            image, truth = create_stained_image(seed, strength=strength)
            for row, kind in zip(scores, kinds, strict=True):
                mask = segment_image(image, *kind, seed)
                row += (
                    (mask == truth).mean(),
                    compute_dice(count_pixels(mask[None], truth[None], 3))[0, 1],
                )
        print(f"| {strength:.0%} | {' | '.join(f'{a:.1%} / {d:.2f}' for a, d in scores / 10)} |")


def measure_memory():
    """The whole command, files included, on a repeating image whose labels must repeat too."""
    image, _ = create_stained_image(0, (500, 500), noise=25)
    with tempfile.TemporaryDirectory() as directory:
        source, out, mask = (f"{directory}/{name}.png" for name in ("large", "out", "mask"))
        # In a child, since a process's peak memory starts from its parent's.
        if (writer := os.fork()) == 0:
            pixels = np.tile(image.transpose(1, 2, 0), (20, 20, 1))
            Image.fromarray(pixels).save(source, compress_level=1)
            os._exit(0)
        os.waitpid(writer, 0)
        arguments = ["-m", "normsweep", "kohonen", source, out, "--features", "9", "--mask", mask]
        start = time.perf_counter()
        command = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ)
        _, status, usage = os.wait4(command, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        Image.MAX_IMAGE_PIXELS = None
        inner = np.asarray(Image.open(mask))[1:-1, 1:-1]
    seams = (inner[500:] != inner[:-500]).sum() + (inner[:, 500:] != inner[:, :-500]).sum()
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"10,000x10,000: {seconds:.1f} s, peak {peak / 1e9:.2f} GB, {seams} pixels on seams")


if __name__ == "__main__":
    parts = {"large": measure_memory, "speed": measure_speed, "fading": measure_fading}
    for part in sys.argv[1:] or parts:
        parts[part]()
