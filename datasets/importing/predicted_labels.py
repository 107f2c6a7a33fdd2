"""Mapping the values of another tool's masks to the classes of a store."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normsweep.datasets.catalog import IGNORE_INDEX, Catalog
from normsweep.datasets.importing.dataset_json import DatasetJson
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.labels import (
    COLOUR_OFFSET,
    format_label,
    parse_label,
    swap_background,
)
from normsweep.datasets.importing.masks import decode_mask
from normsweep.datasets.importing.options import ImportOptions, PackSettings
from normsweep.datasets.importing.segments import list_segments, normalize_name
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import escape_text, format_count, format_list

_MIN_DSC, _MIN_GAIN = 0.5, 0.25  # with another class, to indicate a wrong mapping


class LabelMapper:
    """One mapping for all masks: from their values to the store's class indices."""

    def __init__(
        self, catalog: Catalog, options: ImportOptions, requested: Collection[str]
    ) -> None:
        """`requested` has the entries of --map-label. Raises DataError for an invalid one."""
        self._catalog = catalog
        self._values = [swap_background(label, catalog.background) for label in catalog.labels]
        names = {
            normalize_name(name): swap_background(label, catalog.background)
            for label, name in catalog.class_names.items()
        }
        self._names = {"background": catalog.background} | catalog.segment_values | names
        # `predict --dicom-seg` names a class that has no name after its value.
        self._defaults = {f"label {format_label(value)}": value for value in self._values[1:]}
        self._numbers: dict[str, int] = {}
        self._requested: dict[int, int] = {}
        for text in requested:
            value, index = self._parse_entry(text)
            if self._requested.setdefault(value, index) != index:
                raise DataError(f"--map-label maps {format_label(value)} to two classes.")
        by_colour = max(self._values) >= COLOUR_OFFSET
        recorded = catalog.provenance.options.get("priority") if catalog.provenance else None
        priority = [entry for entry in recorded if entry] if isinstance(recorded, list) else []
        options = options.model_copy(update={"priority": tuple(priority)})
        self._settings = PackSettings(
            options, catalog.preprocessing, DatasetJson(), {}, None, by_colour
        )
        self.classes: dict[int, int] = {}  # set by `resolve_classes`

    def read_values(self, mask: Scan) -> NDArray[Any]:
        """(z, y, x). Segments get the store's value of their name, if it has any names."""
        segments = {
            normalize_name(name): value or self._number_segment(normalize_name(name))
            for name, value in list_segments(mask)
        }
        if (
            len(self._names) > 1 or segments.keys() <= self._defaults.keys()
        ) and not self._requested:
            names = self._defaults | self._names
            if unknown := sorted(segments.keys() - names.keys()):
                raise InputError(
                    "These masks have a segment that names no class of the store. Rename it, or "
                    "map the masks' values with --map-label.",
                    f"{mask.path}: {format_list(unknown)}",
                )
            segments = names
        decoded = decode_mask(mask, replace(self._settings, segment_values=segments))
        if decoded.overlap:
            raise InputError(
                "Segments overlap in these masks, and the store has no --priority for them. Save "
                "one class for each voxel.",
                f"{mask.path}: {format_count(decoded.overlap.voxel_count, 'voxel')}",
            )
        return decoded.runs.to_array()

    def _number_segment(self, name: str) -> int:
        """In the order of first appearance, since files omit and reorder their segments."""
        return self._numbers.setdefault(name, len(self._numbers) + 1)

    def resolve_classes(self, examples: Mapping[int, str], notes: list[str]) -> None:
        """`examples` has a case for each value in the masks. Raises DataError for unknown ones."""
        catalog, values = self._catalog, self._values
        classes = {value: index for index, value in enumerate(values)} | self._requested
        unknown, inferred = examples.keys() - classes.keys(), {}
        options = catalog.provenance.options if catalog.provenance else {}
        if unknown and not self._requested:
            if len(values) == 2 and examples.keys() - {0} in ({1}, {255}):
                inferred = {0: 0, max(examples): 1}
            elif "label" in options and examples.keys() >= set(values):
                inferred = dict.fromkeys(unknown, 0)  # as the import did
            elif examples.keys() == set(range(len(values))):  # class indices, as nnU-Net requires
                inferred = {index: index for index in examples}
        if catalog.ignore_label is not None:
            ignored = {swap_background(catalog.ignore_label, catalog.background)}
            inferred = dict.fromkeys(unknown & ignored, 0) | inferred
        if unknown := unknown - inferred.keys():
            listed = [f"{format_label(n)} (case {examples[n]})" for n in sorted(unknown)]
            raise DataError(
                escape_text(
                    f"The masks hold the values {format_list(listed, 5)}, and the store's classes "
                    f"have {self._format_values()}. Map each with --map-label FROM=TO, or pass "
                    "--threshold for one class."
                )
            )
        if changed := {n: index for n, index in inferred.items() if n != values[index]}:
            notes.append(f"Mask values are mapped as with {self._format_options(changed)}.")
        self.classes = {value: (classes | inferred)[value] for value in examples}
        if absent := sorted(set(range(1, len(values))) - set(self.classes.values())):
            listed = [format_label(values[index]) for index in absent]
            notes.append(f"No mask predicts label {format_list(listed, 10)}.")

    def count_confusions(
        self, classes: NDArray[np.uint8], truth: NDArray[np.uint8]
    ) -> NDArray[np.int64]:
        """(predicted class, true class). Ignored pixels count nowhere."""
        count, is_foreground = len(self._values), (classes | truth) > 0
        predicted, true = classes[is_foreground].astype(np.intp), truth[is_foreground]
        pairs = (predicted * count + true)[true != IGNORE_INDEX]
        confusions = np.bincount(pairs, minlength=count**2).reshape(count, count)
        confusions[0, 0] = truth.size - len(true)
        return confusions.astype(np.int64)

    def find_corrections(self, confusions: NDArray[np.int64]) -> dict[int, int]:
        """The class of each value that fits far better than its own, unless the user mapped it."""
        dscs = 2 * confusions / np.maximum(np.add.outer(confusions.sum(1), confusions.sum(0)), 1)
        return {
            value: int(dscs[index].argmax())
            for value, index in sorted(self.classes.items())
            if value not in self._requested
            and dscs[index].max() > max(_MIN_DSC, dscs[index, index] + _MIN_GAIN)
        }

    def check_classes(self, confusions: NDArray[np.int64], diagnostics: ImportDiagnostics) -> None:
        if corrections := self.find_corrections(confusions):
            current = {value: self.classes[value] for value in corrections}
            diagnostics.add_exception(
                "Some values of the masks fit another class of the store far better than their "
                f"own. If the tool numbers its classes differently, pass "
                f"{self._format_options(corrections)}; if it is only inaccurate, "
                f"{self._format_options(current)}."
            )

    def _parse_entry(self, text: str) -> tuple[int, int]:
        source, _, target = text.partition("=")
        try:
            value = self._names.get(normalize_name(target))
            value = parse_label(target) if value is None else value
            return parse_label(source), self._values.index(value)
        except ValueError:
            raise DataError(
                escape_text(
                    f"--map-label {text}: expected FROM=TO, where TO is a class name or one of "
                    f"{self._format_values()}."
                )
            ) from None

    def _format_values(self) -> str:
        return format_list(list(map(format_label, self._values)), 20)

    def _format_options(self, classes: Mapping[int, int]) -> str:
        entries = (f"{format_label(n)}={format_label(self._values[classes[n]])}" for n in classes)
        return " ".join(f"--map-label {shlex.quote(entry)}" for entry in entries)
