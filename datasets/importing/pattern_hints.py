"""Path patterns for error messages, derived from the files and checked against them."""

import re
import shlex
from collections.abc import Iterator, Sequence

from normsweep.datasets.importing.names import (
    WORD,
    ScanName,
    find_common_affixes,
    get_stem,
    mask_other_words,
)
from normsweep.datasets.importing.path_pattern import PathPattern

# The paths of an image's masks or of a mask's images, with the name of that one file.
PathGroup = tuple[ScanName, Sequence[str]]
_MAX_CHOICES = 8


def suggest_selection(groups: Sequence[PathGroup], others: Sequence[str] = ()) -> str | None:
    """A pattern that matches exactly one path of each group, and none of `others`."""
    name, paths = max(groups, key=lambda group: len(group[1]))
    # The final mask usually lies above its parts and drafts.
    for path in sorted(paths, key=lambda path: path.count("/"))[:_MAX_CHOICES]:
        for pattern in _generalize_path(path, name, groups):
            counts = (sum(map(bool, map(pattern.search, group))) for _, group in groups)
            if all(count == 1 for count in counts) and not any(map(pattern.search, others)):
                return pattern.pattern
    return None


def suggest_union(
    groups: Sequence[PathGroup], placeholder: str, others: Sequence[str] = ()
) -> str | None:
    """A pattern that matches all paths but no `others`, with `placeholder` for what differs."""
    name, paths = max(groups, key=lambda group: len(group[1]))
    if len({path.count("/") for path in paths}) > 1:
        return None
    template, names = _merge_paths(paths)
    # The names of classes and channels recur, unlike those of instances.
    all_names = [each for _, group in groups if group[1:] for each in _merge_paths(group)[1]]
    if placeholder != "*" and len(set(all_names)) == len(all_names) > len(paths):
        return None
    if placeholder == "{channel}" and "*" in template:  # files are joined only if * is equal
        return None
    for text in dict.fromkeys([placeholder, placeholder.replace("}", f":{'|'.join(names)}}}")]):
        for pattern in _generalize_path(template, name, groups):
            search = (candidate := PathPattern(pattern.pattern.replace("\0", text))).search
            if all(search(p) for _, group in groups for p in group) and not any(
                map(search, others)
            ):
                return candidate.pattern
    return None


def suggest_masks(masks: Sequence[str], others: Sequence[str]) -> str:
    """Advice on selecting the paths `masks` and none of `others`."""
    prefix, suffix = find_common_affixes([path.rpartition("/")[2] for path in masks])
    options = {name: f"**/{name}/**" for name in masks[0].split("/")[:-1]}
    options |= {pattern: pattern for pattern in [f"**/*{suffix}", f"**/{prefix}*{suffix}"]}
    for option, text in options.items():
        search = PathPattern(text).search
        if all(map(search, masks)) and not any(map(search, others)):
            return f"pass --masks {shlex.quote(option)}"
    return "list the pairs in a --manifest"


def format_hints(option: str, patterns: dict[str, str | None], root: str = "") -> str:
    """One sentence for each purpose that has a pattern."""
    return "".join(
        f" To {purpose}, pass {option} {shlex.quote(root + pattern)}."
        for purpose, pattern in patterns.items()
        if pattern
    )


def _merge_paths(paths: Sequence[str]) -> tuple[str, list[str]]:
    """The paths with NUL for the first text that differs and * for any other, and those texts."""
    extension = find_common_affixes([path.removeprefix(get_stem(path)) for path in paths])[0]
    components, names = [], list[str]()
    for texts in zip(*(get_stem(path).split("/") for path in paths), strict=False):
        prefix, suffix = find_common_affixes(texts)
        if any(middles := [text.removeprefix(prefix).removesuffix(suffix) for text in texts]):
            names = names or middles
            prefix += "\0" if middles == names else "*"
        components.append(prefix + suffix)
    return "/".join(components) + extension, names


def _generalize_path(
    path: str, name: ScanName, groups: Sequence[PathGroup]
) -> Iterator[PathPattern]:
    """With * for ids, and ** for more and more of its leading directories.

    Ids are those of `name`, and the words that some group lacks.
    """
    ids = "|".join(map(re.escape, sorted({*name.parts, *name.key}, key=len, reverse=True)))
    path = re.sub(rf"(?<![^\W_])({ids or '(?!)'})(?![^\W_])", "*", path, flags=re.I)
    common = set.intersection(*(set(WORD.findall(" ".join(paths))) for _, paths in groups))
    parts = mask_other_words(path, common).split("/")
    for start in range(len(parts)):
        # --images would read images/*.png as a regular expression.
        prefix = "" if start == 0 and parts[0].startswith("*") else "**/"
        if "\0" not in "".join(parts[:start]):
            yield PathPattern(prefix + "/".join(parts[start:]))
