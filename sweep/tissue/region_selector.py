"""Selecting the training region with the mouse."""

import math
import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backend_bases import MouseButton
from matplotlib.widgets import RectangleSelector

from normsweep.models.kohonen.features import Pixels, to_unit_rgb
from normsweep.models.kohonen.training_set import Region
from normsweep.utils.errors import SweepError

MAX_DISPLAY_SIDE = 2000  # a larger image is subsampled for display


def select_region(image: Pixels) -> Region:
    """Show the image, and return the rectangle that is selected when the window closes."""
    _, height, width = image.shape
    step = math.ceil(max(height, width) / MAX_DISPLAY_SIDE)
    preview = to_unit_rgb(image[:, ::step, ::step])
    preview /= preview.max() or 1  # 12 bits saved as 16 would look black
    figure, axes = plt.subplots(num="normsweep kohonen", clear=True, layout="constrained")
    axes.imshow(preview.transpose(1, 2, 0), extent=(0, width, height, 0))  # integer pixel edges
    axes.set_title("Drag over a part that shows every stain, then press Enter")
    selector = RectangleSelector(
        axes,
        useblit=True,
        interactive=True,
        button=MouseButton.LEFT,
        props={"facecolor": "yellow", "edgecolor": "black", "alpha": 0.3},
    )

    def close_on_enter(event: Any) -> None:
        if event.key == "enter":
            plt.close(figure)

    figure.canvas.mpl_connect("key_press_event", close_on_enter)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*non-interactive")  # reported below
            plt.show(block=True)
    finally:
        plt.close(figure)

    edges = np.clip(selector.extents, 0, [width, width, height, height])
    left, right, top, bottom = (round(edge) for edge in edges.tolist())
    if selector.get_visible() and left < right and top < bottom:
        return Region(left, top, right - left, bottom - top)
    if figure.canvas.required_interactive_framework is None:
        raise SweepError(
            "No region was selected: --pick requires a display and Tk or Qt (pip install PySide6). "
            "Or pass --region X,Y,W,H."
        )
    raise SweepError("No region was selected. Drag a rectangle before closing the window.")
