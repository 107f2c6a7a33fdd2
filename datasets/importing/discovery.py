"""From a directory to the labelled cases in it, reading only headers."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from normsweep.datasets.catalog import ReaderSettings
from normsweep.datasets.importing import pairing
from normsweep.datasets.importing.anonymization import Pseudonymizer
from normsweep.datasets.importing.cases import CaseFiles, assign_cases, check_ids, group_cases
from normsweep.datasets.importing.channel_axes import infer_channel_axis, resolve_channel_axes
from normsweep.datasets.importing.dataset_json import DatasetJson, read_dataset_json
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.dicom_links import link_annotations, propose_series
from normsweep.datasets.importing.draft_manifest import write_draft
from normsweep.datasets.importing.empty_annotations import remove_empty_annotations
from normsweep.datasets.importing.file_pairing import pair_files
from normsweep.datasets.importing.listing import FileListing, list_files
from normsweep.datasets.importing.manifest import Manifest
from normsweep.datasets.importing.manifest_pairing import pair_by_manifest
from normsweep.datasets.importing.mask_group import list_members
from normsweep.datasets.importing.names import (
    ScanName,
    contains_word,
    has_mask_word,
    normalize_text,
)
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import PairingError, ScanInventory
from normsweep.datasets.importing.path_pattern import PathPattern
from normsweep.datasets.importing.provenance import resolve_pseudonyms
from normsweep.datasets.importing.segments import normalize_name
from normsweep.datasets.importing.slice_axis import select_orientation
from normsweep.datasets.importing.sliced_copies import check_sliced_copies
from normsweep.datasets.importing.sources import ImportSources
from normsweep.datasets.importing.subject_candidates import report_candidates
from normsweep.datasets.importing.subject_checks import check_subjects, report_subjects
from normsweep.datasets.importing.subjects import assign_subjects
from normsweep.datasets.importing.time_points import split_time_points
from normsweep.datasets.readers.arrays import ArrayScan, list_arrays
from normsweep.datasets.readers.labelme import open_embedded_images
from normsweep.datasets.readers.time_series import TimePointScan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list

SubjectArrays = Mapping[str, tuple[ArrayLike, ArrayLike]]


@dataclass(frozen=True)
class DiscoveryResult:
    cases: list[CaseFiles]
    layout: str
    catalog_fields: Mapping[str, object]  # how the images are read and sliced
    dataset_json: DatasetJson
    all_pairs: list[ScanPair]  # excluded and unselected images too


def discover_files(
    sources: ImportSources, store: Path, diagnostics: ImportDiagnostics
) -> DiscoveryResult:
    source, masks, options = sources.root, sources.mask_root, sources.options
    manifest = Manifest(options.manifest, diagnostics) if options.manifest else None
    listing = list_files(source, diagnostics, exclude=[masks.path] if masks else [])
    mask_listing = list_files(masks, diagnostics, exclude=[source.path]) if masks else FileListing()
    for files in (listing, mask_listing) if store.exists() else ():
        inputs = [scan.path for scan in files.scans if scan.path.samefile(store)]
        if inputs or any(f.path.samefile(store) and list_arrays(store) for f in files.arrays):
            raise DataError(f"STORE {store} is one of the scans to import. Choose another path.")
    if embedded := open_embedded_images(listing.scans):
        listing.scans += embedded
        count = format_count(len(embedded), "LabelMe file")
        diagnostics.notes.append(f"imageData is read from {count} without an image file.")
    link_annotations(listing, mask_listing, diagnostics)
    is_listed = bool(manifest and manifest.has_pairs)
    if manifest and is_listed:
        mask_files = (masks, mask_listing) if masks else (source, listing)
        inventory = pair_by_manifest(manifest, (source, listing), mask_files, options, diagnostics)
    else:
        inventory = pair_files(sources, listing, mask_listing, manifest, diagnostics)
        propose_series(inventory)
    pairing.report_unselected(inventory, diagnostics)
    if options.images and inventory.unselected and not inventory.images:
        paths = format_list([pair.image.name for pair in inventory.unselected])
        raise DataError(f"--images {options.images.pattern} matches no image's path: {paths}.")
    if not inventory.unmatched and not any(pair.mask for pair in inventory.images):
        raise _build_no_labels_error(source.path, inventory.images, diagnostics)
    directory = source.path.absolute()
    inventory.has_unnamed_masks = _has_unnamed_masks(inventory.images, directory)
    if re.fullmatch(r"images(Tr|Ts|Va)", directory.name) and not listing.dataset_jsons:
        listing.dataset_jsons += directory.parent.glob("dataset.json")
    image_paths = [pair.image.path for pair in inventory.images if pair.mask]
    inventory.dataset_json = read_dataset_json(listing.dataset_jsons, image_paths)
    # A manifest cannot name contour files.
    has_draft = not (is_listed or listing.contours or mask_listing.contours)
    return _resolve_cases(inventory, manifest, options, diagnostics, store if has_draft else None)


def discover_arrays(
    arrays: SubjectArrays, options: ImportOptions, diagnostics: ImportDiagnostics
) -> DiscoveryResult:
    """A key acts as a file's path would. Its first component is the subject."""
    for name in ("masks", "images", "image_key", "mask_key"):
        if value := getattr(options, name):
            value = getattr(value, "pattern", value)
            raise DataError(f"{name}={value} applies only to files. Omit it with arrays.")
    inventory = ScanInventory(pairing.NameParser(FileListing()))
    for key, entry in arrays.items():
        name = normalize_text(str(key))
        if not name or not isinstance(entry, tuple | list) or len(entry) != 2:
            raise DataError(
                f"source[{key!r}] must be an (image, mask) pair under a non-empty name."
            )
        image, mask = (
            ArrayScan(Path(f"{name} ({role})"), name, "", array.shape, array)
            for role, array in zip(("image", "mask"), map(np.asarray, entry), strict=True)
        )
        parts = tuple(name.split("/"))
        pair = ScanPair([image], ScanName(parts, parts, parts[-1], False, False, None), mask)
        pair.subject, pair.subject_source = parts[0], "the names"
        inventory.images.append(pair)
    if not inventory.images:
        raise DataError("source is empty: there are no arrays to import.")
    manifest = Manifest(options.manifest, diagnostics) if options.manifest else None
    return _resolve_cases(inventory, manifest, options, diagnostics)


def read_headers(pair: ScanPair) -> None:
    try:
        if isinstance(pair.image, ArrayScan) and pair.mask:
            infer_channel_axis(pair.image, pair.mask)
        for scan in pair.images:
            _ = scan.header
    except DataError as error:
        pair.error = pair.error or error


def _resolve_cases(
    inventory: ScanInventory,
    manifest: Manifest | None,
    options: ImportOptions,
    diagnostics: ImportDiagnostics,
    store: Path | None = None,
) -> DiscoveryResult:
    """If pairs or subjects are ambiguous, a draft manifest is written beside `store`."""
    pairs = [pair for pair in inventory.images if pair.mask]
    unlabelled = [pair.image.name for pair in inventory.images if not pair.mask]
    diagnostics.skipped["image without a mask"] += unlabelled
    resolve_channel_axes(pairs, options)
    for pair in pairs:
        read_headers(pair)
    if store and not manifest:
        check_sliced_copies(pairs)
    ambiguity = _assign_subjects(pairs, options)
    inferred = {pair: (pair.subject, pair.case) for pair in pairs if pair.is_2d}
    if manifest:
        manifest.apply_rows(pairs)
        manifest.check_test_rows(inventory.all_images)
    regrouped = any(names != (pair.subject, pair.case) for pair, names in inferred.items())
    for pair, error in inventory.unconfirmed.items():
        pair.error = error
    given_cases = {pair: pair.case for pair in pairs}
    pairs = split_time_points(assign_cases(pairs), diagnostics, keep_empty=options.empty == "keep")
    options = resolve_pseudonyms(options, pairs)
    excluded_ids = list(map(normalize_text, options.exclude))
    pairs, errors = _remove_excluded(pairs, inventory, excluded_ids, diagnostics)
    trusted = set(map(normalize_text, options.trust_grid))
    check_ids("--trust-grid", trusted - {"*"}, pairs, diagnostics)
    diagnostics.add_exception(*(errors := [*errors, *filter(None, (p.error for p in pairs))]))
    needs_draft = any(isinstance(error, PairingError) for error in errors)
    if ambiguity and any(not (pair.subject or pair.error) for pair in pairs):
        paths = {pair.image.path for pair in pairs}  # a pattern matches files, not time points
        report_candidates([p for p in given_cases if p.image.path in paths], ambiguity, diagnostics)
        needs_draft = True
    if store and needs_draft:
        write_draft(inventory, given_cases, store, diagnostics)
    for pair in pairs:
        pair.is_trusted = bool(trusted & {pair.subject, pair.case, "*"})
        if not (pair.error or pair.subject):
            if options.subject:
                message = f"--subject {options.subject.pattern} matches no subject in these paths."
                diagnostics.add_error(f"{message} Correct the pattern.", pair.image.path)
            # It is still read, to report its other errors in the same pass.
            pair.subject, pair.case, pair.subject_source = pair.image.name, pair.image.name, ""
    pairs = remove_empty_annotations([p for p in pairs if not p.error], options, diagnostics)
    if all(pair.holdout for pair in pairs):  # then there is no split
        for pair in pairs:
            pair.holdout = False
    check_subjects(pairs, diagnostics)
    report_subjects(pairs, diagnostics)
    _report_missing_labels(pairs, diagnostics)
    slice_axis, planes = select_orientation(pairs, options.axis, diagnostics)
    arrays = [pair.image for pair in pairs if isinstance(pair.image, ArrayScan)]
    all_pairs = inventory.all_images
    all_images = [pair.image for pair in all_pairs]
    # A pattern may contain a patient's name.
    has_dicom = any(pair.tags for pair in all_pairs)
    keys = {array.key for array in arrays}
    images = options.images.pattern if options.images and not has_dicom else None
    if isinstance(options.images, PathPattern):  # which cannot match a part of a name unseen
        text = options.images.pattern
        images = text if Pseudonymizer(all_images).anonymize_path(text) == text else None
    reader_settings = ReaderSettings(
        images=images,
        channel_names=inventory.channel_names,
        subject=options.subject.pattern if options.subject and not has_dicom else None,
        image_key=(keys.pop() or None) if len(keys) == 1 else None,
        channel_axis=arrays[0].channel_axis if arrays else None,
        channel_files=inventory.is_channel_layout,
        time_axis=any(isinstance(pair.image, TimePointScan) for pair in pairs),
        unnamed_masks=inventory.has_unnamed_masks,
        manifest=regrouped,
    )
    grouped = group_cases(
        pairs, slice_axis, diagnostics, keep_names=options.keep_names, all_images=all_images
    )
    fields = {"slice_axis": slice_axis, "planes": planes, "reading": reader_settings}
    layout = _describe_layout(pairs, inventory)
    return DiscoveryResult(grouped, layout, fields, inventory.dataset_json, all_pairs)


def _remove_excluded(
    pairs: list[ScanPair], inventory: ScanInventory, ids: list[str], diagnostics: ImportDiagnostics
) -> tuple[list[ScanPair], list[DataError]]:
    """The other pairs, and the errors in the unpaired files of their subjects."""
    excluded = {pair for pair in pairs if pair.subject in ids or pair.case in ids}
    kept_ids = {pair.subject for pair in pairs if pair not in excluded}
    unchecked, errors = set(ids), []
    for name, error in inventory.unmatched:
        unchecked -= (named := {each for each in ids if contains_word(name, each)})
        if not named or any(each and contains_word(name, each) for each in kept_ids):
            errors.append(error)
    check_ids("--exclude", unchecked, pairs, diagnostics)
    diagnostics.skipped["excluded image"] += [pair.image.name for pair in pairs if pair in excluded]
    if pairs and len(excluded) == len(pairs):
        diagnostics.add_exception(f"--exclude {format_list(ids)} leaves no subject.")
    return [pair for pair in pairs if pair not in excluded], errors


def _assign_subjects(pairs: list[ScanPair], options: ImportOptions) -> str | None:
    """If the subjects are ambiguous, tries again without the paths that --exclude names."""
    ambiguity = assign_subjects(pairs, options.subject)
    if not (ambiguity and options.exclude):
        return ambiguity
    excluded_ids = set(map(normalize_text, options.exclude))
    for pair in pairs:
        pair.subject = next((p for p in pair.name.parts if p in excluded_ids), pair.subject)
    return assign_subjects(pairs, None)


def _has_unnamed_masks(pairs: list[ScanPair], source: Path) -> bool:
    paths = (
        f"{scan.path.absolute()}"
        for pair in pairs
        for scan, _ in (list_members(pair.mask) if pair.mask else ())
        if not (scan.is_annotation or scan.path == pair.image.path)
    )
    root = f"{source}/"
    return any(p.startswith(root) and not has_mask_word(p.removeprefix(root)) for p in paths)


def _report_missing_labels(pairs: list[ScanPair], diagnostics: ImportDiagnostics) -> None:
    """A missing file may mean that the structure is absent, or that nobody drew it."""
    labels = {
        pair: names
        for pair in pairs
        if pair.mask
        and (names := {normalize_name(m.label) for m in list_members(pair.mask) if m.label})
    }
    counts = Counter(name for names in labels.values() for name in names)
    if incomplete := [
        pair.image.name for pair, names in labels.items() if len(names) < len(counts)
    ]:
        missing = [f"{name} ({len(labels) - n:,})" for name, n in counts.items() if n < len(labels)]
        diagnostics.notes.append(
            f"For {len(incomplete):,} of {len(labels):,} images, a class has no mask file and is "
            f"stored as background: {format_list(sorted(missing))}, in {format_list(incomplete)}. "
            "If it was left undrawn, --exclude those subjects."
        )


def _describe_layout(pairs: list[ScanPair], inventory: ScanInventory) -> str:
    images = " and ".join(sorted({pair.image.format_name for pair in pairs}))
    masks = " and ".join(sorted({pair.mask.format_name for pair in pairs if pair.mask}))
    layout = f"{images} images with {masks} masks"
    if inventory.is_channel_layout:
        return f"{layout}, in the nnU-Net layout"
    return f"{layout}, in the Decathlon layout" if inventory.dataset_json.is_present else layout


def _build_no_labels_error(
    source: Path, images: list[ScanPair], diagnostics: ImportDiagnostics
) -> DataError:
    skipped = "".join(
        f" Skipped, {reason}: {format_list(names)}."
        for reason, names in diagnostics.skipped.items()
        if names
    )
    if images:
        return DataError(
            f"{source} has {format_count(len(images), 'image')}, but none has a mask. Pass the "
            "mask directory as --masks, or a path pattern that matches them, or "
            f"a --manifest with the columns image and mask.{skipped}"
        )
    return DataError(
        f"{source} has no images. Import reads PNG, TIFF, BMP, JPEG, GIF, NIfTI, Analyze, NRRD, "
        f"MetaImage, DICOM, HDF5 and NumPy files.{skipped}"
    )
