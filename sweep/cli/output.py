"""Tables on standard output, and their notes on standard error."""

import os
import sys
from collections.abc import Callable

import pandas as pd
import typer
from rich.console import Console

from normsweep.reporting.tables import markup, serialization, terminal
from normsweep.reporting.tables.text_table import TextTable
from normsweep.utils.text import escape_text

_SIGPIPE_EXIT_CODE = 141


def print_table(
    table: pd.DataFrame, format: str, build_tables: Callable[[pd.DataFrame], list[TextTable]]
) -> None:
    """CSV and JSON contain all of `table`; the other formats render `build_tables(table)`."""
    notes, width = table.attrs.get("notes", ()), Console().width if sys.stdout.isatty() else None
    formatters: dict[str, Callable[[], str]] = {
        "csv": lambda: serialization.to_csv(table),
        "json": lambda: serialization.to_json(table),
        "table": lambda: terminal.to_text(build_tables(table), width),
        "markdown": lambda: markup.to_markdown(build_tables(table), notes),
        "latex": lambda: markup.to_latex(build_tables(table), notes),
    }
    try:
        print(formatters[format](), end="", flush=True)
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_SIGPIPE_EXIT_CODE) from None
    for note in notes:
        print(escape_text(note), file=sys.stderr)
