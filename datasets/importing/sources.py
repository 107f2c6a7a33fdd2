"""Opening SOURCE and --masks, and locating path patterns in them."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from normsweep.datasets.importing.listing import SourceRoot, open_source
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.path_pattern import (
    PathPattern,
    is_path_pattern,
    split_literal_directory,
)
from normsweep.utils.errors import DataError


@dataclass(frozen=True)
class ImportSources:
    root: SourceRoot
    options: ImportOptions  # with no absolute path in a pattern
    mask_root: SourceRoot | None = None  # if the masks are listed separately
    mask_pattern: PathPattern | None = None  # relative to `mask_root`, or else to `root`
    is_mask_name: bool = False  # --masks is a name that `mask_pattern` matches at any depth


def open_sources(
    stack: ExitStack, source: Path, options: ImportOptions, temporary_root: Path
) -> ImportSources:
    """Archives are extracted beside the store, since /tmp may be memory-backed."""
    root = stack.enter_context(open_source(source, temporary_root))
    options, masks = locate_image_pattern(options, root), options.masks
    if masks is None or masks.resolve() == source.resolve():
        return ImportSources(root, options)
    bases = [Path(), root.path, *(sorted(root.path.iterdir()) if root.archive else [])]
    if path := next(filter(os.path.exists, (base / masks for base in bases)), None):
        return ImportSources(root, options, stack.enter_context(open_source(path, temporary_root)))
    is_name = not is_path_pattern(str(masks), may_be_regex=False)
    if is_name and (masks.is_absolute() or ".." in masks.parts):
        raise DataError(f"{masks}: no such file or directory.")
    try:
        pattern = PathPattern.from_text(f"**/{masks}/**" if is_name else str(masks), "label")
    except ValueError as error:
        raise DataError(f"--masks {masks}: {error}.") from None
    directory, pattern = _locate_pattern(pattern, root)
    if pattern == options.images and not directory:  # array files that hold both
        return ImportSources(root, options.model_copy(update={"masks": None}))
    if directory:
        is_sibling = directory.parent == root.path.resolve().parent
        recorded = Path(".." if is_sibling else "", directory.name, pattern.pattern)
    else:
        recorded = masks if is_name else Path(pattern.pattern)
    options = options.model_copy(update={"masks": recorded})
    mask_root = SourceRoot(directory) if directory else None
    return ImportSources(root, options, mask_root, pattern, is_name)


def locate_image_pattern(options: ImportOptions, root: SourceRoot) -> ImportOptions:
    """A pattern may start with the path of SOURCE."""
    if not isinstance(options.images, PathPattern):
        return options
    directory, pattern = _locate_pattern(options.images, root)
    return options if directory else options.model_copy(update={"images": pattern})


def _locate_pattern(pattern: PathPattern, root: SourceRoot) -> tuple[Path | None, PathPattern]:
    """The directory that it starts with, if that is outside `root`, and the pattern below it."""
    head, rest = split_literal_directory(pattern.pattern)
    if not (directory := next(filter(os.path.isdir, (root.path / head, Path(head))), None)):
        return None, pattern
    for normalize in (os.path.abspath, os.path.realpath):
        path, base = Path(normalize(directory)), normalize(root.path)
        if path.is_relative_to(base):
            return None, PathPattern("/".join([*path.relative_to(base).parts, rest]))
    return directory.resolve(), PathPattern(rest)
