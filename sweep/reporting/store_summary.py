"""A description of a store's import, and the command that repeats it."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from normsweep.config.spec import Sweep
from normsweep.datasets.catalog import Catalog, Provenance, describe_cut_foreground
from normsweep.datasets.importing.labels import format_label
from normsweep.datasets.orientation import get_axis_codes
from normsweep.datasets.store import Store
from normsweep.utils.text import format_count

WITHHELD = "WITHHELD"  # replaces a value that would identify a patient
_LABEL_OPTIONS = ("label", "ignore_label", "background", "large_label")


@dataclass(frozen=True)
class StoreSummary:
    catalog: Catalog
    scoring_notes: tuple[str, ...] = ()  # on the cut and ignored pixels of the sweep's subjects

    @classmethod
    def from_store(cls, store: Store, sweep: Sweep) -> Self:
        subjects, label = set(sweep.get_training_subjects(None)), store.catalog.ignore_label
        cases = [case for case in store.catalog.cases if case.subject in subjects]
        cut_notes = tuple(describe_cut_foreground(cases))
        counts = [case.count_ignored_pixels(store.truth(case)) for case in cases]
        if not (partial := {case.subject for case in itertools.compress(cases, counts)}):
            return cls(store.catalog, cut_notes)
        fraction = sum(counts) / sum(c.source_pixel_count for c in cases if c.subject in partial)
        pixels = "Unlabelled pixels" if label is None else f"Pixels of label {format_label(label)}"
        note = (
            f"{pixels} were ignored in the loss and in all scores: {len(partial)} of "
            f"{format_count(len(subjects), 'subject')} were scored on their labelled pixels only "
            f"({100 * fraction:.3g}% of their pixels ignored)."
        )
        return cls(store.catalog, (note, *cut_notes))

    @property
    def provenance(self) -> Provenance:
        """For a store that recorded none, the options that its catalog implies."""
        catalog = self.catalog
        if catalog.provenance:
            return catalog.provenance
        options = {
            **catalog.reading.model_dump(include={"images", "subject", "image_key"}),
            "ignore_label": catalog.ignore_label,
            "background": catalog.background or None,
            "axis": catalog.slice_axis,
            **catalog.preprocessing.model_dump(),
            "crop": catalog.preprocessing.crop if catalog.is_crop_requested else None,
            "hounsfield": catalog.hounsfield or None,
        }
        return Provenance(options={n: v for n, v in options.items() if v is not None})

    def format_import_command(self, store_name: str) -> str | None:
        """None for synthetic data, which was not imported."""
        if self.catalog.synthetic:
            return None
        options = {n: _format_value(n, v) for n, v in self.provenance.options.items()}
        if self.provenance.from_arrays:
            keywords = "".join(f", {name}={value!r}" for name, value in options.items())
            return f"normsweep.import_store(ARRAYS, {store_name!r}{keywords})"
        arguments = ["normsweep", "import", "SOURCE", store_name]
        for name, value in options.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                for item in value if isinstance(value, list) else [value]:
                    arguments += [f"--{flag}", str(item)]
        return shlex.join(arguments)

    def describe_import(self) -> Iterator[str]:
        """Sentences for the methods paragraph."""
        catalog, options = self.catalog, self.provenance.options
        if not (catalog.provenance or catalog.synthetic):
            yield "[The store did not record its import: add any exclusions and label selection.]"
        if isinstance(excluded := options.get("exclude"), list):
            noun = "subject or case" if len(excluded) == 1 else "subjects or cases"
            yield f"We excluded {len(excluded)} {noun} at import."
        if "images" in options:
            yield "Only the images whose path matched a pattern were used."
        if "contour" in options:
            yield f"Masks were filled from the {options['contour']} contours."
        if "threshold" in options:
            yield f"Mask values of {options['threshold']} or more formed one class."
        if labels := _format_value("label", options.get("label", [])):
            yield f"Only the mask values {', '.join(labels)} were foreground."
        if codes := " or ".join(map(get_axis_codes, catalog.planes or ())):
            yield f"Scans were oriented to {codes} (columns, rows, slices)."
        yield f"Slices were {self._describe_geometry()}."
        yield from self.scoring_notes

    def _describe_geometry(self) -> str:
        steps, parts = self.catalog.preprocessing, []
        if steps.spacing:
            parts.append(f"resampled to {steps.spacing:g} mm")
        if steps.crop:
            verb = "centre-cropped or padded" if self.catalog.is_crop_requested else "padded"
            parts.append(f"{verb} to {steps.crop} by {steps.crop} pixels")
        if steps.resizes_each:
            parts.append(f"each resized to a longest side of {steps.size} pixels")
            parts.append(f"padded to {steps.size} by {steps.size} pixels")
        elif steps.size:
            parts.append(f"resized to {steps.size} by {steps.size} pixels")
        return ", then ".join(parts) or "neither resampled nor cropped"


def _format_value(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_format_value(name, item) for item in value]
    if value is None:
        return WITHHELD
    return format_label(value) if name in _LABEL_OPTIONS else value
