"""The validated options of an import."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from normsweep.datasets.geometry import Preprocessing
from normsweep.datasets.importing.class_names import parse_class_name
from normsweep.datasets.importing.dataset_json import DatasetJson
from normsweep.datasets.importing.labels import parse_label, swap_background
from normsweep.datasets.importing.names import normalize_text
from normsweep.datasets.importing.path_pattern import PathPattern, is_path_pattern
from normsweep.datasets.orientation import AxisMap
from normsweep.datasets.readers.validation import MAX_MM, MAX_SIDE, MIN_MM
from normsweep.utils.errors import DataError

SideLength = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Label = Annotated[int, BeforeValidator(parse_label)]
_Labels = Annotated[
    tuple[int, ...],
    BeforeValidator(lambda v: tuple(map(parse_label, np.ravel(np.array(v, object))))),
]
_Strings = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


def list_assignments(entries: Mapping[Any, Any] | Sequence[str]) -> Sequence[str]:
    """KEY=VALUE texts, from one, several or a mapping."""
    if isinstance(entries, Mapping):
        return [f"{key}={value}" for key, value in entries.items()]
    return [entries] if isinstance(entries, str) else entries


def _parse_images(text: object) -> re.Pattern[str] | PathPattern | None:
    if text is None or isinstance(text, re.Pattern):
        return text
    if is_path_pattern(str(text), may_be_regex=True):
        return PathPattern.from_text(str(text), "channel")
    try:
        return re.compile(str(text))
    except re.error as error:
        raise ValueError(f"expected a path pattern or a regular expression ({error})") from None


class ImportOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Each is described in `normsweep.import_store`."""

    masks: Path | None = None
    images: Annotated[re.Pattern[str] | PathPattern | None, PlainValidator(_parse_images)] = None
    subject: re.Pattern[str] | None = None
    manifest: Path | None = None
    exclude: _Strings = ()
    image_key: str | None = None
    mask_key: str | None = None
    contour: Literal["inner", "outer"] = "inner"
    label: _Labels = ()
    ignore_label: _Label | None = None
    background: _Label = 0
    large_label: _Labels = ()
    threshold: float | None = Field(None, gt=0)
    segment: _Strings = ()  # NAME or NAME=VALUE
    priority: _Strings = ()  # of overlapping classes, highest first
    empty: Literal["skip", "keep"] | None = None  # time points and annotations without labels
    class_name: Annotated[tuple[str, ...], BeforeValidator(list_assignments)] = ()  # VALUE=NAME
    trust_grid: _Strings = ()
    mask_axes: _Strings = ()  # CASE=AXES
    channel_axis: Literal["first", "last"] | None = None
    channels: int | None = Field(None, ge=1)
    axis: int | None = Field(None, ge=0, le=2)
    spacing: float | None = Field(None, ge=MIN_MM, le=MAX_MM)
    crop: SideLength | None = None
    size: SideLength | None = None
    resize: Literal["common", "each"] | None = None
    hounsfield: bool | None = None
    keep_names: bool = False

    @property
    def kept_labels(self) -> set[int]:
        """The values of `label`, after `background` is swapped with 0."""
        return set(map(self.swap_background, self.label))

    @property
    def axis_maps(self) -> dict[str, AxisMap]:
        """`mask_axes` by case id, subject id or "*"."""
        return dict(map(_parse_mask_axes, self.mask_axes))

    def apply_dataset_json(self, declared: DatasetJson) -> Self:
        """With the declared background and ignore label, unless an option overrides them."""
        options = self
        if not (self.background or self.threshold):
            options = self.model_copy(update={"background": declared.background})
        if self.ignore_label is None and declared.ignore_label is not None:
            ignore_label = options.swap_background(declared.ignore_label)
            options = options.model_copy(update={"ignore_label": ignore_label})
        return options

    def swap_background(self, label: int) -> int:
        return swap_background(label, self.background)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        try:
            return cls(**keywords)
        except ValidationError as error:
            first = error.errors()[0]
            reason = first["msg"].removeprefix("Value error, ")
            if first["loc"]:
                reason = f"--{str(first['loc'][0]).replace('_', '-')} {first['input']}: {reason}"
            raise DataError(f"{reason}.") from None

    @field_validator("segment", "mask_axes", "class_name")
    @classmethod
    def _check_assignments(cls, provided: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        parsers = {"segment": parse_segment, "mask_axes": _parse_mask_axes}
        for text in provided:
            parsers.get(str(info.field_name), parse_class_name)(text)
        return provided

    @model_validator(mode="after")
    def _check_resize(self) -> Self:
        if self.resize and not self.size:
            raise ValueError(f"--resize {self.resize} needs --size, such as --size 256")
        if self.resize == "each" and (self.crop or self.spacing):
            raise ValueError("--resize each sets each image's scale. Omit --crop and --spacing")
        return self

    @model_validator(mode="after")
    def _check_distinct_labels(self) -> Self:
        if self.ignore_label in (0, self.background, *self.label):
            raise ValueError(
                f"--ignore-label {self.ignore_label} cannot be 0, the background or a --label"
            )
        if self.background in self.label:
            raise ValueError(f"--label {self.background} is the background, which is always kept")
        if self.threshold and self.background not in (0, 1):
            raise ValueError(f"--background must be 0 or 1 with --threshold, got {self.background}")
        return self


@dataclass(frozen=True)
class PackSettings:
    """How every case is read: the options, and what the data set declares or shows."""

    options: ImportOptions
    preprocessing: Preprocessing
    declared: DatasetJson
    segment_values: Mapping[str, int]  # by normalized segment name
    channels: int | None  # also set once the images are known to differ in colour or alpha
    by_colour: bool = False  # set if the palette indices are not labels

    @property
    def named_labels(self) -> set[int]:
        """The values that the data set declares to be classes."""
        return {*self.declared.labels, *self.segment_values.values()}


def parse_segment(text: str) -> tuple[str, int | None]:
    if text.strip() and "=" not in text:
        return text, None
    if not (match := re.fullmatch(r"(.+)=(\d{1,6})", text)):
        raise ValueError("expected NAME, or NAME=VALUE with a value from 0, such as liver=1")
    return match[1], int(match[2])


def _parse_mask_axes(text: str) -> tuple[str, AxisMap]:
    """AXES names the mask's axis for each of the image's z, y and x. A minus sign flips it."""
    case, _, axes = text.rpartition("=")
    names = [name.removeprefix("-") for name in axes.split(",")]
    if not case or sorted(names) != ["x", "y", "z"]:
        raise ValueError("expected CASE=AXES with each of z, y and x once, such as p1=z,-y,x")
    flipped = tuple(axis for axis, name in enumerate(axes.split(",")) if name.startswith("-"))
    return normalize_text(case), AxisMap(tuple(map("zyx".index, names)), flipped)
