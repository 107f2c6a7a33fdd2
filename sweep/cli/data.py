"""The `import`, `name-classes` and `inspect` commands."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import normsweep
from normsweep.cli.options import (
    AxisOption,
    ImageKeyOption,
    ImagesOption,
    SubjectOption,
    create_option,
)
from normsweep.datasets.importing.diagnostics import format_skipped_files
from normsweep.utils.text import escape_text, format_count

if TYPE_CHECKING:
    from normsweep.datasets.importing.pipeline import ImportResult


def handle_import(
    source: Annotated[Path, typer.Argument(help="A directory, a file, or a .tar or .zip archive.")],
    store: Annotated[Path, typer.Argument(help="The HDF5 file to write.")],
    masks: Annotated[
        Path | None,
        create_option("DIR|PATTERN", "The mask directory, or as in {subject}/{label}.nii."),
    ] = None,
    images: ImagesOption = None,
    subject: SubjectOption = None,
    manifest: Annotated[
        Path | None,
        create_option("CSV", "Gives each image's mask, subject, case, fold, split or spacing."),
    ] = None,
    exclude: Annotated[list[str] | None, create_option("ID", "Exclude a subject or case.")] = None,
    image_key: ImageKeyOption = None,
    mask_key: Annotated[str | None, create_option("KEY", "The mask in HDF5 and NPZ files.")] = None,
    contour: Annotated[str, create_option("inner|outer", "Which contours to fill.")] = "inner",
    label: Annotated[
        list[str] | None, create_option("N", "Keep this mask value; the rest becomes background.")
    ] = None,
    ignore_label: Annotated[
        str | None, create_option("N", "The value of unlabelled pixels.")
    ] = None,
    background: Annotated[str, create_option("N", "The value of the background, if not 0.")] = "0",
    large_label: Annotated[
        list[str] | None, create_option("N", "Accept that this label covers nearly all of a mask.")
    ] = None,
    threshold: Annotated[
        float | None, create_option("VALUE", "Make one class of all mask values from this one up.")
    ] = None,
    segment: Annotated[
        list[str] | None,
        create_option("NAME[=N]", "Keep this segment, or give it this mask value."),
    ] = None,
    priority: Annotated[
        list[str] | None,
        create_option("NAME", "In an overlap, the first wins; '*': the smaller."),
    ] = None,
    empty: Annotated[
        str | None,
        create_option("skip|keep", "Skip empty time points and annotations, or train on them."),
    ] = None,
    class_name: Annotated[
        list[str] | None, create_option("N=NAME", "The name of the class with this mask value.")
    ] = None,
    trust_grid: Annotated[
        list[str] | None,
        create_option("CASE", "Ignore its mask's origin and spacing; '*' for all."),
    ] = None,
    mask_axes: Annotated[
        list[str] | None,
        create_option("CASE=AXES", "Its mask's axes in image order, as in p1=z,-y,x."),
    ] = None,
    channel_axis: Annotated[
        str | None,
        create_option("first|last", "The axis of array masks that holds planes or colours."),
    ] = None,
    channels: Annotated[
        int | None,
        create_option("N", "The images' channel count: of RGBA, 3 drops alpha and 4 keeps it."),
    ] = None,
    axis: AxisOption = None,
    spacing: Annotated[float | None, create_option("MM", "Resample to this pixel size.")] = None,
    crop: Annotated[int | None, create_option("N", "Then centre-crop or pad to N x N.")] = None,
    size: Annotated[int | None, create_option("N", "Then resize to N x N.")] = None,
    resize: Annotated[
        str | None,
        create_option("common|each", "Scale all images by one factor, or fit each to --size."),
    ] = None,
    hounsfield: Annotated[
        bool | None, typer.Option(help="Whether this is CT in Hounsfield units.")
    ] = None,
    keep_names: Annotated[
        bool, typer.Option("--keep-names", help="Keep names that also occur in DICOM headers.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace STORE.")] = False,
) -> None:
    """Read scans and their masks into a store.

    Reads PNG, TIFF, BMP, JPEG, NIfTI, Analyze, NRRD, MetaImage, DICOM, HDF5 and NumPy files.
    Options are needed only for ambiguous input. Those for an ID, a CASE or a label can be repeated.

    \b
    Examples:
      normsweep import Task02_Heart.tar heart.h5
      normsweep import images lv.h5 --masks labels --subject '(SC-.*)-IM-' --crop 128
      normsweep import scans organs.h5 --images '{subject}/ct.nii' --masks '{subject}/{label}.nii'
    """
    arguments = {name: value for name, value in locals().items() if value is not None}
    # When NumPy loads, OpenBLAS starts a spinning thread for each core, whatever the CPU quota.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from normsweep.utils.progress_bar import ProgressBar

    with ProgressBar("Importing", quiet=not sys.stderr.isatty()) as bar:
        result = normsweep.import_store(
            **arguments, progress=lambda done, total: bar.set_count(done, total, "slices")
        )
    _print_lines(*_format_import_summary(result))


def handle_name_classes(
    store: Annotated[Path, typer.Argument(help="A store made by `normsweep import`.")],
    names: Annotated[
        list[str], typer.Argument(metavar="N=NAME...", help="A mask value and its name.")
    ],
) -> None:
    """Name the classes of a store, for tables and figures. Its sweeps stay valid.

    \b
    Example:
      normsweep name-classes heart.h5 1='right ventricle' 2=myocardium
    """
    _print_lines(*(f"{n}={name}" for n, name in normsweep.name_classes(store, names).items()))


def handle_inspect(
    store: Annotated[Path, typer.Argument(help="A store made by `normsweep import`.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    sheet: Annotated[
        Path | None, create_option("PNG", "The contact sheet's path. Default: beside STORE.")
    ] = None,
    no_sheet: Annotated[bool, typer.Option("--no-sheet", help="Write no contact sheet.")] = False,
) -> None:
    """Count a store's slices by subject, and draw its masks on a contact sheet.

    \b
    Example:
      normsweep inspect lv.h5
    """
    sheet = None if no_sheet else sheet or store.parent / f"{store.stem}.contact.png"
    table = normsweep.inspect(store, sheet=sheet)
    totals = table.attrs
    if as_json:
        subjects = json.loads(table.to_json(orient="records"))
        print(json.dumps(totals | {"per_subject": subjects}, indent=2))
    else:
        optional = ("cut_pixels", "fold", "stratum", "holdout")
        unused = [name for name in optional if not table[name].dropna().any()]
        visible = table.drop(columns=unused).astype(object).fillna("")
        _print_lines(
            *visible.map(lambda cell: escape_text(str(cell))).to_string(index=False).split("\n")
        )
        counts = (format_count(totals[f"{noun}s"], noun) for noun in ("subject", "case", "slice"))
        labels = _format_labels(totals["labels"], totals["class_names"])
        synthetic = " Synthetic." if totals["synthetic"] else ""
        _print_lines(
            "",
            f"{', '.join(counts)}, {totals['foreground_pixels']:,} foreground pixels.",
            f"Canvas {totals['canvas'][0]}x{totals['canvas'][1]}, "
            f"{format_count(totals['channels'], 'channel')}, "
            f"labels {labels}.{synthetic}",
            f"Content hash {totals['content_hash']}.",
        )
    for path in totals["contact_sheets"]:
        print(f"Contact sheet: {escape_text(path)}", file=sys.stderr)


def _format_import_summary(result: "ImportResult") -> list[str]:
    from normsweep.datasets.importing.labels import format_label

    catalog = result.catalog
    height, width = catalog.canvas_shape
    names = {format_label(label): name for label, name in catalog.class_names.items()}
    return [
        f"Found {result.layout}.",
        *result.notes,
        *format_skipped_files(result.skipped),
        f"Wrote {result.store}: {format_count(len(catalog.subject_ids), 'subject')}, "
        f"{format_count(len(catalog.cases), 'case')}, "
        f"{format_count(sum(case.slices for case in catalog.cases), 'slice')} of {height}x{width}, "
        f"{format_count(catalog.channels, 'channel')}, {len(catalog.labels)} classes "
        f"(background, {_format_labels(map(format_label, catalog.labels[1:]), names)}).",
    ]


def _format_labels(labels: Iterable[str], names: Mapping[str, str]) -> str:
    return ", ".join(f"{label}={names[label]}" if label in names else label for label in labels)


def _print_lines(*lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # may be ASCII on a cluster, and names have accents
    print("\n".join(map(escape_text, lines)).encode(encoding, "backslashreplace").decode(encoding))
