"""Validating all of a command's output paths before it writes the first."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from normsweep.utils.error_groups import ErrorGroups

_INPUT_CONFLICT = "These output paths are inputs, or inside an input directory. Use another path."
_NAME_COLLISION = "Several results map to these output paths. Rename an input, or use other paths."
_IS_DIRECTORY = "These output paths are directories. Use another path."
_ALREADY_EXISTS = "These output paths already exist. Use another path, or pass --overwrite."


def check_outputs(
    outputs: Iterable[Path], inputs: Collection[Path], may_replace: Callable[[Path], bool]
) -> None:
    """Reject outputs that are an input, under any of its links, or inside an input directory."""
    file_ids = {_get_file_id(path) for path in inputs if path.is_file()}
    directories = [path.resolve() for path in inputs if path.is_dir()]
    errors, seen = ErrorGroups(), set()
    for path in outputs:
        resolved = path.resolve()
        key = str(resolved).casefold()  # macOS and Windows ignore case
        is_input = path.exists() and _get_file_id(path) in file_ids
        if is_input or any(map(resolved.is_relative_to, directories)):
            errors.add_error(_INPUT_CONFLICT, path)
        elif key in seen:
            errors.add_error(_NAME_COLLISION, path)
        elif path.is_dir():
            errors.add_error(_IS_DIRECTORY, path)
        elif path.exists() and not may_replace(path):
            errors.add_error(_ALREADY_EXISTS, path)
        seen.add(key)
    errors.raise_errors()


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
