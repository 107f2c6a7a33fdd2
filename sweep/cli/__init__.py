"""The command line: a thin layer over the API. Commands import their dependencies lazily."""

import atexit
import gc
import logging
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from normsweep.cli import cluster, data, kohonen, model, results, sweeps
from normsweep.models.errors import ModelError
from normsweep.utils.errors import DataError, SweepError, TrialsFailed

_GC_THRESHOLD = 100_000  # allocations between collections

app = typer.Typer(
    help="Find the best normalization, batch size and learning rate for a U-Net on your scans.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": sweeps.handle_demo,
    "import": data.handle_import,
    "inspect": data.handle_inspect,
    "name-classes": data.handle_name_classes,
    "init": sweeps.handle_init,
    "plan": sweeps.handle_plan,
    "run": sweeps.handle_run,
    "stop": cluster.handle_stop,
    "clean": cluster.handle_clean,
    "trials": results.handle_trials,
    "rank": results.handle_rank,
    "report": results.handle_report,
    "export": model.handle_export,
    "predict": model.handle_predict,
    "evaluate": model.handle_evaluate,
    "score": results.handle_score,
    "kohonen": kohonen.handle_kohonen,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


@app.callback(invoke_without_command=True)
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(metadata.version("normsweep"))
        raise typer.Exit


def _exit_on_signal(number: int, _frame: object) -> None:
    """Exit through `finally` blocks, which remove temporary files and end child processes."""
    sys.exit(128 + number)


def main() -> None:
    # Traversing torch's objects takes a quarter of a short command, during imports and at exit.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    log = logging.getLogger("normsweep")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _exit_on_signal)
    try:
        app()
    except (DataError, ModelError, SweepError, OSError, TrialsFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, TrialsFailed) else 2)
