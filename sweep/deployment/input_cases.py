"""Finding the scans to predict, and checking that they form cases like the training scans."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from normsweep.datasets.importing.cases import CaseFiles, group_cases, split_by_shape
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, format_skipped_files
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.slice_axis import get_directions
from normsweep.datasets.importing.unlabelled_images import find_images
from normsweep.datasets.orientation import find_thick_axis, get_axis_codes, is_near_plane
from normsweep.deployment.model_card import ModelCard
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

_NO_SUBJECT = (
    "The model processes a subject's slices together, and the subjects of these files cannot be "
    "inferred. Specify them as on import, with --subject REGEX or --manifest. For the slices of "
    "one subject, pass any text that all their paths contain, as in --subject ann."
)
_NO_SPACING = "The model resamples, and these scans have no spacing. Specify it with --manifest."
_AXIS_ORDER_MISMATCH = (
    "The format of these volumes has another axis order than that of the training volumes. "
    "Specify the slice axis with --axis."
)
_MIXED_ORIENTATIONS = (
    "These scans differ in orientation, and the model does not record that of its training scans. "
    "Specify it with --orientation, as in --orientation LPS."
)
_MIN_AXIS_COSINE = 0.25  # a transposition gives 0 and a flip -1; oblique series stay above it


@contextmanager
def open_input_cases(
    card: ModelCard,
    source: Path,
    options: ImportOptions,
    temporary_directory: Path,
    diagnostics: ImportDiagnostics,
) -> Iterator[list[CaseFiles]]:
    """`options` override the import options that the model records."""
    patterns = {"images": options.images, "subject": options.subject}
    overrides = {key: pattern.pattern or None for key, pattern in patterns.items() if pattern}
    overrides |= {"image_key": options.image_key} if options.image_key else {}
    inputs, reading = card.inputs, card.inputs.reading.model_copy(update=overrides)
    axis = inputs.slice_axis if options.axis is None else options.axis
    with ExitStack() as stack:
        try:
            arguments = source, reading, axis, diagnostics, temporary_directory, options.manifest
            images = find_images(*arguments, planes=inputs.planes, requested_axis=options.axis)
            cases = stack.enter_context(images)
        except DataError as error:
            lines = [str(error), *format_skipped_files(diagnostics.skipped)]
            raise DataError("\n".join(lines)) from error
        is_explicit = bool(options.subject or options.manifest)
        if inputs.most_slices == 1 and not is_explicit:
            # Every training case was one slice, so directories must not join these into stacks.
            pairs = [pair for case in cases for pair in case.pairs]
            for pair in pairs:
                pair.case = pair.image.name
            cases = group_cases(pairs, cases[0].slice_axis, diagnostics, keep_names=True)
        elif card.depends_on_grouping:
            # Names are unreliable if the import needed a manifest, or for a single file.
            is_ambiguous = (inputs.reading.manifest or source.is_file()) and not is_explicit
            _check_grouping(cases, is_ambiguous, diagnostics)
        if inputs.preprocessing.resizes_each:
            cases = split_by_shape(cases)
        for case in cases:
            pair, scan = case.pairs[0], case.pairs[0].image
            if inputs.preprocessing.spacing and not case.origin.pixel_mm:
                diagnostics.add_error(_NO_SPACING, scan.path)
            with diagnostics.collect_errors():
                if not pair.pixel_mm:  # a manifest's spacing is authoritative
                    inputs.check_spacing(case.origin, case.shape[1:], scan.path)
                inputs.locate_input(case.shape[1:], case.origin.pixel_mm, scan.path)
            is_oriented = scan.header.is_2d or pair.axis_map is not None
            if options.axis is None and scan.header.axes and not is_oriented:
                if axis is None:
                    diagnostics.notes.append(f"Volumes are sliced along axis {case.slice_axis}.")
                elif (scan.header.axes == "xyz") != inputs.axis_is_xyz:
                    diagnostics.add_error(_AXIS_ORDER_MISMATCH, scan.path)
        if not inputs.planes:
            _check_one_orientation(cases, diagnostics)
        diagnostics.raise_errors()
        yield cases


def _check_one_orientation(cases: Sequence[CaseFiles], diagnostics: ImportDiagnostics) -> None:
    """Of two scans that are flipped or transposed relative to each other, one would be wrong."""
    reference = None
    for case in cases:
        for pair in case.pairs:
            header, axis_map = pair.image.header, pair.get_axis_map(case.slice_axis)
            if not (header.axes and (directions := get_directions(pair.image))):
                continue
            plane = axis_map.map_directions(directions)
            label = f"{pair.image.path} is {get_axis_codes(directions)}"
            reference_plane, reference_label = reference = reference or (plane, label)
            is_fixed = header.is_2d or find_thick_axis(header.spacing) == axis_map.order[0]
            if is_fixed and not is_near_plane(plane[0], [reference_plane]):
                continue  # acquired in another plane, which no reorientation changes
            if np.inner(plane, reference_plane).diagonal()[1:].min() < _MIN_AXIS_COSINE:
                diagnostics.add_error(_MIXED_ORIENTATIONS, reference_label)
                diagnostics.add_error(_MIXED_ORIENTATIONS, label)


def _check_grouping(
    cases: Sequence[CaseFiles], is_ambiguous: bool, diagnostics: ImportDiagnostics
) -> None:
    stacks = [case for case in cases if case.pairs[0].is_2d]
    for case in stacks:
        if is_ambiguous or not case.pairs[0].subject_source:
            diagnostics.add_error(_NO_SUBJECT, case.pairs[0].image.path)
    if stacks:
        diagnostics.notes.append(
            f"By {stacks[0].pairs[0].subject_source}, the 2D files make "
            f"{format_count(len(stacks), 'case')}: {format_list([case.name for case in stacks])}."
        )
