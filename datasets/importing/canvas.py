"""Choosing the crop and scale of an import, and reporting what they cut off or pad."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from statistics import fmean, median_high

from normsweep.datasets.catalog import Case, describe_cut_foreground
from normsweep.datasets.geometry import Preprocessing
from normsweep.datasets.importing.case_loader import CaseStats
from normsweep.datasets.importing.cases import CaseFiles, compute_longest_side, split_by_shape
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.image_loader import check_case_size
from normsweep.datasets.importing.options import ImportOptions, PackSettings
from normsweep.datasets.readers.validation import MAX_SIDE
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_list

_MAX_PADDING_FRACTION = 0.6
_MIN_ADVISED_CROP = 16
_NO_SPACING = "--spacing needs the spacing of these images. Give it in a manifest's column."


def resolve_preprocessing(
    candidates: list[CaseFiles], options: ImportOptions, diagnostics: ImportDiagnostics
) -> tuple[list[CaseFiles], Preprocessing]:
    """The cases within the size limits, and their preprocessing."""
    cases = []
    for case in candidates:
        if options.spacing and not case.origin.pixel_mm:
            diagnostics.add_error(_NO_SPACING, case.pairs[0].image.path)
        else:
            cases.append(case)
    crop = options.crop
    if options.size and not crop:
        if (options.resize or _infer_resize(cases, options.size, diagnostics)) == "each":
            cases = split_by_shape(cases)
        else:  # one scale for all, set by the largest
            crop = compute_longest_side(cases, options.spacing) or options.size
    preprocessing = Preprocessing(spacing=options.spacing, crop=crop, size=options.size)
    valid_cases = []
    for case in cases:
        with diagnostics.collect_errors():
            check_case_size(case, case.compute_slice_shape(preprocessing))
            valid_cases.append(case)
    return valid_cases, preprocessing


def _infer_resize(cases: Sequence[CaseFiles], size: int, diagnostics: ImportDiagnostics) -> str:
    """Uncalibrated 2D images of very different sizes are taken to differ in resolution."""
    if any(case.origin.pixel_mm or not case.pairs[0].is_2d for case in cases):
        return "common"
    parts = split_by_shape(cases)
    sides = [max(case.shape[1:]) for case in parts for _ in case.pairs]
    if len(set(sides)) < 2:
        return "common"
    shortest, longest = min(sides), max(sides)
    note = f"The images' longest sides range from {shortest} to {longest} pixels."
    if 1 - fmean(side**2 for side in sides) / longest**2 > _MAX_PADDING_FRACTION:
        diagnostics.notes.append(
            f"{note} Each is resized to {size}. If they have one pixel size, pass --resize common."
        )
        return "each"
    diagnostics.notes.append(
        f"{note} All are scaled by one factor. If they show one field of view at different "
        "resolutions, pass --resize each."
    )
    return "common"


def check_canvas(
    cases: Sequence[CaseStats], settings: PackSettings, diagnostics: ImportDiagnostics
) -> None:
    """Note cut foreground and excess padding. Raises DataError if no foreground remains."""
    steps, stored = settings.preprocessing, [case.stored for case in cases if case.stored]
    if cut := [case for case in stored if case.cut_pixels]:
        hint = f"--crop {_find_min_crop(cases, steps.spacing)} keeps all foreground."
        if all(case.cut_pixels == case.foreground_pixels for case in stored):
            raise DataError(f"--crop {steps.crop} cuts off every foreground pixel. {hint}")
        cut.sort(key=lambda case: -case.cut_pixels / case.foreground_pixels)
        examples = [f"{c.id} ({c.cut_pixels:,} of {c.foreground_pixels:,})" for c in cut]
        summary = " ".join(describe_cut_foreground(stored))
        diagnostics.notes.append(f"{summary} Cases: {format_list(examples)}. {hint}")
    elif stored and not steps.resizes_each:
        diagnostics.notes += _describe_padding(cases, stored, settings)


def _describe_padding(
    cases: Sequence[CaseStats], stored: Sequence[Case], settings: PackSettings
) -> list[str]:
    steps = settings.preprocessing
    unsized = Preprocessing(spacing=steps.spacing, crop=steps.crop)
    shapes = [
        cropped
        for case in stored
        for shape in case.source_shapes or [case.original_shape]
        for cropped in [unsized.compute_window(shape, case.pixel_mm)[1]]
        for _ in range(1 if case.source_shapes else case.slices)
    ]
    height, width = (steps.crop or max(sides) for sides in zip(*shapes, strict=True))
    padding = 1 - fmean(map(math.prod, shapes)) / (height * width)
    if padding <= _MAX_PADDING_FRACTION:
        return []
    hints = [f"{padding:.0%} of the {height}x{width} canvas is padding, which slows training."]
    typical_side = median_high(map(min, shapes))
    crop = max(_find_min_crop(cases, steps.spacing), typical_side, _MIN_ADVISED_CROP)
    if crop**2 < height * width:
        hints.append(f"--crop {crop} keeps all foreground.")
    options = settings.options
    if len(set(shapes)) > 1 and not (options.spacing or options.crop or options.resize):
        hints.append(
            "If the images show one field of view at different resolutions, pass "
            f"--size {steps.size or median_high(map(max, shapes))} --resize each."
        )
    return [" ".join(hints)]


def _find_min_crop(cases: Sequence[CaseStats], spacing: float | None) -> int:
    """The smallest crop that keeps the foreground of every case."""
    return 1 + bisect_left(range(1, MAX_SIDE), True, key=partial(_keeps_foreground, cases, spacing))


def _keeps_foreground(cases: Sequence[CaseStats], spacing: float | None, crop: int) -> bool:
    cropping = Preprocessing(spacing=spacing, crop=crop)
    for case in cases:
        if box := case.foreground_box:
            kept, _ = cropping.compute_window(case.files.shape[1:], case.files.origin.pixel_mm)
            if kept.intersect(box) != box:
                return False
    return True
