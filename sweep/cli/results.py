"""The commands that read a sweep directory, and `score`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import normsweep
from normsweep.cli.options import create_option
from normsweep.utils.errors import SweepError

Directories = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Sweep directories.")]
_FORMAT_OPTION = typer.Option(help="The output format.")


def handle_trials(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The sweep directory.")],
    format: Annotated[Literal["table", "csv", "json"], _FORMAT_OPTION] = "table",
) -> None:
    """List a sweep's trials, also while it runs.

    Example: normsweep trials runs/lv --format csv
    """
    from normsweep.cli.output import print_table
    from normsweep.reporting.tables.result_tables import build_trials_tables

    print_table(normsweep.trials(directory), format, build_trials_tables)


def handle_rank(
    directories: Directories,
    format: Annotated[
        Literal["table", "csv", "json", "markdown", "latex"], _FORMAT_OPTION
    ] = "table",
    by: Annotated[
        Literal["dsc", "iou", "hd95", "surface_dice"], typer.Option(help="The metric to order by.")
    ] = "dsc",
    paper: Annotated[
        bool, typer.Option("--paper", help="Print the published study's tables instead.")
    ] = False,
    joint: Annotated[
        bool | None,
        typer.Option(help="Rank all sweeps together. By default, if store and folds are equal."),
    ] = None,
    on: Annotated[
        str | None, typer.Option(metavar="NAME", help="Rank on this one of the `test_stores`.")
    ] = None,
) -> None:
    """Rank the configurations, with intervals and verdicts.

    Example: normsweep rank runs/lv --format latex
    """
    from normsweep.cli.output import print_table
    from normsweep.reporting.tables.paper import build_paper_tables
    from normsweep.reporting.tables.result_tables import build_ranking_tables
    from normsweep.reporting.tables.sweep_names import shorten_sweep_paths

    if not paper:
        table = normsweep.rank(*directories, by=by, joint=joint, on=on)
    elif on is not None:
        raise SweepError(f"--paper has no tables for --on {on}. Omit one of the two options.")
    elif joint:
        raise SweepError(
            "--paper prints no verdicts, so --joint has no effect. Omit one of the two."
        )
    elif by == "dsc":
        table = normsweep.paper_tables(*directories)
    else:
        raise SweepError(f"--paper requires --by dsc, got --by {by}. Omit one of the two options.")
    if format in ("markdown", "latex"):
        table = shorten_sweep_paths(table, directories)
    print_table(table, format, build_paper_tables if paper else build_ranking_tables)


def handle_score(
    masks: Annotated[Path, typer.Argument(help="Predicted masks: a directory, file or archive.")],
    store: Annotated[Path, typer.Argument(help="The store that holds their truth.")],
    against: Annotated[
        Path | None, create_option("SWEEP", "Compare with the leader of this sweep directory.")
    ] = None,
    format: Annotated[
        Literal["table", "csv", "json", "markdown", "latex"], _FORMAT_OPTION
    ] = "table",
    missing: Annotated[
        Literal["error", "skip", "empty"], typer.Option(help="For a case without a mask.")
    ] = "error",
    skip_extra: Annotated[
        bool, typer.Option("--skip-extra", help="Leave out masks that match no case.")
    ] = False,
    map_label: Annotated[
        list[str] | None, create_option("FROM=TO", "The store's value or name for a mask value.")
    ] = None,
    threshold: Annotated[
        float | None, create_option("VALUE", "Make one class of all mask values from this one up.")
    ] = None,
    mask_key: Annotated[str | None, create_option("KEY", "The mask in HDF5 and NPZ files.")] = None,
    mask_axes: Annotated[
        list[str] | None,
        create_option("CASE=AXES", "Its mask's axes in image order, as in p1=z,-y,x."),
    ] = None,
    trust_grid: Annotated[
        list[str] | None,
        create_option("CASE", "Accept its mask's position and axes; '*' for all."),
    ] = None,
) -> None:
    """Score another tool's predicted masks, and compare them with a sweep's leader.

    Example: normsweep score nnunet-masks lv.h5 --against runs/lv
    """
    arguments = {n: value for n, value in locals().items() if value is not None and n != "format"}
    from normsweep.cli.output import print_table
    from normsweep.deployment.evaluation_tables import build_evaluation_tables

    print_table(normsweep.score(**arguments), format, build_evaluation_tables)


def handle_report(directories: Directories) -> None:
    """Write DIR/report.html, report.json and figures/.

    Example: normsweep report runs/lv
    """
    for page in normsweep.report(*directories):
        print(page)
