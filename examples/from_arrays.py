"""From NumPy arrays to a ranking, a report and a scored model."""

import argparse
from pathlib import Path

import numpy as np

import normsweep

SWEEP = """\
store: discs.h5
holdout: [s7, s8]
norms: [none, in]
batch_sizes: [2]
lrs: [0.03, 0.3]
model: {levels: 2, features: 8}
train: {rotate_max: 30, rotate_step: 15}
"""


def create_discs(random):
    """Synthetic stand-ins for one subject's image and mask, each (slices, height, width)."""
    y, x = np.ogrid[:32, :32]
    mask = np.array([np.hypot(y - cy, x - cx) < 7 for cy, cx in random.uniform(10, 22, (6, 2))])
    return mask + random.normal(0, 0.4, mask.shape), mask


def main(directory):
    directory.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    subjects = {f"s{number}": create_discs(random) for number in range(1, 9)}
    normsweep.import_store(subjects, directory / "discs.h5", overwrite=True)

    (directory / "discs.yaml").write_text(SWEEP)
    results = normsweep.run(directory / "discs.yaml")  # a second run finds its trials done
    print(normsweep.rank(results)[["norm", "best_lr", "dsc", "verdict"]])
    print(*normsweep.report(results))

    normsweep.export(results, directory / "discs.safetensors", overwrite=True)
    scores = normsweep.evaluate(directory / "discs.safetensors", directory / "discs.h5")
    print(f"Holdout DSC: {scores.dsc.iloc[-1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", default="runs/from-arrays")
    main(parser.parse_args().directory)
