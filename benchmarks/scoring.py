"""CPU time to score one fold of Sunnybrook's size, for predictions of every quality.

python benchmarks/scoring.py
"""

import time

import numpy as np

from normsweep.models.metrics import count_pixels
from normsweep.models.surface import compute_surface_scores

CASES, SHAPE = 15, (18, 256, 256)


def create_discs(radii, shift=0):
    _, y, x = np.indices(SHAPE)
    return (np.hypot(y - 128 - shift, x - 128) < radii[:, None, None]).astype(np.uint8)


def time_fold(score, *arguments, **options):
    start = time.process_time()
    for _ in range(CASES):
        score(*arguments, **options)
    return time.process_time() - start


def main():
    rng = np.random.default_rng(0)
    radii = np.linspace(26, 8, SHAPE[0])
    truth, good = create_discs(radii), create_discs(radii + rng.normal(0, 1.5, SHAPE[0]), shift=1)
    predictions = {
        "good": good,
        "empty": np.zeros_like(truth),
        "everything": np.ones_like(truth),
        **{f"{p:.1%} noise": good ^ (rng.random(SHAPE) < p) for p in (0.001, 0.01, 0.05, 0.5)},
    }
    print(f"{'prediction':12} {'counts':>8} {'2D edges':>9} {'3D edges':>9}")
    for name, prediction in predictions.items():
        count_seconds = time_fold(count_pixels, prediction, truth, 2)
        seconds_2d, seconds_3d = (
            time_fold(
                compute_surface_scores,
                prediction,
                truth,
                1,
                pixel_mm=(1.4, 1.4),
                slice_mm=8,
                volume=volume,
            )
            for volume in (False, True)
        )
        print(f"{name:12} {count_seconds:7.3f}s {seconds_2d:8.3f}s {seconds_3d:8.3f}s")


if __name__ == "__main__":
    main()
