"""From the files of an import to its pairs: by a manifest, by path patterns or by names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from normsweep.datasets.importing import pairing, pattern_pairing
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.listing import FileListing
from normsweep.datasets.importing.manifest import Manifest
from normsweep.datasets.importing.mask_group import MaskMember
from normsweep.datasets.importing.name_matching import (
    list_certain_images,
    match_ids,
    match_names,
    match_references,
)
from normsweep.datasets.importing.names import contains_word, get_stem
from normsweep.datasets.importing.options import ImportOptions
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import Candidates, PairingError, ScanInventory
from normsweep.datasets.importing.path_pattern import ID_FIELDS, PathMatch, PathPattern
from normsweep.datasets.importing.pattern_hints import (
    format_hints,
    suggest_masks,
    suggest_selection,
    suggest_union,
)
from normsweep.datasets.importing.sources import ImportSources
from normsweep.datasets.importing.sunnybrook import pair_contours
from normsweep.datasets.importing.unpaired_labels import (
    check_channels,
    check_unpaired_images,
    detect_masks,
    find_masks,
)
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError
from normsweep.utils.text import format_count, format_list


def pair_files(
    sources: ImportSources,
    listing: FileListing,
    mask_listing: FileListing,
    manifest: Manifest | None,
    diagnostics: ImportDiagnostics,
) -> ScanInventory:
    """Path patterns select files and give their fields. Names decide what they leave open."""
    options, mask_pattern = sources.options, sources.mask_pattern
    image_pattern = None
    if isinstance(options.images, PathPattern):
        image_pattern = pattern_pairing.bind_pattern(options.images, listing)
        options = options.model_copy(update={"images": image_pattern})
    if mask_pattern:
        searched = mask_listing if sources.mask_root else listing
        mask_pattern = pattern_pairing.bind_pattern(mask_pattern, searched)
        mask_listing = _extract_masks(searched, mask_pattern, image_pattern, sources)
    inventory = _classify_files(listing, mask_listing, options, sources, diagnostics)
    if contours := (mask_listing if inventory.has_mask_option else listing).contours:
        # The id table is a separate download, so it is often in the parent directory.
        tables = [*listing.tables, *mask_listing.tables]
        for root in filter(None, (sources.root, sources.mask_root)):
            tables += (root.archive or root.path).absolute().parent.glob("*.csv")
        pair_contours(inventory, contours, tables, options.contour, manifest, diagnostics)
    elif not (inventory.has_mask_option or inventory.masks):
        detect_masks(inventory, diagnostics)
    pairing.split_series(inventory)
    if image_pattern:
        if not (inventory.images or inventory.unmatched):
            raise pattern_pairing.build_no_match_error("--images", image_pattern, listing.names)
        joined = pattern_pairing.join_pattern_channels(inventory, image_pattern)
        if image_pattern.fields.get("channel") == ():
            check_channels(inventory)
        if not options.subject:
            pattern_pairing.check_subject_field(inventory.images, joined)
    elif pairing.has_channel_files(inventory):
        pairing.join_channels(inventory, is_filtered=bool(inventory.unselected))
    if image_pattern and mask_pattern and image_pattern.list_shared_ids(mask_pattern):
        candidates, matches = _match_fields(inventory, image_pattern, mask_pattern)
        _skip_unrelated_files(inventory, candidates, diagnostics)
        assigned = pairing.assign_masks(inventory, candidates, diagnostics)
        proposed: Candidates = {}
    else:
        parser = pairing.NameParser(mask_listing)
        matches = (
            pattern_pairing.rename_masks(inventory, mask_pattern, parser) if mask_pattern else {}
        )
        candidates = _match_names(inventory, options, diagnostics)
        proposed = match_ids(inventory, candidates)
        assigned = pairing.assign_masks(inventory, candidates | proposed, diagnostics)
        _report_inexact_pairs(inventory, assigned, diagnostics)
    _attach_masks(inventory, assigned, matches, sources, diagnostics)
    if proposed and not inventory.has_mask_option:
        _require_confirmation(inventory, {p: m[0] for p, m in assigned.items() if m[0] in proposed})
    pattern_pairing.assign_pattern_ids({p: matches[m[0]] for p, m in assigned.items() if matches})
    if image_pattern:
        pattern_pairing.assign_pattern_ids(
            pattern_pairing.match_images(inventory.images, image_pattern)
        )
    check_unpaired_images(inventory.images, options, diagnostics)
    return inventory


def _extract_masks(
    listing: FileListing,
    pattern: PathPattern,
    image_pattern: PathPattern | None,
    sources: ImportSources,
) -> FileListing:
    def is_mask(name: str) -> bool:
        """{subject}/{label}.nii also matches the image that {subject}/ct.nii spells out."""
        match = pattern.search(name)
        if not (match and image_pattern and image_pattern.search(name)):
            return bool(match)
        stem = get_stem(name.rpartition("/")[2])
        label = match.fields.get("label") or (stem if stem in match.wildcards else None)
        ids = map(match.fields.get, ID_FIELDS)  # the image may be p1/p1.nii
        return not (label and (label in ids or contains_word(image_pattern.pattern, label)))

    names = listing.names
    if (masks := listing.extract_files(is_mask)).names:
        return masks
    if sources.is_mask_name:
        raise DataError(f"{sources.options.masks}: no such file or directory with masks.")
    raise pattern_pairing.build_no_match_error("--masks", pattern, names)


def _classify_files(
    listing: FileListing,
    mask_listing: FileListing,
    options: ImportOptions,
    sources: ImportSources,
    diagnostics: ImportDiagnostics,
) -> ScanInventory:
    is_separate = bool(sources.mask_root or sources.mask_pattern)
    masks = pairing.classify_scans(mask_listing, options, diagnostics, needs_images=False)
    inventory = pairing.classify_scans(
        listing, options, diagnostics, needs_masks=not is_separate, other_masks=masks.masks
    )
    if is_separate:
        diagnostics.skipped[pairing.UNSELECTED_BY_MASKS] += [m.name for m, _ in inventory.masks]
        inventory.masks, inventory.has_mask_option = masks.masks, True
        inventory.unmatched += masks.unmatched
        if sources.root.path.is_file() and len(inventory.images) == len(inventory.masks) == 1:
            pairing.attach_masks(inventory.images[0], [MaskMember(inventory.masks.pop()[0], None)])
    elif any(not mask.is_annotation for mask, _ in inventory.masks):
        # The mask files were probably exported from them.
        skipped = diagnostics.skipped["annotation beside mask files"]
        skipped += dict.fromkeys(mask.name for mask, _ in inventory.masks if mask.is_annotation)
        skipped += pairing.remove_json_errors(inventory)
        inventory.masks = [entry for entry in inventory.masks if not entry[0].is_annotation]
    return inventory


def _match_fields(
    inventory: ScanInventory, image_pattern: PathPattern, mask_pattern: PathPattern
) -> tuple[Candidates, dict[Scan, PathMatch]]:
    """Each mask's possible images, and its match of `mask_pattern`."""
    referenced = match_references(inventory)
    candidates, matches = pattern_pairing.match_fields(inventory, image_pattern, mask_pattern)
    entry_counts = Counter(mask.path for mask in referenced)
    for mask, pairs in referenced.items():
        if len(candidates[mask]) != 1 or entry_counts[mask.path] > 1:
            candidates[mask] = pairs
    return candidates, matches


def _match_names(
    inventory: ScanInventory, options: ImportOptions, diagnostics: ImportDiagnostics
) -> Candidates:
    referenced = match_references(inventory)
    certain = list_certain_images(inventory, referenced)
    # All rules but that of equal paths could pair a mask with another one that has no mask word.
    if not options.images and len(set(certain)) < len(inventory.images):
        keys = {name.key for _, name in inventory.masks}
        doubtful = find_masks([pair for pair in certain if pair.name.key not in keys])
        if doubtful or len(certain) < len(inventory.masks):
            detect_masks(inventory, diagnostics, set(certain) - doubtful)
    candidates = referenced | match_names(inventory, referenced)
    matched = {pair for pairs in candidates.values() for pair in pairs}
    if matched and matched.isdisjoint(inventory.images):  # --images left out all labelled images
        detect_masks(inventory, diagnostics, {*matched, *inventory.images})
        candidates = referenced | match_names(inventory, referenced)
    _skip_unrelated_files(inventory, candidates, diagnostics)
    return candidates


def _skip_unrelated_files(
    inventory: ScanInventory, candidates: Candidates, diagnostics: ImportDiagnostics
) -> None:
    """A COCO file may annotate a split that is not in SOURCE, beside one that is."""
    entry_counts = Counter(mask.name for mask in candidates if mask.referenced_path)
    related = {mask.name for mask, pairs in candidates.items() if pairs}
    unrelated = {name for name, count in entry_counts.items() if count > 1 and name not in related}
    if related and unrelated:
        diagnostics.skipped["annotation of other images"] += sorted(unrelated)
        inventory.masks = [entry for entry in inventory.masks if entry[0].name not in unrelated]
        for mask in [mask for mask in candidates if mask.name in unrelated]:
            del candidates[mask]


def _attach_masks(
    inventory: ScanInventory,
    assigned: Mapping[ScanPair, Sequence[Scan]],
    matches: Mapping[Scan, PathMatch],
    sources: ImportSources,
    diagnostics: ImportDiagnostics,
) -> None:
    labels = {mask: match.fields.get("label") for mask, match in matches.items()}
    if sources.is_mask_name or (sources.mask_root and not sources.mask_pattern):
        labels |= _infer_labels(inventory, assigned)
    merged, rejected = [], {}
    for pair, masks in assigned.items():
        members = [MaskMember(mask, labels.get(mask)) for mask in masks]
        ids = {tuple(map(matches[m].fields.get, ID_FIELDS)) for m in masks if m in matches}
        is_requested = len(ids) == 1 and not sources.is_mask_name
        is_named = all(label or mask.referenced_uids for mask, label in members) and len(ids) < 2
        names = format_list([mask.name for mask in [pair.mask, *masks] if mask], 5)
        if pair.mask or not (len(masks) == 1 or is_requested or is_named):
            rejected[pair] = f"{pair.image.path}: {names}"
        elif len(masks) > 1 and not is_named:
            merged.append(names)
        pairing.attach_masks(pair, members)
    if rejected:
        message = _describe_several_masks(inventory, assigned, sources)
        inventory.unconfirmed |= {p: PairingError(message, text) for p, text in rejected.items()}
    if merged:
        count = format_count(len(merged), "image")
        diagnostics.notes.append(f"Several masks are merged for {count}, such as {merged[0]}.")


def _describe_several_masks(
    inventory: ScanInventory, assigned: Mapping[ScanPair, Sequence[Scan]], sources: ImportSources
) -> str:
    groups = [(pair.name, [mask.name for mask in masks]) for pair, masks in assigned.items()]
    root = sources.mask_root
    images = [] if root else [scan.name for pair in inventory.images for scan in pair.images]
    patterns = {"choose one": suggest_selection(groups, images)}
    if any(paths[1:] for _, paths in groups):  # otherwise the other mask is in the image's file
        patterns["make each a class"] = suggest_union(groups, "{label}", images)
        patterns["merge them"] = suggest_union(groups, "*", images)
    hints = format_hints("--masks", patterns, f"{root.path.absolute()}/" if root else "")
    if not hints or (root and not root.path.is_dir()) or (root and root.archive):
        hints = " Pass the directory of one set as --masks."
    return f"These images have several masks.{hints}"


def _require_confirmation(inventory: ScanInventory, proposed: Mapping[ScanPair, Scan]) -> None:
    masks = [mask.name for mask, _ in inventory.masks]
    message = (
        "These masks share only a part of their name with an image. If the pairs are right, "
        f"{suggest_masks(masks, [pair.image.name for pair in inventory.all_images])}."
    )
    for pair, mask in proposed.items():
        error = PairingError(message, f"{mask.path}: {pair.image.name}")
        inventory.unconfirmed.setdefault(pair, error)


def _infer_labels(
    inventory: ScanInventory, assigned: Mapping[ScanPair, Sequence[Scan]]
) -> dict[Scan, str]:
    """Names that recur in the directories of most images, as liver and spleen do, are classes."""
    names, labels = dict(inventory.masks), {}
    for pair, masks in assigned.items():
        own_words = "|".join(map(re.escape, pair.name.parts))
        for mask in masks:
            if mask.is_annotation or not names[mask].stem or names[mask].key[-1] in pair.name.key:
                return {}
            labels[mask] = re.sub(rf"^({own_words})[\W_]+", "", names[mask].stem.strip("_"))
    counts = Counter(labels.values())
    is_recurring = len(assigned) == 1 or 2 * list(counts.values()).count(1) < len(labels)
    # lesion1 and lesion2 may be one class.
    has_words = len({re.sub(r"[\W\d_]", "", label) for label in counts}) > 1
    return labels if len(labels) > len(assigned) and is_recurring and has_words else {}


def _report_inexact_pairs(
    inventory: ScanInventory,
    assigned: Mapping[ScanPair, Sequence[Scan]],
    diagnostics: ImportDiagnostics,
) -> None:
    names = dict(inventory.masks)
    if inexact := [
        f"{mask.name} with {pair.image.name}"
        for pair, (mask, *_) in assigned.items()
        if names[mask].stem and names[mask].key[-1] not in pair.name.key and not mask.is_annotation
    ]:
        diagnostics.notes.append(
            f"Masks not named as their images are paired: {format_list(inexact)}."
        )
