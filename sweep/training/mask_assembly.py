"""From blocks of logits to a case's mask and class probabilities."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy  # its subpackages are slow to import, and load on first use
import torch
from numpy.typing import NDArray
from torch import Tensor

from normsweep.training.tta import compute_probabilities


class LogitBlock(NamedTuple):
    slices: slice
    rows: slice
    logits: Tensor  # (slices, classes, rows, width), at the original resolution


class ProbabilityArray(Protocol):
    """float32 (classes, slices, height, width): a NumPy array, or an HDF5 dataset on disk."""

    def __getitem__(self, index: Any, /) -> Any: ...

    def __setitem__(self, index: Any, values: Any, /) -> None: ...


def write_blocks(
    members: Sequence[Iterable[LogitBlock]],
    mask: NDArray[np.uint8],
    probabilities: ProbabilityArray | None = None,
) -> None:
    """Select the class with the highest mean probability over the `members` of an ensemble."""
    for blocks in zip(*members, strict=True):
        slices, rows, scores = blocks[0]
        if len(blocks) > 1:
            scores = compute_probabilities(scores)
            for block in blocks[1:]:
                scores += compute_probabilities(block.logits)
            scores /= len(blocks)
        classes = _select_classes(scores)
        mask[slices, rows] = classes.cpu().numpy()
        if probabilities is not None:
            values = (
                scores if len(blocks) > 1 else _break_ties(compute_probabilities(scores), classes)
            )
            probabilities[:, slices, rows] = values.transpose(0, 1).cpu().numpy()


def keep_largest_components(
    mask: NDArray[np.uint8], is_volume: bool, probabilities: ProbabilityArray | None = None
) -> None:
    """Where a class is removed, its probability moves to the background, to match the mask."""
    before = mask if probabilities is None else mask.copy()
    for part in [mask] if is_volume else mask:
        for label in np.unique(part[part > 0]):
            selected = part == label
            components = scipy.ndimage.label(selected)[0][selected]
            part[selected] = label * (components == np.bincount(components).argmax())
    if probabilities is None:
        return
    for index, (old, new) in enumerate(zip(before, mask, strict=True)):
        for label in np.unique(old[old != new]).tolist():
            removed, planes = (old == label) & (new == 0), probabilities[[0, label], index]
            planes[0, removed] = np.minimum(planes[:, removed].sum(0), 1)
            planes[1, removed] = 0
            probabilities[[0, label], index] = planes


def _select_classes(scores: Tensor) -> Tensor:
    """Non-finite scores count as 0, and a tie selects the first class."""
    scores = scores.nan_to_num(0, 0, 0)
    if scores.shape[1] == 2:  # `max` is not vectorized
        return (scores[:, 1] > scores[:, 0]).to(torch.uint8)
    return scores.max(1).indices.to(torch.uint8)


def _break_ties(probabilities: Tensor, classes: Tensor) -> Tensor:
    """Distinct logits can round to equal probabilities. Raise the selected one by one ulp there."""
    index, (highest, first) = classes[:, None].long(), probabilities.max(1, keepdim=True)
    raised = torch.where(first == index, highest, highest.nextafter(highest + 1))
    return probabilities.scatter_(1, index, raised)
