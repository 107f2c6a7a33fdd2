"""Cluster names, and the mask value and colour of each name."""

import colorsys
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from normsweep.models.errors import ModelError
from normsweep.models.kohonen.features import FloatArray

# In the order of their mask values. Other names follow, in the order in which they are given.
KNOWN_COLOURS = {"background": (0, 0, 255), "vessel": (0, 255, 0), "nuclei": (255, 0, 0)}
_GOLDEN_ANGLE = 0.381966  # steps of this fraction of the hue circle never coincide


def name_clusters(colours: FloatArray) -> tuple[str, ...]:
    """Name (clusters, 3) mean colours, which are sorted from brightest to darkest.

    The brightest is background. Of the rest, the bluest is nuclei (the darker on ties), and
    the darkest that remains is vessel.
    """
    blueness = np.round((colours[:, 2] + 1e-6) / (colours.sum(axis=1) + 3e-6), 4)
    darkest_first = list(range(len(colours) - 1, 0, -1))
    nuclei = max(darkest_first, key=lambda cluster: blueness[cluster])
    darkest_first.remove(nuclei)
    names = {0: "background", nuclei: "nuclei"} | dict.fromkeys(darkest_first[:1], "vessel")
    return tuple(names.get(cluster, f"cluster{cluster + 1}") for cluster in range(len(colours)))


def check_names(names: Sequence[str], cluster_count: int) -> None:
    if len(names) != cluster_count:
        raise ModelError(f"classes={cluster_count} needs {cluster_count} names, got {len(names)}.")
    for name in names:
        if not re.fullmatch(r"\w[\w -]{0,39}", name):
            raise ModelError(f"names take 1-40 letters, digits, spaces or dashes, got {name!r}.")


def get_mask_values(names: Sequence[str]) -> NDArray[np.uint8]:
    """The mask value of each cluster. Clusters of one name share it."""
    order = list(dict.fromkeys([*KNOWN_COLOURS, *map(str.lower, names)]))
    return np.array([order.index(name.lower()) for name in names], np.uint8)


def build_palette() -> NDArray[np.uint8]:
    """(256, 3): the colour in which each mask value is drawn. Pale ones follow the known three."""
    hues = np.arange(256 - len(KNOWN_COLOURS)) * _GOLDEN_ANGLE + 1 / 6
    pale = 255 * np.array([colorsys.hsv_to_rgb(hue % 1, 0.5, 1) for hue in hues])
    return np.vstack([list(KNOWN_COLOURS.values()), pale]).astype(np.uint8)
