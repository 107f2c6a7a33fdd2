"""The statistics of masks, and the checks of label values that need them all."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.labels import COLOUR_OFFSET, format_label, quote_label
from normsweep.datasets.importing.options import ImportOptions, PackSettings
from normsweep.datasets.importing.overlaps import Overlap, report_overlaps
from normsweep.utils.text import format_list

MAX_SMALL_LABEL = 32  # masks with no higher label are never treated as blurred
BINARY_LABELS = {1, 255, 65535}


@dataclass(frozen=True)
class MaskStats:
    """Of one mask file, before `--label` is applied."""

    path: str
    pixel_counts: dict[int, int]  # of each label but the background and the ignored one
    interior_counts: dict[int, int]  # pixels whose lower and right neighbours have their label
    palette: dict[int, int]  # the colour of each value, if the values are palette indices
    size: int = 0  # in pixels
    void_label: int | None = None  # the value of PASCAL VOC's void pixels, if it has any
    has_background_plane: bool | None = None  # None unless it has several planes
    enclosing_label: int | None = None  # covers most of the mask and of its border
    overlap: Overlap | None = None


def is_palette_reordered(palette: dict[int, int]) -> bool:
    """Then an optimiser chose the indices, and only the colours are labels."""
    return 0 in palette.values() and palette.get(0) != 0


def find_blur_labels(masks: Sequence[MaskStats], settings: PackSettings) -> set[int]:
    """Labels that only ever form thin fringes, as those that interpolation leaves on edges do."""
    pixels = _sum_counts(mask.pixel_counts for mask in masks)
    interior = _sum_counts(mask.interior_counts for mask in masks)
    named_labels = settings.options.kept_labels | settings.named_labels
    max_count = max(pixels.values(), default=0)
    return {
        label
        for label, count in pixels.items()
        if interior[label] < 0.2 * count and count < 0.5 * max_count and label not in named_labels
    }


def format_blur_error(max_label: float, *, is_jpeg: bool = False) -> str:
    max_label = 255 if max_label >= COLOUR_OFFSET or 128 < max_label < 255 else max_label
    half = (max_label + 1) // 2 if max_label > 2 else 0.5 if max_label >= 0.5 else max_label / 2
    message = (
        "These masks are blurred, as by resizing or JPEG. Export them again, with nearest-"
        "neighbour resizing and as PNG"
    )
    if is_jpeg and max_label <= MAX_SMALL_LABEL:
        return f"{message}: JPEG does not preserve labels this small."
    message += f"; or, for one class, pass --threshold {half:g}."
    if is_jpeg:
        return message
    return f"{message} If their thin labels are true classes, name every class with --label."


def check_labels(
    masks: Sequence[MaskStats], settings: PackSettings, diagnostics: ImportDiagnostics
) -> None:
    options = settings.options
    labels = sorted({label for mask in masks for label in mask.pixel_counts})
    if len(blur_labels := find_blur_labels(masks, settings)) > 1:
        for mask in (mask for mask in masks if blur_labels & mask.pixel_counts.keys()):
            diagnostics.add_error(format_blur_error(labels[-1]), mask.path)
    report_overlaps([(m.path, m.overlap) for m in masks if m.overlap], settings, diagnostics)
    examples = {mask.has_background_plane: mask.path for mask in masks}
    if True in examples and False in examples:
        diagnostics.add_error(
            "Some masks are one-hot with every pixel set and others are not, so plane 0 may or may "
            "not be the background. Save one label for each pixel.",
            f"{examples[True]} is, {examples[False]} is not",
        )
    if diagnostics.errors:
        return  # a missing label may be in a rejected file
    in_files = sorted(map(options.swap_background, labels))
    actual = format_list(list(map(format_label, in_files)), 20) or "only background"
    for name in map(format_label, sorted(set(options.label) - set(in_files))):
        diagnostics.add_exception(f"--label {name} is in no mask. They hold {actual}.")
    if not labels:
        message = "Every mask is empty. Check --masks, --mask-key and --threshold."
        diagnostics.add_error(message, format_list([mask.path for mask in masks]))
        return
    _check_background(masks, options, diagnostics)
    if not (options.label or options.threshold):
        _check_unknown_labels(masks, in_files, settings, diagnostics)


def _sum_counts(counts: Iterable[dict[int, int]]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for mask_counts in counts:
        totals.update(mask_counts)
    return totals


def _check_background(
    masks: Sequence[MaskStats], options: ImportOptions, diagnostics: ImportDiagnostics
) -> None:
    """Finds inverted masks whose object touches the border, which one file alone cannot show."""
    totals = _sum_counts(mask.pixel_counts for mask in masks)
    kept = options.kept_labels or totals.keys()
    label = max(kept, key=totals.__getitem__)
    suspects = [mask for mask in masks if mask.enclosing_label == label]
    if sum(totals[each] for each in kept) == sum(mask.size for mask in masks):
        problem, suspects = "No mask has background (0)", list(masks)
    elif 2 * len(suspects) > sum(bool(mask.pixel_counts) for mask in masks):
        problem = "One label covers much of the border of these masks"
    else:
        return
    if label in options.large_label:
        return
    name = quote_label(label)
    if options.background and label == options.background:
        hint = "If 0 is the background, remove --background"
    else:
        hint = f"If {name} is the background, pass --background {name}"
    message = f"{problem}. {hint}; if it is a class, --large-label {name}."
    for mask in suspects:
        diagnostics.add_error(message, mask.path)


def _check_unknown_labels(
    masks: Sequence[MaskStats],
    labels: Sequence[int],
    settings: PackSettings,
    diagnostics: ImportDiagnostics,
) -> None:
    """Reject a value that may not be a class. `labels` are the sorted foreground values."""
    *others, highest = labels
    if declared := settings.declared.labels:
        spellings = BINARY_LABELS - settings.declared.void_labels
        is_respelled = len(declared) == 1 and not others and highest in spellings
        unknown = [] if is_respelled else [label for label in labels if label not in declared]
        declared_text = format_list(list(map(str, sorted(declared))), 20)
        reason = f"dataset.json declares only {declared_text} as classes"
    else:
        is_outlier = bool(others) and others[-1] <= max(MAX_SMALL_LABEL, 2 * len(others)) < highest
        is_void = is_outlier and highest in BINARY_LABELS - settings.named_labels
        unknown = [highest] if is_void else []
        reason = "many data sets use it for unlabelled pixels"
    names = format_list(list(map(quote_label, unknown)), 20)
    if len(unknown) == 1 and settings.options.ignore_label is None:  # only one can be ignored
        hint = f"If it marks unlabelled pixels, pass --ignore-label {names}; otherwise list"
    else:
        hint = "List"
    noun = "label" if len(unknown) == 1 else "labels"
    all_classes = " ".join(f"--label {quote_label(label)}" for label in labels)
    message = f"These masks hold the {noun} {names}, and {reason}. {hint} the classes to keep: "
    swapped = set(map(settings.options.swap_background, unknown))
    for mask in (mask for mask in masks if swapped & mask.pixel_counts.keys()):
        diagnostics.add_error(message + all_classes, mask.path)
