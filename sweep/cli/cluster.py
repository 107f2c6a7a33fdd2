"""The commands that manage a cluster."""

from pathlib import Path
from typing import Annotated

import typer

import normsweep
from normsweep.cli.sweeps import AddressOption, ClusterOption, OutOption, SweepFileArgument


def handle_stop(
    sweep_file: SweepFileArgument,
    cluster: Annotated[Path, typer.Option(metavar="FILE", help="The file passed to `ray up`.")],
    out: OutOption = None,
) -> None:
    """Stop a sweep that runs on a cluster's head, and fetch its results.

    Example: normsweep stop sweep.yaml --cluster cluster.yaml
    """
    normsweep.stop(sweep_file, out, cluster=cluster)


def handle_clean(cluster: ClusterOption = None, address: AddressOption = None) -> None:
    """Delete the copies of stores from a cluster's nodes.

    Example: normsweep clean --cluster cluster.yaml
    """
    normsweep.clean(cluster=cluster, address=address)
