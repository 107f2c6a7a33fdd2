"""Finding the classes of `callbacks`, without importing Ray for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from normsweep.config.loader import load_module
from normsweep.tuning.protocol import INVALID_CALLBACK
from normsweep.utils.errors import SweepError


def load_callback_class(name: str, sources: dict[str, str]) -> Any:
    """`name` is "module:class", in `sources` or in an installed module."""
    module_name, _, class_name = name.partition(":")
    with translate_callback_errors(name):
        source = sources.get(module_name)
        module = load_module(module_name, source) if source else import_module(module_name)
        if not hasattr(module, class_name):  # Python's message has `load_module`'s internal name
            raise AttributeError(f"{module_name} has no attribute {class_name!r}")
        return getattr(module, class_name)


@contextmanager
def translate_callback_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # custom code can raise any type
        raise SweepError(
            f"{INVALID_CALLBACK} {name} ({type(error).__name__}: {error}). It must be a "
            "class without required arguments, beside the sweep file or in an installed module."
        ) from error
