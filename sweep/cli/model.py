"""The commands that write and use a model file."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import normsweep
from normsweep.cli import options
from normsweep.cli.options import create_option
from normsweep.utils.text import escape_text

ModelArgument = Annotated[
    Path, Argument(metavar="MODEL", help="A file written by `normsweep export`.")
]
CpusOption = Annotated[int | None, create_option("N", "Use at most this many CPUs.")]
GpusOption = Annotated[
    int | None, create_option("N", "0 disables the GPU. Default: 1 if available.")
]
TrustCodeOption = Annotated[
    bool, Option("--trust-code", help="Run the custom norm or network in the file.")
]
OrientationOption = Annotated[
    str | None,
    create_option("CODE", "Of the training scans, such as LPS, if the model records none."),
]
TtaOption = Annotated[
    bool, Option("--tta", help="Average over the flips, rotations and other training transforms.")
]
CropOption = Annotated[
    bool | None, Option("--apply-crop/--no-crop", help="Default: if its import had --crop.")
]


def handle_export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A sweep, or a model to convert.")],
    model: Annotated[
        Path | None, Argument(metavar="MODEL", help="The safetensors file to write.")
    ] = None,
    rank: Annotated[
        int | None, create_option("N", "Export this row of `rank`, not the winner.")
    ] = None,
    row: Annotated[
        list[str] | None, create_option("COLUMN=VALUE,...", "Export the row with these columns.")
    ] = None,
    by: Annotated[
        Literal["dsc", "iou", "hd95", "surface_dice"], Option(help="The metric to rank by.")
    ] = "dsc",
    seed: Annotated[
        int | None, create_option("N", "The first seed to try, if not the sweep's.")
    ] = None,
    ensemble: Annotated[
        bool, Option("--ensemble", help="Write its fold networks as one model, without training.")
    ] = False,
    train_missing: Annotated[
        bool, Option("--train-missing", help="Train the folds whose weights were not kept.")
    ] = False,
    onnx: Annotated[Path | None, create_option("FILE", "Also write the model as ONNX.")] = None,
    store: Annotated[
        Path | None, create_option("FILE", "The sweep's store, if it has moved.")
    ] = None,
    cpus: CpusOption = None,
    gpus: GpusOption = None,
    trust_code: TrustCodeOption = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the files.")] = False,
) -> None:
    """Train the winner on all the sweep's subjects, and write it as a model.

    \b
    Examples:
      normsweep export runs/lv lv.safetensors
      normsweep export runs/lv folds.safetensors --ensemble
      normsweep export runs/lv gn8.safetensors --row norm=gn,groups=8,batch_size=1
      normsweep export lv.safetensors --onnx lv.onnx
    """
    arguments: dict[str, Any] = locals() | {"row": ",".join(row or [])}
    _print_paths(normsweep.export(**arguments), ["model", "onnx"] if model else ["onnx"])


def handle_predict(
    model: ModelArgument,
    source: Annotated[
        Path, Argument(metavar="SOURCE", help="A directory, file, .tar or .zip archive.")
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="A directory or, for one mask, a file.")],
    subject: options.SubjectOption = None,
    manifest: Annotated[
        Path | None, create_option("CSV", "Specifies channels, subject, case and spacing.")
    ] = None,
    images: options.ImagesOption = None,
    image_key: options.ImageKeyOption = None,
    axis: options.AxisOption = None,
    orientation: OrientationOption = None,
    apply_crop: CropOption = None,
    tta: TtaOption = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each class's probabilities.")
    ] = False,
    stl: Annotated[bool, Option("--stl", help="Also write each volume's surface.")] = False,
    dicom_seg: Annotated[
        bool, Option("--dicom-seg", help="Also write a DICOM SEG file for each DICOM series.")
    ] = False,
    cpus: CpusOption = None,
    gpus: GpusOption = None,
    trust_code: TrustCodeOption = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier masks.")] = False,
) -> None:
    """Write masks for new scans: NIfTI for volumes, PNG for 2D images.

    Scans are oriented, resampled and scaled like the training scans, and segmented whole unless
    those were imported with --crop.

    \b
    Examples:
      normsweep predict lv.safetensors new-scans masks
      normsweep predict aorta.safetensors scan.nii.gz masks --stl
    """
    _print_paths(normsweep.predict(**locals()), ["mask", "probabilities", "dicom_seg"])


def handle_evaluate(
    model: ModelArgument,
    store: Annotated[Path, Argument(metavar="STORE", help="The model's own store, or another.")],
    format: Annotated[Literal["table", "csv", "json"], Option(help="Output format.")] = "table",
    skip_seen: Annotated[bool, Option("--skip-seen", help="Skip the training subjects.")] = False,
    unrelated_ids: Annotated[
        bool, Option("--unrelated-ids", help="Training ids denote other people here.")
    ] = False,
    orientation: OrientationOption = None,
    apply_crop: CropOption = None,
    tta: TtaOption = False,
    cpus: CpusOption = None,
    gpus: GpusOption = None,
    trust_code: TrustCodeOption = False,
) -> None:
    """Score a model on subjects that it has not seen: its holdout, or another store.

    \b
    Example:
      normsweep evaluate lv.safetensors lv.h5 --format csv
    """
    arguments = {name: value for name, value in locals().items() if name != "format"}
    from normsweep.cli.output import print_table
    from normsweep.deployment.evaluation_tables import build_evaluation_tables

    print_table(normsweep.evaluate(**arguments), format, build_evaluation_tables)


def _print_paths(table: Any, columns: list[str]) -> None:
    for note in table.attrs["notes"]:
        print(escape_text(note), file=sys.stderr)
    for row in table.to_dict("records"):
        paths = [*map(row.get, columns), *row.get("surfaces", [])]
        print(*map(escape_text, filter(None, paths)), sep="\n")
