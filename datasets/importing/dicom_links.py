"""Linking each DICOM annotation to the series, or the part of one, that it labels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from normsweep.datasets.grouping import group_values
from normsweep.datasets.importing.diagnostics import ImportDiagnostics
from normsweep.datasets.importing.listing import FileListing
from normsweep.datasets.importing.mask_group import MaskMember, list_members
from normsweep.datasets.importing.pair import ScanPair
from normsweep.datasets.importing.pairing import PairingError, ScanInventory, attach_masks
from normsweep.datasets.readers.dicom import (
    DicomFrame,
    DicomScan,
    get_frame_key,
    is_stack,
    join_series,
)
from normsweep.datasets.readers.dicom_annotation import DicomAnnotation
from normsweep.datasets.readers.rtstruct import RtstructScan
from normsweep.datasets.readers.scan import Scan
from normsweep.utils.errors import DataError

_NO_SERIES_ERROR = (
    "These annotations refer to a series that is not in SOURCE. Add it, or --exclude the subject. "
    "If an anonymiser changed its UIDs, pair them in a --manifest."
)


def link_annotations(
    images: FileListing, masks: FileListing, diagnostics: ImportDiagnostics
) -> None:
    """Join and split the series of `images` as the annotations of both listings require."""
    annotations = [s for s in (*images.scans, *masks.scans) if isinstance(s, DicomAnnotation)]
    if not annotations:
        return
    by_uid = group_values((uid, each) for each in annotations for uid in each.references)
    by_patient = group_values((each.tags.patient_id, each.tags) for each in annotations)
    series = []
    for scan in _join_directories([s for s in images.scans if isinstance(s, DicomScan)], by_uid):
        related = list(dict.fromkeys(a for uid in sorted(scan.uids) for a in by_uid.get(uid, ())))
        # A manifest can pair any annotation of the patient, whose identifiers then count too.
        tags = [*by_patient[scan.tags.patient_id], *(each.tags for each in related), scan.tags]
        parts = _split_frames(scan.frames, related) if related else [scan.frames]
        for part in parts:
            joined = join_series(tags, part, scan.other_frames)
            series.append(joined if parts[1:] else replace(scan, tags=joined.tags))
    index = group_values((uid, scan) for scan in series for uid in scan.uids)
    images.scans = [*(scan for scan in images.scans if not isinstance(scan, DicomScan)), *series]
    for listing in (images, masks):
        scans: list[Scan] = [s for s in listing.scans if not isinstance(s, DicomAnnotation)]
        for each in (s for s in listing.scans if isinstance(s, DicomAnnotation)):
            try:
                if isinstance(each, RtstructScan) and not each.has_contours():
                    diagnostics.skipped["RTSTRUCT without closed contours"].append(each.name)
                else:
                    scans += _split_annotation(each, index)
            except DataError:  # reported if it is used
                scans.append(each)
        listing.scans = scans


def propose_series(inventory: ScanInventory) -> None:
    """For the draft manifest, pair each annotation of an absent series with the likeliest one."""
    orphans = [
        mask
        for mask, pairs in inventory.unassigned.items()
        if isinstance(mask, DicomAnnotation) and not pairs
    ]
    pairs = [pair for pair in inventory.images if orphans and pair.tags]
    by_frame = group_values((p.tags.frame_of_reference, p) for p in pairs if p.tags)
    by_patient = group_values((p.tags.patient_id, p) for p in pairs if p.tags)
    names = {f"{mask.name} " for mask in orphans}
    inventory.unmatched = [entry for entry in inventory.unmatched if entry[0] not in names]
    for mask in orphans:
        try:
            mask.read_references()
        except DataError as error:
            inventory.unmatched.append((mask.name, error))
            continue
        matches = [pair for uid in mask.frames_of_reference for pair in by_frame[uid]]
        matches = _select_likeliest(mask, matches or by_patient[mask.tags.patient_id])
        if len(matches) != 1:
            inventory.unmatched.append((mask.name, PairingError(_NO_SERIES_ERROR, mask.path)))
            continue
        del inventory.unassigned[mask]
        (pair,) = matches
        members = list_members(pair.mask) if pair.mask else ()
        attach_masks(pair, [*members, MaskMember(mask, None)])
        instance = f"{mask.path}: perhaps {pair.image.name}"
        inventory.unconfirmed[pair] = PairingError(_NO_SERIES_ERROR, instance)


def _select_likeliest(mask: DicomAnnotation, pairs: list[ScanPair]) -> list[ScanPair]:
    counts = set(map(len, mask.listed_series.values()))
    pairs = [pair for pair in pairs if len(pair.image.source_names) in counts] or pairs
    directory = mask.name.rpartition("/")[0]
    return [pair for pair in pairs if pair.image.name.startswith(f"{directory}/")] or pairs


def _join_directories(
    scans: Sequence[DicomScan], referenced: Mapping[str, object]
) -> Iterator[DicomScan]:
    """An export with a DICOMDIR may start a new directory in the middle of a series."""
    for (uid, _), parts in group_values(
        ((s.tags.uid, s.tags.patient_id), s) for s in scans
    ).items():
        frames = [frame for part in parts for frame in part.frames]
        if parts[1:] and uid in referenced and is_stack(frames):
            others = [frame for part in parts for frame in part.other_frames]
            yield join_series([part.tags for part in parts], frames, others)
        else:
            yield from parts


def _split_frames(
    frames: Sequence[DicomFrame], annotations: Sequence[DicomAnnotation]
) -> list[Sequence[DicomFrame]]:
    """Into phases, echoes or radiographs, so that an unlabelled one is not taken for background."""
    if is_stack(frames):
        return [frames]
    if not any(frame.corner and frame.orientation for frame in frames):
        listed = [set(annotation.references) for annotation in annotations]
        return [
            *group_values((tuple(f.uid in uids for uids in listed), f) for f in frames).values()
        ]
    positions = group_values((get_frame_key(frame)[0], frame) for frame in frames).values()
    if len(set(map(len, positions))) > 1:
        return [frames]
    volumes: list[Sequence[DicomFrame]] = [*zip(*positions, strict=True)]
    indices = {frame.uid: index for index, volume in enumerate(volumes) for frame in volume}
    if len(indices) < len(frames) or not all(map(is_stack, volumes)):
        return [frames]
    for annotation in annotations:
        with suppress(DataError):  # reported if it is used
            listed_volumes = {indices[uid] for uid in annotation.references if uid in indices}
            if len(listed_volumes) != 1 and indices.keys().isdisjoint(
                annotation.read_labelled_uids()
            ):
                return [frames]
    return volumes


def _split_annotation(
    annotation: DicomAnnotation, index: Mapping[str, Sequence[DicomScan]]
) -> list[DicomAnnotation]:
    """One for each scan that it labels. Its header may also list series that were only viewed."""

    def find_scans(uids: Sequence[str]) -> list[DicomScan]:
        return list(dict.fromkeys(scan for uid in uids for scan in index.get(uid, ())))

    series = annotation.listed_series
    sources = find_scans(annotation.references)
    is_plain = len(sources) == 1 and len(series) < 2
    labelled = () if is_plain else annotation.read_labelled_uids()
    if not (scans := find_scans(labelled)):
        if labelled and len(series) > 1:
            return [replace(annotation, references=labelled)]
        return [replace(annotation, has_source=bool(sources))]
    parts, present = {}, {uid for uid in labelled if uid in index}
    for scan in scans:
        own = tuple(uid for uid in labelled if uid in scan.uids)
        others = (uid for uids in series.values() if scan.uids.isdisjoint(uids) for uid in uids)
        foreign = frozenset(present.union(others)) - scan.uids
        parts[own] = replace(annotation, references=own, foreign_uids=foreign, has_source=True)
    return list(parts.values())
