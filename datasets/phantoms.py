"""Synthetic short-axis hearts, for the demo and for tests."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import CaseMetadata
from normsweep.datasets.geometry import Preprocessing
from normsweep.datasets.store_writer import pack_case, write_store


def write_phantoms(
    path: Path, *, subjects: int = 12, slices: int = 8, size: int = 32, seed: int = 0
) -> None:
    """Write a store, marked as synthetic, whose one class is the left ventricle's blood pool."""
    random = np.random.default_rng(seed)
    cases = []
    for number in range(1, subjects + 1):
        name, pixel_mm = f"synthetic-{number:02}", (128 / size, 128 / size)
        metadata = CaseMetadata(id=name, subject=name, volume=True, pixel_mm=pixel_mm, slice_mm=8)
        cases.append(pack_case(metadata, *_generate_heart(random, slices, size), Preprocessing()))
    write_store(path, cases, synthetic=True)


def _generate_heart(
    rng: np.random.Generator, slice_count: int, size: int
) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    y, x = np.meshgrid(*[np.linspace(-1, 1, size)] * 2, indexing="ij")
    centre_x, centre_y = rng.uniform(-0.2, 0.2, 2)
    taper = np.linspace(1, 0.65, slice_count)[:, None, None]  # towards the apex
    radius = rng.uniform(0.34, 0.46) * taper
    angle = rng.uniform(2.4, 3.9)  # the direction of the right ventricle
    aspect = rng.uniform(0.85, 1.15)
    left = np.hypot((x - centre_x) * aspect, (y - centre_y) / aspect) / radius
    right_x = centre_x + 1.5 * radius * np.cos(angle)
    right_y = centre_y + 1.5 * radius * np.sin(angle)
    right = np.hypot(x - right_x, y - right_y) / radius

    # Contrast and the coil's bias field differ by subject, which differentiates the norms.
    muscle, tissue = rng.uniform(0.15, 0.3), rng.uniform(0.3, 0.55)
    blood = muscle + rng.uniform(0.2, 0.7)
    regions = [left < 1, left < 1.4, right < 1.25, np.hypot(x, y) < 0.95]
    image = np.select(regions, [blood, muscle, blood, tissue], 0.03)
    tilt_x, tilt_y, curvature = rng.normal(0, 0.6, 3)
    image = image * np.exp(tilt_x * x + tilt_y * y + curvature * (x**2 + y**2))
    image = rng.uniform(200, 1500) * np.abs(image + rng.normal(0, 0.05, image.shape))
    return image[:, None].astype(np.float32), (left < 1).astype(np.uint8)
