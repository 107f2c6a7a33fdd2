"""Collecting input errors, so that one pass reports each cause once."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from traceback import walk_tb

from normsweep.utils.errors import DataError
from normsweep.utils.text import escape_text

_EXAMPLE_COUNT = 3
_NUMBER = r"#[0-9a-f]{6}\b|(?<![\w-])-\d+|\d+(?:[.,]\d+)*"
# What varies between errors of one cause: quoted text, paths, shapes and numbers.
_VALUE = re.compile(
    rf"(?<!\w)'[^']*'|(?<!\S)(?:\S*/\S*|\S*\w\.[a-zA-Z]\w*)|\([\d, ]+\)|\[[\d, ]+\]|{_NUMBER}"
)


@dataclass
class ErrorGroups:
    """Messages that differ only in their values, or were raised by one statement, are one cause."""

    # Instances by message. Those under "" are complete messages.
    errors: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    untruncated: set[str] = field(default_factory=set)  # messages that list every instance
    _raise_sites: dict[str, Hashable] = field(default_factory=dict)  # by complete message

    def add_error(self, message: str, instance: object) -> None:
        self.errors[message].append(str(instance))
        if isinstance(instance, DataError) and instance.__traceback__:
            *_, (frame, line_number) = walk_tb(instance.__traceback__)
            self._raise_sites[str(instance)] = frame.f_code.co_filename, line_number

    def merge_errors(self, other: "ErrorGroups") -> None:
        for message, instances in other.errors.items():
            self.errors[message] += instances
        self.untruncated |= other.untruncated
        self._raise_sites |= other._raise_sites

    def raise_errors(self) -> None:
        groups: dict[Hashable, dict[tuple[str, str], None]] = defaultdict(dict)
        for message, instances in self.errors.items():
            template = message if message in self.untruncated else _remove_values(message)
            for instance in instances:
                cause = template or self._raise_sites.get(instance) or _remove_values(instance)
                groups[cause][message, instance] = None
        if lines := [line for group in groups.values() for line in self._format_group([*group])]:
            raise DataError("\n".join(map(escape_text, lines)))

    def _format_group(self, entries: Sequence[tuple[str, str]]) -> list[str]:
        heading, first = entries[0]
        examples = entries if heading in self.untruncated else _select_examples(entries)
        if heading:
            details = [f"{each}{_format_difference(text, heading)}" for text, each in examples]
        else:
            heading, details = first, [_remove_hint(each, first) for _, each in examples[1:]]
        if excess := len(entries) - len(examples):
            details.append(f"and {excess:,} more ({len(entries):,} in all)")
        return [heading, *(f"  {detail}" for detail in details)]


def _remove_values(text: str) -> str:
    return _VALUE.sub("\0", text)


def _select_examples(entries: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """The first of each variant of the message comes before the second of any."""
    counts: dict[str, int] = defaultdict(int)
    ranks = {}
    for message, instance in entries:
        variant = message or _remove_values(instance)
        ranks[message, instance] = counts[variant]
        counts[variant] += 1
    return sorted(ranks, key=ranks.__getitem__)[:_EXAMPLE_COUNT]


def _format_difference(message: str, heading: str) -> str:
    pairs = dict.fromkeys(zip(_VALUE.findall(message), _VALUE.findall(heading), strict=True))
    changes = [f"{value} instead of {shown}" for value, shown in pairs if value != shown]
    return f" ({', '.join(changes)})" if changes else ""


def _remove_hint(message: str, heading: str) -> str:
    """`message` without the last sentences that `heading` has too."""
    sentences, shown = message.split(". "), heading.split(". ")
    while sentences[1:] and shown and sentences[-1] == shown.pop():
        sentences.pop()
    return ". ".join(sentences).removesuffix(".")
