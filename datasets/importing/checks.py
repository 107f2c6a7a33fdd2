"""The checks that need every case to have been read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from normsweep.datasets.importing.canvas import check_canvas
from normsweep.datasets.importing.case_loader import CaseStats
from normsweep.datasets.importing.cases import check_ids
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.label_checks import (
    BINARY_LABELS,
    check_labels,
    is_palette_reordered,
)
from normsweep.datasets.importing.labels import format_label
from normsweep.datasets.importing.options import PackSettings
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.intensity_scale import describe_scale_outliers
from normsweep.utils.errors import DataError

_SCALE_ERROR = (
    "These scans have another intensity scale than the rest of this CT data set. Convert all to "
    "Hounsfield units, --exclude their subjects, or pass --no-hounsfield to scale each case "
    "separately."
)


def revise_settings(
    cases: Sequence[CaseStats], settings: PackSettings
) -> tuple[PackSettings, str] | None:
    """If the files encode one thing in several ways: the settings to read them again, and why."""
    if settings.channels is None and {n for case in cases for n in case.channels} == {1, 3}:
        return replace(settings, channels=3), "Grey images among colour ones are stored as colour."
    if settings.channels is None and {n for case in cases for n in case.channels} == {3, 4}:
        return replace(settings, channels=4), "The fourth channel is data in every image."
    masks = [mask for case in cases for mask in case.masks]
    entries = {entry for mask in masks for entry in mask.palette.items()}
    palette = dict(entries)
    coloured = {label for mask in masks if not mask.palette for label in mask.pixel_counts}
    shared_colours = (coloured - palette.keys()) & set(palette.values())
    if len(palette) < len(entries) or is_palette_reordered(palette) or shared_colours:
        reason = "Palette masks are read by colour, since their indices are not labels."
        return replace(settings, by_colour=True), reason
    void_labels = {mask.void_label for mask in masks if mask.void_label}
    if void_labels and settings.options.ignore_label is None:
        options = settings.options.model_copy(update={"ignore_label": min(void_labels)})
        reason = f"Label {format_label(min(void_labels))} is PASCAL VOC's void, and is ignored."
        return replace(settings, options=options), reason
    labels = {label for mask in masks for label in mask.pixel_counts}
    if (
        len(labels) > 1
        and labels <= BINARY_LABELS - settings.declared.void_labels
        and len(labels & settings.named_labels) <= 1
        and all(len(mask.pixel_counts) <= 1 for mask in masks)
        and not (settings.options.label or settings.options.background)
    ):
        options = settings.options.model_copy(update={"threshold": 0.5})
        spellings = " and ".join(f"0/{label}" for label in sorted(labels))
        reason = f"Masks saved as {spellings} are one class. (To keep two, name both with --label.)"
        return replace(settings, options=options), reason
    return None


def check_cases(
    cases: Sequence[CaseStats], settings: PackSettings, diagnostics: ImportDiagnostics
) -> None:
    """Raise DataError with every error of the import."""
    for case in cases:
        diagnostics.merge_errors(case.diagnostics)
    check_labels([mask for case in cases for mask in case.masks], settings, diagnostics)
    pairs = [pair for case in cases for pair in case.files.pairs]
    check_ids("--mask-axes", settings.options.axis_maps.keys() - {"*"}, pairs, diagnostics)
    _check_duplicates(cases, diagnostics)
    channels = {n: pair for case in cases for n, pair in case.channels.items()}
    requested = settings.options.channels
    message = "The images differ in their number of channels. Save all with the same count."
    if requested:
        message = f"--channels {requested} is not the channel count of these images. Correct it."
    elif channels.keys() == {3, 4}:
        message += " If the fourth is transparency, pass --channels 3."
    if len(channels) > 1 or (requested and channels.keys() - {requested}):
        for count, pair in channels.items():
            diagnostics.add_error(message, f"{pair.image.path} has {count}")
    diagnostics.raise_errors()
    if not any(case.stored for case in cases):
        raise DataError(f"No frame is labelled in {pairs[0].image.path} or any other scan.")
    diagnostics.skipped["time point without labels"] += (
        f"{case.files.pairs[0].image.name} frame {n}" for case in cases for n in case.skipped_frames
    )
    check_canvas(cases, settings, diagnostics)


def resolve_hounsfield(
    cases: Sequence[CaseStats], settings: PackSettings, diagnostics: ImportDiagnostics
) -> bool:
    """Whether this is CT in Hounsfield units. Raises DataError if only some of it is."""
    is_ct, has_air = settings.options.hounsfield, False
    if is_ct is None and 1 in cases[0].channels:
        tags = [pair.tags for case in cases for pair in case.files.pairs]
        has_air = any(case.has_air for case in cases)
        if all(tags):
            reason, is_ct = "the DICOM headers", all(each and each.is_hounsfield for each in tags)
        elif settings.declared.is_ct:  # unless it was scaled since
            reason, is_ct = "dataset.json", min(case.min_intensity for case in cases) < -50
        else:
            reason, is_ct = "the air at -1000", 2 * sum(case.has_air for case in cases) > len(cases)
        if is_ct:
            note = f"This is CT in Hounsfield units, by {reason} (else: --no-hounsfield)."
            diagnostics.notes.append(note)
    # A minority in Hounsfield units suffices. Other data are scaled case by case.
    if is_ct or has_air:
        firsts = ((case.files.pairs[0], case.intensity_range) for case in cases)
        ranges = {f"{pair.image.path} (subject {pair.subject})": value for pair, value in firsts}
        for outlier in describe_scale_outliers(ranges, hounsfield=True):
            diagnostics.add_error(_SCALE_ERROR, outlier)
        diagnostics.raise_errors()
    return bool(is_ct)


def _check_duplicates(cases: Sequence[CaseStats], diagnostics: ImportDiagnostics) -> None:
    owners: dict[str, dict[str, ScanPair]] = defaultdict(dict)
    for case in cases:
        for digest, pair in case.digests.items():
            if pair.subject_source:
                owners[digest][case.files.origin.subject] = pair
    for pairs in (pairs.values() for pairs in owners.values() if len(pairs) > 1):
        diagnostics.add_error(
            "The same image is under two subjects, and would leak between folds. Remove a copy, "
            "--exclude one, or give them one subject with --subject or --manifest.",
            " = ".join(f"{pair.image.path} ({pair.subject})" for pair in pairs),
        )
