"""The metadata of a model file. docs/models.md describes each field.

A new field needs a default that preserves the meaning of older files, and a new format version if
an older release would give wrong results by ignoring it.
"""

import math
import secrets
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveFloat, model_validator

from normsweep.config.spec import Architecture, Configuration, Precision, Sweep
from normsweep.datasets.catalog import Case, CaseMetadata, Catalog, ReaderSettings
from normsweep.datasets.geometry import Preprocessing, Shape, Window
from normsweep.datasets.importing.diagnostics import InputError
from normsweep.datasets.importing.names import contains_word
from normsweep.datasets.importing.options import SideLength
from normsweep.datasets.intensity import Intensity, IntensityScaler
from normsweep.datasets.intensity_scale import (
    IntensityRange,
    describe_scale_outliers,
    measure_intensity_range,
)
from normsweep.datasets.orientation import AxisMap, Directions, get_axis_codes, parse_axis_codes
from normsweep.datasets.readers.itk import ITK_SUFFIXES
from normsweep.datasets.readers.nifti import NIFTI_SUFFIXES
from normsweep.datasets.store import Store
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

PixelMm = tuple[PositiveFloat, PositiveFloat]  # between rows, between columns
_SCALE_CONFLICT = (
    "The model applies a fixed intensity window, and these scans are on another scale than its "
    "training scans. Convert them to the same units, or use the scanner's original files."
)
_UNKNOWN_CROP = (
    "These scans are larger than the model's crop={crop}, and its file does not record whether "
    "that crop was requested. Pass --apply-crop if its import had --crop {crop}, or --no-crop if "
    "it had only --size {size}. Exporting the model again records this."
)
_MAX_MEMBERS = 1_000  # the limit of `folds`
_PIXEL_SIZE_TOLERANCE = 1.1  # a factor; below it, interpolation adds more error than it removes
# Resampling factors from which a header's spacing is suspect, by the kind of error.
_PLACEHOLDER_FACTOR, _UNIT_FACTOR, _MAX_FACTOR = 1.5, 8, 100


class PixelSizes(BaseModel, frozen=True):
    """Of the training cases that have a spacing, in a store that was not resampled."""

    median: PixelMm
    lower_quartile: PixelMm
    upper_quartile: PixelMm
    from_manifest: bool = False  # a manifest replaced the spacing in the headers

    def is_in_range(self, pixel_mm: tuple[float, float]) -> bool:
        bounds = zip(self.lower_quartile, pixel_mm, self.upper_quartile, strict=True)
        return all(max(low / mm, mm / high) <= _PIXEL_SIZE_TOLERANCE for low, mm, high in bounds)


class InputSpec(BaseModel, frozen=True):
    """How files are converted to the network's input."""

    reading: ReaderSettings
    slice_axis: Literal[0, 1, 2] | None
    axis_is_xyz: bool  # counted as in NIfTI, rather than as in an array
    fewest_slices: int  # in a training case
    most_slices: int
    preprocessing: Preprocessing
    intensity: Intensity
    hounsfield: bool  # the intensity window is in Hounsfield units
    canvas: tuple[SideLength, SideLength]
    # The defaults are what format 1 means.
    planes: tuple[Directions, ...] = ()
    pixel_sizes: PixelSizes | None = None
    apply_crop: bool | None = None  # False if `crop` only sets the scale of `size`; None: unknown
    intensity_range: IntensityRange | None = None  # the training median, if `intensity` is a window
    scaled_means: tuple[float, ...] = ()  # likewise, by channel, if `intensity` is "percentile"

    def check_scale(self, image: NDArray[Any], name: object, *, has_foreground: bool) -> None:
        """Raise InputError if the intensity window does not apply to a preprocessed `image`."""
        reference = self.intensity_range
        if not reference or not (actual := measure_intensity_range(image)):
            return
        assert isinstance(self.intensity, tuple)
        low, high = self.intensity
        # A CT slice of only air can be below the window.
        is_outside = np.nanmin(image) >= high or (np.nanmax(image) <= low and not self.hounsfield)
        # In unknown units, a scan without foreground may be dark.
        is_comparable = self.hounsfield or has_foreground or actual.span >= reference.span
        ranges = {"scan": actual, "training": reference, "majority": reference}
        outliers = describe_scale_outliers(ranges, hounsfield=self.hounsfield)
        if is_outside or (is_comparable and outliers):
            detail = f"has values from {actual}, against {reference} in training"
            raise InputError(_SCALE_CONFLICT, f"{name} {detail}")

    def check_spacing(self, case: CaseMetadata, shape: Shape, name: object) -> None:
        """Raise InputError if resampling would rely on a header spacing that is probably wrong."""
        if not (case.pixel_mm and (target := self.get_target_spacing(case.pixel_mm))):
            return
        zooms = np.divide(case.pixel_mm, target)
        factor = max(zooms.max(), 1 / zooms.min())
        # A wrong spacing moves the image's size away from the training size.
        side = self.preprocessing.crop or max(self.canvas)
        is_diverging = abs(math.log(max(zooms * shape) / side)) > abs(math.log(max(shape) / side))
        # Scripts often save an identity affine.
        is_at_origin = 0 in (*case.positions[:1], *case.positions[-1:]) or not case.positions
        is_placeholder = case.pixel_mm == (1, 1) and case.slice_mm in (1, None) and is_at_origin
        limit = _PLACEHOLDER_FACTOR if is_placeholder and self.pixel_sizes else _UNIT_FACTOR
        is_replaced = self.pixel_sizes and self.pixel_sizes.from_manifest
        if is_replaced or factor > (limit if is_diverging else _MAX_FACTOR):
            cause = (
                "training headers were wrong too" if is_replaced else "difference is implausible"
            )
            raise InputError(
                f"The model's pixel size is {_format_mm(target)}. These headers give another, and "
                f"the {cause}. Correct or confirm their spacing with --manifest.",
                f"{name} has {_format_mm(case.pixel_mm)}",
            )

    def get_target_spacing(self, pixel_mm: tuple[float, float] | None) -> PixelMm | None:
        """The pixel size to resample to, or None if `pixel_mm` needs no resampling."""
        if spacing := self.preprocessing.spacing:
            return spacing, spacing
        sizes = self.pixel_sizes
        return sizes.median if pixel_mm and sizes and not sizes.is_in_range(pixel_mm) else None

    def locate_input(
        self, shape: Shape, pixel_mm: tuple[float, float] | None, name: object
    ) -> tuple[Window, Shape]:
        """The part of an original slice to segment, and its shape at the training pixel size."""
        steps, zooms = self.preprocessing, (1.0, 1.0)
        if pixel_mm and (target := self.get_target_spacing(pixel_mm)):
            zooms = pixel_mm[0] / target[0], pixel_mm[1] / target[1]
        apply_crop = self.apply_crop is not False
        window, resized_shape = steps.compute_zoomed_window(shape, zooms, apply_crop=apply_crop)
        if steps.size and self.apply_crop is None and window[2:] != shape:
            raise InputError(_UNKNOWN_CROP.format(**dict(steps)), name)
        return window, resized_shape


class InferenceSpec(BaseModel, frozen=True):
    bn_stats: Literal["train", "test"] | None
    batch_size: int = Field(ge=1)
    precision: Precision
    largest_component: bool
    patch_shape: tuple[SideLength, SideLength] | None = None  # of the sliding window


class OutputSpec(BaseModel, frozen=True):
    """As in a store's catalog."""

    labels: tuple[int, ...]
    background: int
    ignore_label: int | None
    segment_values: dict[str, int] = {}  # the mask value of each Slicer segment name
    class_names: dict[int, str] = {}  # by entry of `labels`

    @property
    def mask_values(self) -> list[int]:
        """The value of each class in the source masks."""
        swapped = {0: self.background, self.background: 0}
        return [swapped.get(label, label) for label in self.labels]


class ModelOrigin(BaseModel, frozen=True):
    store_hash: str
    holdout: tuple[int, ...]  # indices into that store's sorted subjects
    salt: str  # of the fingerprints
    synthetic: bool


class MemberSpec(BaseModel, frozen=True):
    """One network of an ensemble: that of a trial."""

    fold: int
    seed: int
    intensity: Intensity  # a fitted window is that of its own training subjects
    dsc: float  # on its fold


class ModelCard(BaseModel, frozen=True):
    architecture: Architecture
    inputs: InputSpec
    inference: InferenceSpec
    outputs: OutputSpec
    origin: ModelOrigin
    members: tuple[MemberSpec, ...] = Field((), max_length=_MAX_MEMBERS)  # empty unless an ensemble
    training: dict[str, Any] = {}  # informational

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if len(self.outputs.labels) != self.architecture.classes:
            raise ValueError(f"expected {self.architecture.classes} labels")
        return self

    @property
    def depends_on_grouping(self) -> bool:
        """Whether a slice's mask depends on the other slices of its case."""
        by_case = self.inputs.intensity in ("percentile", "zscore")
        return by_case or (self.inference.bn_stats == "test" and self.inference.batch_size > 1)

    def apply_overrides(self, orientation: str | None, apply_crop: bool | None) -> Self:
        """Apply the options that supply what a file of format 1 does not record."""
        inputs = self.inputs
        changes: dict[str, Any] = {} if apply_crop is None else {"apply_crop": apply_crop}
        if orientation is not None:
            if inputs.planes:
                raise DataError(
                    f"--orientation {orientation}: this model records its own, "
                    f"{get_axis_codes(inputs.planes[0])}. Omit the option."
                )
            try:
                directions = parse_axis_codes(orientation)
            except ValueError as error:
                raise DataError(f"--orientation {orientation}: {error}.") from None
            axis: int = inputs.slice_axis or 0
            if inputs.slice_axis is not None and inputs.axis_is_xyz:
                axis = 2 - axis
            elif inputs.slice_axis is not None:  # an array's axis 0 is its outermost
                directions = directions[::-1]
            changes["planes"] = (AxisMap.from_slice_axis(axis).permute_axes(directions),)
        return self.model_copy(update={"inputs": inputs.model_copy(update=changes)})

    def get_notes(
        self, cases: Mapping[str, tuple[CaseMetadata, int]], has_directions: bool
    ) -> list[str]:
        """Notes on applying the model to `cases`, which maps a name to metadata and slice count."""
        notes = ["The model was trained on synthetic data."] if self.origin.synthetic else []
        notes += self.get_input_notes(cases)
        if has_directions and not self.inputs.planes:
            notes.append(
                "The model records no orientation, so scans are used as stored. If its training "
                "scans had another, specify it with --orientation."
            )
        return notes

    def get_input_notes(self, cases: Mapping[str, tuple[CaseMetadata, int]]) -> list[str]:
        notes = []
        inputs, outliers, resampled = self.inputs, [], []
        for name, (case, slice_count) in cases.items():
            if not inputs.fewest_slices / 2 < slice_count < 2 * inputs.most_slices:
                outliers.append(f"{name} ({slice_count})")
            target = inputs.get_target_spacing(case.pixel_mm)
            if target and case.pixel_mm and target != case.pixel_mm:
                resampled.append(f"{name} ({_format_mm(case.pixel_mm)} to {_format_mm(target)})")
        if outliers and self.depends_on_grouping:
            notes.append(
                f"{format_count(len(outliers), 'case')} with far more or fewer slices than in "
                f"training ({inputs.fewest_slices} to {inputs.most_slices}): "
                f"{format_list(outliers)}. A case's slices are scaled together, so check that each "
                "is one complete scan."
            )
        context_slices = self.architecture.model.context_slices
        if context_slices and (flat := [name for name, (c, _) in cases.items() if not c.volume]):
            notes.append(
                f"The model has context_slices={context_slices}, but these cases are not volumes, "
                f"so each slice was repeated as its own context: {format_list(flat)}. Pass each "
                "scan as one 3D file or DICOM series."
            )
        if resampled:
            notes.append(f"Resampled to the training pixel size: {format_list(resampled)}.")
        return notes


def _format_mm(pixel_mm: tuple[float, float]) -> str:
    return f"{pixel_mm[0]:g} x {pixel_mm[1]:g} mm"


def build_model_card(
    sweep: Sweep,
    configuration: Configuration,
    bn_stats: str | None,
    store: Store,
    training: dict[str, Any],
    salt: str | None,
) -> ModelCard:
    catalog = store.catalog
    subjects = set(sweep.get_training_subjects(None))
    cases = [case for case in catalog.cases if case.subject in subjects]
    intensity = sweep.get_intensity(configuration, None)
    is_windowed = isinstance(intensity, tuple)
    is_windowed_ct = is_windowed and catalog.hounsfield
    return ModelCard(
        architecture=sweep.build_architecture(configuration),
        inputs=InputSpec(
            reading=_redact_subject_ids(catalog),
            slice_axis=catalog.slice_axis,
            axis_is_xyz=has_xyz_axes(catalog),
            fewest_slices=min(case.source_slice_count for case in cases),
            most_slices=max(case.source_slice_count for case in cases),
            preprocessing=catalog.preprocessing,
            intensity=intensity,
            hounsfield=is_windowed_ct and all(np.nanmin(store.image(case)) < 0 for case in cases),
            canvas=configuration.slice_canvas,
            planes=catalog.planes,
            pixel_sizes=_summarize_pixel_sizes(catalog, cases),
            apply_crop=catalog.is_crop_requested,
            intensity_range=_measure_median_range(store, cases) if is_windowed else None,
            scaled_means=_measure_scaled_means(store, cases) if intensity == "percentile" else (),
        ),
        inference=InferenceSpec(
            bn_stats=bn_stats,
            batch_size=configuration.batch_size,
            precision=sweep.precision,
            largest_component=configuration.train.largest_component,
            patch_shape=configuration.patch_shape,
        ),
        outputs=OutputSpec(
            labels=catalog.labels,
            background=catalog.background,
            ignore_label=catalog.ignore_label,
            segment_values={
                name: value
                for name, value in catalog.segment_values.items()
                if not _names_subject(name, catalog)
            },
            class_names={
                label: name
                for label, name in catalog.class_names.items()
                if not _names_subject(name, catalog)
            },
        ),
        origin=ModelOrigin(
            store_hash=store.hash,
            holdout=tuple(n for n, s in enumerate(catalog.subject_ids) if s not in subjects),
            salt=salt or secrets.token_hex(16),
            synthetic=catalog.synthetic,
        ),
        training=training,
    )


def _measure_median_range(store: Store, cases: Sequence[Case]) -> IntensityRange | None:
    measured = (measure_intensity_range(store.image(c)) for c in cases if c.foreground_pixels)
    ranges = list(filter(None, measured))
    return IntensityRange(*map(median_low, zip(*ranges, strict=True))) if ranges else None


def _measure_scaled_means(store: Store, cases: Sequence[Case]) -> tuple[float, ...]:
    images = (store.image(case) for case in cases if case.foreground_pixels)
    means = [IntensityScaler.from_image(x, "percentile").measure_means(x) for x in images]
    return tuple(np.median(means, axis=0).tolist())


def _summarize_pixel_sizes(catalog: Catalog, cases: Sequence[Case]) -> PixelSizes | None:
    sizes = sorted((case.pixel_mm for case in cases if case.pixel_mm), key=math.prod)
    if catalog.preprocessing.spacing or catalog.preprocessing.resizes_each or not sizes:
        return None
    # Not the full range: a network does not learn a pixel size from a few outliers.
    outlier_count = len(sizes) // 4
    rows, columns = zip(*sizes[outlier_count : len(sizes) - outlier_count], strict=True)
    return PixelSizes(
        median=sizes[len(sizes) // 2],
        lower_quartile=(min(rows), min(columns)),
        upper_quartile=(max(rows), max(columns)),
        from_manifest=bool(catalog.provenance and catalog.provenance.spacing_overridden),
    )


def _names_subject(text: str, catalog: Catalog) -> bool:
    return any(contains_word(text, subject) for subject in catalog.subject_ids)


def _redact_subject_ids(catalog: Catalog) -> ReaderSettings:
    """A pattern such as '(smith|jones)' is omitted from the file. `predict` then requires one."""
    reading = catalog.reading
    texts = {key: getattr(reading, key) or "" for key in ("images", "subject", "image_key")}
    named = [key for key, text in texts.items() if _names_subject(text, catalog)]
    manifest = reading.manifest or "subject" in named
    return reading.model_copy(update=dict.fromkeys(named) | {"manifest": manifest})


def has_xyz_axes(catalog: Catalog) -> bool:
    sources = (name for case in catalog.cases for name in case.sources)
    return any(name.lower().endswith((*NIFTI_SUFFIXES, *ITK_SUFFIXES)) for name in sources)
