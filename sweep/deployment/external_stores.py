"""Resolves `test_stores`: each is checked and read as `evaluate` would for an exported model."""

import hashlib
import logging
from collections.abc import Sequence

from pydantic_core import to_json

from normsweep.config.distance_units import group_by_distance_unit
from normsweep.config.external_store import ExternalStore
from normsweep.config.spec import Sweep
from normsweep.datasets.store import Store
from normsweep.deployment.compatibility import (
    check_compatibility,
    describe_partial_labels,
    describe_seen_subjects,
)
from normsweep.deployment.fingerprints import Fingerprints
from normsweep.deployment.model_card import ModelCard, build_model_card
from normsweep.deployment.stored_cases import StoredCase, describe_missed_foreground
from normsweep.utils.errors import DataError, SweepError

log = logging.getLogger("normsweep")


def resolve_test_stores(sweep: Sweep) -> Sweep:
    """Set `external_stores`, or raise SweepError for a store that cannot be scored."""
    with Store(sweep.settings.store) as store:
        # Of a configuration's settings, only the intensity rule decides which stores it accepts.
        configurations = {c.intensity: c for c in sweep.configurations}.values()
        cards = [build_model_card(sweep, c, None, store, {}, None) for c in configurations]
        fingerprints = Fingerprints.from_store(store, set(store.catalog.subject_ids), salt="")
    resolved = []
    for path in sweep.settings.test_stores:
        try:
            with Store(path) as store:
                resolved.append(external := _resolve_store(sweep, cards, fingerprints, store))
        except DataError as error:
            raise SweepError(f"test_stores={path.name}: {error}") from error
        for note in external.notes:
            log.info("%s: %s", external.name, note)
    return sweep.model_copy(update={"external_stores": tuple(resolved)})


def _resolve_store(
    sweep: Sweep, cards: Sequence[ModelCard], fingerprints: Fingerprints, store: Store
) -> ExternalStore:
    catalog, card = store.catalog, cards[0]
    store.verify()
    if seen := describe_seen_subjects(card, fingerprints, store, sweep.settings.unrelated_ids):
        raise DataError(f"The training store contains {seen}")
    if not any(case.foreground_pixels for case in catalog.cases):
        raise DataError(f"No mask of {store.path} has foreground, so it has no DSC.")
    notes: list[str] = []
    classes, *_ = [tuple(check_compatibility(c, store, notes)) for c in cards]
    cases = [StoredCase(card, store, case) for case in catalog.cases]
    for case in cases:
        image, source = case.read_image(), case.source
        for inputs in (c.inputs for c in cards):
            name = f"Case {source.id} of {store.path}"
            inputs.check_scale(image, name, has_foreground=source.foreground_pixels > 0)
    notes += describe_partial_labels(cases) + describe_missed_foreground(cases)
    oriented = {case.source.id: (case.oriented, case.oriented.slices) for case in cases}
    notes += [note for c in cards for note in c.get_input_notes(oriented)]
    if not card.inputs.planes and any(case.directions for case in catalog.cases):
        notes.append("The training store records no orientation, so scans are used as stored.")
    geometries = tuple(case.geometry for case in cases)
    oriented_catalog = catalog.model_copy(update={"cases": tuple(c.oriented for c in cases)})
    return ExternalStore(
        name=store.path.stem,
        key=hashlib.sha256(to_json([store.hash, classes, geometries])).hexdigest()[:20],
        content_hash=store.hash,
        classes=classes,
        geometries=geometries,
        subjects=tuple(catalog.subject_ids),
        distance_units=group_by_distance_unit(oriented_catalog, catalog.subject_ids),
        scaled_means=max(c.inputs.scaled_means for c in cards),  # empty under any other rule
        notes=tuple(dict.fromkeys(notes)),
    )
