"""Mask values and colours as integers and as text."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Added to red + 256 green + 65,536 blue, so that red, green and blue sort as 1, 2, 3.
COLOUR_OFFSET = 2**24
VOID_INDEX = 255  # of unlabelled pixels in PASCAL VOC and LabelMe


def encode_colours(rgb: NDArray[Any]) -> NDArray[np.int32]:
    """From (3, ...) of 8 bits. A grey keeps its value, as it does in a mask without colours."""
    red, green, blue = rgb.astype(np.int32)
    grey = (red == green) & (red == blue)
    return np.asarray(np.where(grey, red, COLOUR_OFFSET | red | green << 8 | blue << 16))


def parse_label(label: int | str) -> int:
    if isinstance(label, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", label):
        return int(encode_colours(np.array(list(bytes.fromhex(label[1:])))))
    if not re.fullmatch(r"[-+]?\d{1,9}", str(label)):
        raise ValueError("expected an integer, or a colour such as '#ff0000'")
    return int(label)


def format_label(label: int) -> str:
    if COLOUR_OFFSET <= label < 2 * COLOUR_OFFSET:
        return "#" + (label - COLOUR_OFFSET).to_bytes(3, "little").hex()
    return str(label)


def quote_label(label: int) -> str:
    """As the argument of an option: a shell reads an unquoted colour as a comment."""
    return shlex.quote(format_label(label))


def format_class(label: int, class_names: Mapping[int, str]) -> str:
    """Such as "liver", or "label 1" for a class without a name."""
    return class_names.get(label) or f"label {format_label(label)}"


def swap_background(label: int, background: int) -> int:
    """From a value in the mask files to an entry of `Catalog.labels`, or back."""
    return {background: 0, 0: background}.get(label, label)
