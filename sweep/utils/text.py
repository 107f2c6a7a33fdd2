"""Formatting helpers for messages."""

import difflib
from collections.abc import Iterable, Sequence
from datetime import timedelta


def escape_text(text: str) -> str:
    """Escape control characters, which would act on a terminal or break a row."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Sequence[str], limit: int = 3) -> str:
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def find_closest(name: str, candidates: Iterable[str]) -> str:
    """The most similar candidate, with no similarity threshold; empty if there are none."""
    return "".join(difflib.get_close_matches(name, candidates, 1, 0))


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def get_first_line(error: BaseException) -> str:
    """A library's error, to quote inside one of our messages."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
