"""Matching another tool's mask files to the cases of a store, by name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from normsweep.datasets.catalog import Case, Catalog
from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics, InputError
from normsweep.datasets.importing.listing import SourceRoot, list_files, split_scan_path
from normsweep.datasets.importing.names import ScanName, get_common_depth, get_stem
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pairing import classify_scans
from normsweep.datasets.readers.arrays import list_arrays
from normsweep.datasets.readers.dicom_annotation import DicomAnnotation
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

Name = tuple[str, ...]  # directories, then a stem
_TOOL_WORDS = re.compile(
    r"[ _.-]*(?<![^\W\d_])(pred(s|icted|ictions?)?|outputs?|results?)(?![^\W\d_])", re.I
)
_SLICE_NUMBER = re.compile(r"(.*?)[ _.-]*(?:(?<![^\W\d_])(?:slice|z)[ _-]?)?(?<!\d)(\d{1,9})", re.I)
_PROBABILITY_KEYS = ({"probabilities"}, {"softmax"})  # in the NPZ files of nnU-Net 2 and 1


class _Target(NamedTuple):
    case_id: str
    slice_index: int | None = None  # None for the whole case


@dataclass
class CaseMasks:
    """Either `stack` or `slices` is used. A case without masks has neither."""

    case: Case
    stack: list[Scan] = field(default_factory=list)  # one file, or a volume's numbered 2D files
    slices: dict[int, Scan] = field(default_factory=dict)  # named after the source of that slice

    @property
    def scans(self) -> list[Scan]:
        return [*self.stack, *self.slices.values()]


def list_masks(
    root: SourceRoot, options: ImportOptions, diagnostics: ImportDiagnostics
) -> list[Scan]:
    """Every scan below `root`, except class probabilities."""
    listing, skipped = list_files(root, diagnostics), diagnostics.skipped["class probabilities"]
    skipped += [scan.name for scan in listing.scans if ".probabilities." in scan.name]
    skipped += [
        file.name
        for file in listing.arrays
        if file.name.endswith(".npz") and set(list_arrays(file.path) or ()) in _PROBABILITY_KEYS
    ]
    annotations = [scan.name for scan in listing.scans if isinstance(scan, DicomAnnotation)]
    if len(listing.names) == len(skipped) + len(annotations):
        annotations = []
    diagnostics.skipped["annotation beside mask files"] += annotations
    excluded = {*skipped, *annotations}
    listing.scans = [scan for scan in listing.scans if scan.name not in excluded]
    listing.arrays = [file for file in listing.arrays if file.name not in excluded]
    inventory = classify_scans(listing, options, diagnostics, needs_images=False)
    for _, error in inventory.unmatched:
        diagnostics.add_exception(str(error).replace("--image-key and ", ""))
    return [scan for scan, _ in inventory.masks]


def match_masks(
    scans: Sequence[Scan], catalog: Catalog, diagnostics: ImportDiagnostics
) -> tuple[list[CaseMasks], list[Scan]]:
    """The masks of every case, and those of no case. Ambiguous names are errors."""
    index, cases = _NameIndex(catalog), {case.id: CaseMasks(case) for case in catalog.cases}
    matches: dict[_Target, list[Scan]] = defaultdict(list)
    unmatched = []
    for scan in scans:
        with diagnostics.collect_errors():
            if target := index.find_target(_get_name(scan), scan):
                matches[target].append(scan)
            else:
                unmatched.append(scan)
    for (case_id, slice_index), (scan, *others) in matches.items():
        if others or (slice_index is not None and _Target(case_id) in matches):
            rivals = [scan, *(others or matches[_Target(case_id)])]
            diagnostics.add_error(
                "These cases have several masks for one image. Pass a directory with one of each.",
                f"case {case_id}: {format_list([each.name for each in rivals])}",
            )
        elif slice_index is None:
            cases[case_id].stack = [scan]
        else:
            cases[case_id].slices[slice_index] = scan
    numbered = []
    for scan in unmatched:
        *directories, stem = _get_name(scan)
        with diagnostics.collect_errors():
            if (match := _SLICE_NUMBER.fullmatch(stem)) and scan.header.is_2d:
                target = index.find_target(tuple(filter(None, [*directories, match[1]])), scan)
                masks = target and target.slice_index is None and cases[target.case_id]
                if masks and not masks.scans and _is_one_scan(masks.case):
                    numbered.append((masks.case.id, (int(match[2]), scan)))
    for case_id, entries in group_values(numbered).items():
        with diagnostics.collect_errors():
            cases[case_id].stack = _order_slices(cases[case_id].case, entries)
    used = {scan for _, (_, scan) in numbered}
    return list(cases.values()), [scan for scan in unmatched if scan not in used]


def list_slice_sources(case: Case, catalog: Catalog) -> list[str]:
    """`case.sources` of the first channel: one for a volume file, or one for each slice."""
    sources = case.sources
    if (count := len(catalog.reading.channel_names)) > 1:
        is_series = case.volume or len(case.source_grids) == 1
        return list(sources[: len(sources) // count] if is_series else sources[::count])
    if not catalog.reading.channel_files:
        return list(sources)
    first_channels = [name for name in sources if get_stem(name).endswith("_0000")]
    return first_channels or list(sources)


class _NameIndex:
    """A mask belongs to an image if the name of one is the end of the name of the other."""

    def __init__(self, catalog: Catalog) -> None:
        self._has_channel_files = catalog.reading.channel_files
        sources, aliases = list(self._list_sources(catalog)), list(_list_aliases(catalog))
        depth = get_common_depth([name[:-1] for name, _ in sources])
        sources += [(name[depth:], target) for name, target in sources]
        flattened = [(("_".join(name),), target) for name, target in sources]
        entries = [*sources, *aliases, *flattened]
        simplified = [(self._simplify_name(name), target) for name, target in entries]
        self._tiers = [
            (is_simplified, group_values(tier), group_values(_list_suffixes(tier)))
            for is_simplified, tier in [(False, sources), (False, entries), (True, simplified)]
        ]

    def find_target(self, name: Name, scan: Scan) -> _Target | None:
        """Exact names take precedence over simplified ones, and longer ones over shorter ones."""
        simplified = self._simplify_name(name)
        for is_simplified, by_name, by_suffix in self._tiers:
            key = simplified if is_simplified else name
            lookups = [by_name.get(key), by_suffix.get(key)]
            lookups += [by_name.get(key[start:]) for start in range(1, len(key))]
            if key and (targets := set(next(filter(None, lookups), ()))):
                if len(targets) > 1:
                    raise InputError(
                        "The names of these masks fit several images. Give each the relative path "
                        "of its image, or the id of its case.",
                        f"{scan.name}: cases {format_list(sorted(t.case_id for t in targets))}",
                    )
                return targets.pop()
        return None

    def _list_sources(self, catalog: Catalog) -> Iterator[tuple[Name, _Target]]:
        for case in catalog.cases:
            sources = list_slice_sources(case, catalog)
            is_one_file = len(set(sources)) == 1
            for index, source in enumerate(sources[:1] if is_one_file else sources):
                *directories, file_name = source.split("/")
                name = (*directories, self._remove_channel(get_stem(file_name)))
                yield name, _Target(case.id, None if is_one_file else index)

    def _remove_channel(self, stem: str) -> str:
        return stem.removesuffix("_0000") if self._has_channel_files else stem

    def _simplify_name(self, name: Name) -> Name:
        """Without case, and without words such as images, mask and pred."""
        *directories, stem = (_TOOL_WORDS.sub("", part) for part in name or ("",))
        key = ScanName.from_path(directories, stem, 0).key
        return (*key[:-1], *map(self._remove_channel, key[-1:]))


def _list_aliases(catalog: Catalog) -> Iterator[tuple[Name, _Target]]:
    """Each case's id, and the directory of its slices, after which `predict` names a series."""
    for case in catalog.cases:
        yield tuple(case.id.split("/")), _Target(case.id)
        directories = {source.rpartition("/")[0] for source in case.sources}
        if len(set(list_slice_sources(case, catalog))) > 1 and len(directories) == 1:
            yield tuple((directories.pop() or "series").split("/")), _Target(case.id)


def _list_suffixes(entries: Sequence[tuple[Name, _Target]]) -> Iterator[tuple[Name, _Target]]:
    return ((name[start:], target) for name, target in entries for start in range(1, len(name)))


def _get_name(scan: Scan) -> Name:
    directories, stem = split_scan_path(scan, has_top_directory=False)
    return (*directories, stem) if stem else (*directories,) or ("series",)


def _is_one_scan(case: Case) -> bool:
    """Separate 2D images have no slice numbers: their masks need their names."""
    has_several_slices = case.slices > 1 or bool(case.skipped_frames)
    return has_several_slices and (case.volume or len(set(case.sources)) <= 1)


def _order_slices(case: Case, entries: list[tuple[int, Scan]]) -> list[Scan]:
    numbers = sorted(number for number, _ in entries)
    count = case.source_slice_count
    if numbers not in (list(range(count)), list(range(1, count + 1))):
        raise DataError(
            f"Case {case.id} has {count} slices, but {format_count(len(numbers), 'mask')} "
            f"numbered {numbers[0]} to {numbers[-1]}, such as {entries[0][1].name}. Write one mask "
            "for every slice, even an empty one, numbered from 0 or from 1."
        )
    return [scan for _, scan in sorted(entries, key=lambda entry: entry[0])]
