"""The `kohonen` command."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import normsweep
from normsweep.utils.errors import SweepError
from normsweep.utils.text import escape_text


def handle_kohonen(
    image: Annotated[Path, Argument(help="An image of stained tissue, or a directory of them.")],
    out: Annotated[Path, Argument(help="The coloured PNG to write, or a directory.")],
    region: Annotated[
        str | None, Option(metavar="X,Y,W,H", help="Train on this rectangle; 0,0 is top left.")
    ] = None,
    pick: Annotated[bool, Option("--pick", help="Drag that rectangle with the mouse.")] = False,
    training_set: Annotated[Path | None, Option(help="Train on a saved training set.")] = None,
    network: Annotated[Path | None, Option(help="Apply a saved network; do not train.")] = None,
    features: Annotated[
        int | None,
        Option(metavar="3|6|9", help="Colour (default); plus local mean; plus local SD."),
    ] = None,
    space: Annotated[Literal["rgb", "hsi"] | None, Option(help="Default: rgb.")] = None,
    classes: Annotated[int | None, Option(help="The cluster count. Default: 3.")] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    names: Annotated[
        str | None,
        Option(metavar="A,B,C", help="Name the clusters, brightest first. A repeat merges them."),
    ] = None,
    mask: Annotated[
        Path | None, Option(help="Also write a label mask for `import`: a PNG or a directory.")
    ] = None,
    save_training_set: Annotated[Path | None, Option(help="Save the training pixels.")] = None,
    save_network: Annotated[Path | None, Option(help="Save the trained network.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Segment stained tissue without labels.

    Background is drawn blue, nuclei red and vessels green.

    \b
    Examples:
      normsweep kohonen slide.png out.png --pick --save-network stain.safetensors
      normsweep kohonen slides/ coloured/ --network stain.safetensors --mask masks/
    """
    arguments: dict[str, Any] = dict(locals())
    if region is not None:
        arguments["region"] = _parse_region(region)
    if names is not None:
        arguments["names"] = [name.strip() for name in names.split(",")]
    table = normsweep.kohonen(**arguments)
    print(table.to_string(index=False, formatters={"image": escape_text, "share": "{:.1%}".format}))


def _parse_region(text: str) -> tuple[int, ...]:
    if not re.fullmatch(",".join([r"\s*-?\d{1,9}\s*"] * 4), text):
        raise SweepError(f"--region must be four integers, as in 40,60,109,199, got {text!r}.")
    return tuple(map(int, text.split(",")))
