"""Applying a model's orientation and preprocessing to the cases of any store."""

from collections.abc import Iterable

import numpy as np

from normsweep.datasets.case_view import CaseGeometry, CaseView, orient_case
from normsweep.datasets.catalog import Case, count_foreground, describe_cut_foreground
from normsweep.datasets.geometry import Shape
from normsweep.datasets.orientation import AxisMap, match_directions, orient_volume
from normsweep.datasets.store import Store
from normsweep.deployment.model_card import InputSpec, ModelCard
from normsweep.utils.errors import DataError


class StoredCase(CaseView):
    """A stored case with the geometry that the model requires."""

    def __init__(self, card: ModelCard, store: Store, case: Case) -> None:
        """Raises DataError if the store's preprocessing discarded pixels that the model needs."""
        inputs, is_own_store = card.inputs, store.hash == card.origin.store_hash
        axis_map = AxisMap() if is_own_store else _choose_axis_map(inputs, case)
        is_original = case.shape == case.window[2:] == case.original_shape
        if axis_map.order[0] != 0 and not is_original:
            raise _build_error(store, case, "the model slices it along another axis")
        oriented = orient_case(case, axis_map)
        name, provenance = f"Case {case.id} of {store.path}", store.catalog.provenance
        if (spacing := inputs.preprocessing.spacing) and not oriented.pixel_mm:
            raise DataError(
                f"{name} has no spacing, and the model resamples to {spacing:g} mm. "
                "Import it again with a --manifest that specifies one."
            )
        if inputs.preprocessing.resizes_each and case.source_shapes:
            raise DataError(
                f"{name} has images of several shapes, and the model resizes each image. "
                f"Import it again with --size {inputs.preprocessing.size} --resize each."
            )
        is_explicit = provenance and (provenance.from_arrays or "manifest" in provenance.options)
        if not (is_own_store or is_explicit):
            inputs.check_spacing(oriented, oriented.original_shape, name)
        window, shape = inputs.locate_input(oriented.original_shape, oriented.pixel_mm, name)
        stored = oriented.window
        # A centred window with an odd margin moves by one pixel when it is flipped.
        if np.abs(np.subtract(window, stored)[:2]).max() <= 1 and window[2:] == stored[2:]:
            window = stored
        overlap = window.intersect(stored)
        if is_own_store and inputs.apply_crop is not False and overlap != window:
            # A holdout case with finer pixels keeps the crop that import checked for it.
            sides = [max(1, round(shape[n] * overlap[n + 2] / window[n + 2])) for n in (0, 1)]
            window, shape = overlap, (sides[0], sides[1])
        # The window must be stored at its original resolution or that of `shape` (within 1).
        stored_sides = np.multiply(window[2:], oriented.shape) / stored[2:]
        has_resolution = (stored_sides + 1 >= np.minimum(window[2:], shape)).all()
        if overlap != window or not (is_own_store or has_resolution):
            requirement = f"{_format_shape(window[2:])} pixels of it at {_format_shape(shape)}"
            raise _build_error(store, case, f"the model requires {requirement}")
        super().__init__(store, case, CaseGeometry(axis_map, window, shape))


def describe_missed_foreground(cases: Iterable[StoredCase]) -> list[str]:
    """Of the foreground outside the model's crop, which may differ from the store's."""

    def count_cut_pixels(view: StoredCase) -> int:
        if view.window == view.oriented.window:
            return view.source.cut_pixels
        kept = count_foreground(view.window.crop_array(view.read_truth()))
        return view.source.foreground_pixels - kept

    return describe_cut_foreground(
        view.source.model_copy(update={"cut_pixels": count_cut_pixels(view)}) for view in cases
    )


def _choose_axis_map(inputs: InputSpec, case: Case) -> AxisMap:
    if not (inputs.planes and case.directions):
        return AxisMap()
    if case.volume:
        spacing = (case.slice_mm, *(case.pixel_mm or (None, None)))
        return orient_volume(case.directions, spacing, inputs.planes)
    axis_map = match_directions(case.directions, inputs.planes, slice_axis=0)
    # Separate 2D files keep their order.
    return AxisMap(axis_map.order, tuple(axis for axis in axis_map.flipped if axis))


def _build_error(store: Store, case: Case, requirement: str) -> DataError:
    steps = store.catalog.preprocessing
    options = " ".join(f"--{name} {value:g}" for name, value in steps if value)
    return DataError(
        f"{store.path} was imported with {options}, which kept {_format_shape(case.window[2:])} "
        f"pixels of case {case.id} at {_format_shape(case.shape)}, but {requirement}. "
        "Import it again without --spacing, --crop and --size: `evaluate` applies the model's own."
    )


def _format_shape(shape: Shape) -> str:
    return f"{shape[0]}x{shape[1]}"
