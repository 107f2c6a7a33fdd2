"""`predict`: masks for new scans."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from normsweep.datasets.geometry import Window
from normsweep.datasets.importing.cases import CaseFiles
from normsweep.datasets.importing.diagnostics import (
    ImportDiagnostics,
    format_skipped_files,
)
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.readers.dicom import DicomScan
from normsweep.deployment.case_pool import open_case_pool
from normsweep.deployment.inference import ModelSegmenter
from normsweep.deployment.input_cases import open_input_cases
from normsweep.deployment.mask_writer import MaskWriter
from normsweep.deployment.model_card import ModelCard
from normsweep.deployment.model_file import read_model
from normsweep.deployment.preprocessing import preprocess_case
from normsweep.deployment.probability_file import ProbabilityFile, create_probability_file
from normsweep.resources.hardware import detect_machine
from normsweep.utils.dataframes import build_dataframe
from normsweep.utils.errors import DataError
from normsweep.utils.overwrite_check import check_outputs
from normsweep.utils.progress_bar import track_progress
from normsweep.utils.text import format_count, format_list


def predict(
    model: str | Path,
    source: str | Path,
    out: str | Path,
    *,
    subject: str | None = None,
    manifest: str | Path | None = None,
    images: str | None = None,
    image_key: str | None = None,
    axis: int | None = None,
    orientation: str | None = None,
    apply_crop: bool | None = None,
    tta: bool = False,
    probabilities: bool = False,
    stl: bool = False,
    dicom_seg: bool = False,
    cpus: int | None = None,
    gpus: int | None = None,
    trust_code: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """Write a mask for each scan in `source`.

    Args:
        model: A file written by `export`.
        source: A file, directory or archive.
        out: The output directory or, for a single mask, its path.
        subject, manifest, images, image_key, axis: As on import. They default to the model's.
        orientation: That of the training scans, such as "LPS", if the model records none.
        apply_crop: Whether to apply the model's crop. By default, if its import had `crop`.
        tta: Average over the transforms that training used.
        probabilities: Also write the probabilities of all classes, beside each mask.
        stl: Also write the surface of each class in each volume.
        dicom_seg: Also write a DICOM SEG file, with the patient's identifiers, for each series.
        trust_code: Run the custom code that the model contains.

    Returns:
        A row for each mask: `source`, `case`, `mask`, `foreground_pixels`, `touches_crop`,
        `surfaces` and, if requested, `probabilities` and `dicom_seg`. `attrs["notes"]` has the
        messages.

    Raises:
        DataError: A scan is unusable. If only its pixels are, the other masks are written first.
        ModelError: `model` is invalid or untrusted.
    """
    source, out, diagnostics = Path(source), Path(out), ImportDiagnostics()
    options = ImportOptions.from_keywords(
        subject=subject, manifest=manifest, images=images, image_key=image_key, axis=axis
    )
    exported, machine = read_model(Path(model), trust_code=trust_code), detect_machine(cpus, gpus)
    card = exported.card.apply_overrides(orientation, apply_crop)
    rows: list[dict[str, Any]] = []
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise DataError(f"out={out} must be outside source={source}: masks would be read as scans.")
    # An archive is extracted on the output's file system, which is writable and has free space.
    temporary_directory = next(filter(Path.is_dir, (out, *out.absolute().parents)))
    with open_input_cases(card, source, options, temporary_directory, diagnostics) as cases:
        writer = MaskWriter(
            card,
            cases,
            out,
            diagnostics.notes,
            stl=stl,
            probabilities=probabilities,
            dicom_seg=dicom_seg,
        )
        input_paths = {source, exported.path, *_list_input_files(cases)}
        check_outputs(writer.output_paths, input_paths, lambda _: overwrite)

        def write_mask(
            case: CaseFiles, window: Window, file: ProbabilityFile | None, mask: NDArray[np.uint8]
        ) -> None:
            with diagnostics.collect_errors():
                rows.extend(writer.write_case(case, mask, window, file))

        segmenter = ModelSegmenter(exported, machine, tta=tta)
        with open_case_pool(segmenter, machine, len(cases)) as pool:
            for case in track_progress(cases, "cases", quiet=quiet):
                with diagnostics.collect_errors(), ExitStack() as stack:
                    (image, window), file = preprocess_case(card, case), None
                    if probabilities:
                        arguments = temporary_directory, card.architecture.classes, case.shape
                        file = stack.enter_context(create_probability_file(*arguments, window))
                    callback = partial(write_mask, case, window, file)
                    geometry = window, case.shape[1:], case.origin.volume
                    pool.submit_case(callback, image, *geometry, file.values if file else None)
                    del image
                    pool.run_callbacks()
    notes = [*dict.fromkeys(diagnostics.notes), *format_skipped_files(diagnostics.skipped)]
    has_directions = any(case.pairs[0].image.header.affine is not None for case in cases)
    notes += card.get_notes({c.name: (c.origin, c.shape[0]) for c in cases}, has_directions)
    notes += _get_mask_warnings(card, rows)
    if diagnostics.errors:
        for line in [*notes, f"{format_count(len(rows), 'other mask')} written."]:
            diagnostics.add_exception(DataError(line))
        diagnostics.raise_errors()
    table = build_dataframe(rows)
    table.attrs["notes"] = notes
    return table


def _list_input_files(cases: list[CaseFiles]) -> Iterator[Path]:
    for scan in (scan for case in cases for pair in case.pairs for scan in pair.images):
        yield from (f.path for f in scan.frames) if isinstance(scan, DicomScan) else [scan.path]


def _get_mask_warnings(card: ModelCard, rows: list[dict[str, Any]]) -> list[str]:
    notes = []
    if paths := [row["mask"] for row in rows if row["touches_crop"]]:
        notes.append(
            f"The edge of the {card.inputs.preprocessing.crop}-pixel crop touches, and may "
            f"truncate, {format_count(len(paths), 'mask')}: {format_list(paths, 10)}. Centre those "
            "scans on the structure, pass --no-crop, or train with a larger --crop."
        )
    nonempty = {row["case"] for row in rows if row["foreground_pixels"]}
    if empty := list(dict.fromkeys(row["case"] for row in rows if row["case"] not in nonempty)):
        case_count = format_count(len(empty), "case")
        notes.append(f"No foreground was predicted in {case_count}: {format_list(empty, 10)}.")
    return notes
