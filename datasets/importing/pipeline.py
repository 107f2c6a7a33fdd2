"""The import, from end to end."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from normsweep.datasets.catalog import Catalog
from normsweep.datasets.importing.canvas import resolve_preprocessing
from normsweep.datasets.importing.case_loader import CaseStats, load_case
from normsweep.datasets.importing.cases import CaseFiles
from normsweep.datasets.importing.checks import check_cases, resolve_hounsfield, revise_settings
from normsweep.datasets.importing.class_names import resolve_class_names
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.discovery import SubjectArrays, discover_arrays, discover_files
from normsweep.datasets.importing.mask_group import list_members
from normsweep.datasets.importing.options import ImportOptions, PackSettings
from normsweep.datasets.importing.parallel import map_parallel
from normsweep.datasets.importing.provenance import record_provenance, resolve_pseudonyms
from normsweep.datasets.importing.segments import get_segment_names, resolve_segment_values
from normsweep.datasets.importing.sources import open_sources
from normsweep.datasets.readers.scan import Scan
from normsweep.datasets.store_writer import StoreWriter, open_store_writer
from normsweep.datasets.temporary_directory import create_temporary_directory
from normsweep.utils.errors import DataError

ProgressCallback = Callable[[int, int], None]  # (completed slices, total slices)


@dataclass(frozen=True)
class ImportResult:
    """The store that an import wrote, with its layout, notes and skipped files."""

    store: Path
    catalog: Catalog
    layout: str
    notes: tuple[str, ...]  # its assumptions
    skipped: dict[str, tuple[str, ...]]  # file names, by reason


def run_import(
    source: Path | SubjectArrays,
    store: Path,
    options: ImportOptions,
    *,
    overwrite: bool,
    progress: ProgressCallback,
) -> ImportResult:
    if store.is_dir():
        raise DataError(f"STORE {store} is a directory. Pass a file such as {store / 'data.h5'}.")
    if store.exists() and not overwrite:
        raise DataError(f"{store} exists already. Pass --overwrite to replace it.")
    if not store.parent.is_dir():
        raise DataError(f"The directory {store.parent} of STORE {store} does not exist.")
    diagnostics = ImportDiagnostics()
    with ExitStack() as stack:
        directory = stack.enter_context(create_temporary_directory(store.parent, store.parent))
        temporary_store = directory / store.name
        if isinstance(source, Mapping):
            discovery = discover_arrays(source, options, diagnostics)
        else:
            inputs = (source, options.masks, options.manifest)
            if store.exists() and any(p and p.exists() and p.samefile(store) for p in inputs):
                raise DataError(f"STORE {store} is an input of this import. Choose another path.")
            sources = open_sources(stack, source, options, store.parent)
            discovery, options = discover_files(sources, store, diagnostics), sources.options
        options = resolve_pseudonyms(options, discovery.all_pairs)
        cases, preprocessing = resolve_preprocessing(discovery.cases, options, diagnostics)
        mask_scans = [pair.mask for case in cases for pair in case.pairs if pair.mask]
        segment_values = resolve_segment_values(mask_scans, options, diagnostics)
        source_path = source if isinstance(source, Path) else None
        provenance = record_provenance(source_path, options, discovery.all_pairs, segment_values)
        declared = discovery.dataset_json
        # The provenance omits segment names that identify a patient.
        names = get_segment_names(mask_scans, provenance.segment_values)
        names = dict(declared.class_names) | names
        options = options.apply_dataset_json(declared)
        settings = PackSettings(options, preprocessing, declared, segment_values, options.channels)
        while True:
            with open_store_writer(temporary_store) as writer:
                target = None if diagnostics.errors else writer
                stats = _write_cases(target, cases, settings, progress)
                if not (revision := revise_settings(stats, settings)):
                    check_cases(stats, settings, diagnostics)
                    catalog = writer.write_catalog(
                        hounsfield=resolve_hounsfield(stats, settings, diagnostics),
                        ignore_label=settings.options.ignore_label,
                        background=options.background,
                        preprocessing=preprocessing,
                        provenance=provenance,
                        class_names=_name_classes(writer.labels, names, settings, mask_scans),
                        **discovery.catalog_fields,
                    )
                    break
            temporary_store.unlink()
            settings, reason = revision
            diagnostics.notes.append(reason)
        temporary_store.replace(store)
    skipped = {reason: tuple(names) for reason, names in diagnostics.skipped.items() if names}
    return ImportResult(store, catalog, discovery.layout, tuple(diagnostics.notes), skipped)


def _name_classes(
    labels: tuple[int, ...], declared: dict[int, str], settings: PackSettings, masks: list[Scan]
) -> dict[int, str]:
    options = settings.options
    # The threshold merges all values of a file, so a name applies only if there is one class.
    if options.threshold and not any(m.label for mask in masks for m in list_members(mask)):
        value, *others = settings.named_labels - {0} or {1}
        declared = {} if others else {1: declared.get(value, "")}
    return resolve_class_names(labels, options.background, declared, options.class_name)


def _write_cases(
    writer: StoreWriter | None,
    cases: list[CaseFiles],
    settings: PackSettings,
    progress: ProgressCallback,
) -> list[CaseStats]:
    """Writing ends at an error. Every case is still read, so that one pass reports all errors."""
    stats: list[CaseStats] = []
    done, total = 0, sum(case.shape[0] for case in cases)
    load = partial(load_case, settings=settings)
    with closing(map_parallel(load, cases, lambda case: case.value_count)) as results:
        progress(done, total)
        for packed, case_stats in results:
            stats.append(case_stats)
            if writer and packed and case_stats.channels.keys() == stats[0].channels.keys():
                writer.add_case(packed)
            elif not case_stats.is_unlabelled:
                writer = None
            progress(done := done + case_stats.files.shape[0], total)
    return stats
