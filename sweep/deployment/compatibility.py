"""Checking that a store is compatible with a model, and excluding its training subjects."""

import shlex
from collections.abc import Iterable
from contextlib import suppress

from normsweep.datasets.catalog import Case, Catalog
from normsweep.datasets.importing.labels import format_class, format_label
from normsweep.datasets.importing.segments import normalize_name
from normsweep.datasets.orientation import get_axis_codes
from normsweep.datasets.store import Store
from normsweep.deployment.fingerprints import Fingerprints
from normsweep.deployment.model_card import InputSpec, ModelCard, has_xyz_axes
from normsweep.deployment.model_file import ExportedModel
from normsweep.deployment.stored_cases import StoredCase
from normsweep.utils.errors import DataError
from normsweep.utils.text import escape_text, format_count, format_list

_BINARY_FOREGROUND_LABELS = {(1,), (255,), (65535,)}


def check_compatibility(card: ModelCard, store: Store, notes: list[str]) -> list[int]:
    """Return the model's class index for each class of `store`, or raise DataError."""
    catalog, inputs = store.catalog, card.inputs
    if catalog.channels != card.architecture.channels:
        raise DataError(
            f"{store.path} has {format_count(catalog.channels, 'channel')}, and the model takes "
            f"{card.architecture.channels}. Import images with the same channels as in training."
        )
    _check_segment_values(card, store)
    # For each difference, the import options that remove it.
    fixes = {} if store.hash == card.origin.store_hash else _compare_axes(inputs, catalog, notes)
    names, trained = catalog.reading.channel_names, inputs.reading.channel_names
    if any(a != b and a in trained for a, b in zip(names, trained, strict=False)):
        order = f"{{channel:{'|'.join(trained)}}} in --images, or that order in its manifest"
        fixes[f"channel order ({', '.join(names)})"] = order
    if inputs.hounsfield and not catalog.hounsfield:
        fixes["intensities (the model requires CT in Hounsfield units)"] = "--hounsfield"
    if (classes := _map_classes(card, _match_class_names(card, store, notes), notes)) is None:
        actual, expected = _format_labels(catalog.labels), _format_labels(card.outputs.labels)
        options = _format_label_options(card, catalog) or f"masks whose labels are {expected}"
        fixes[f"labels ({actual}, not {expected})"] = options
    if fixes or classes is None:
        raise DataError(
            f"{store.path} differs from the model's store in {', '.join(fixes)}. "
            f"Import it again with {' and '.join(fixes.values())}."
        )
    return classes


def _compare_axes(inputs: InputSpec, catalog: Catalog, notes: list[str]) -> dict[str, str]:
    if inputs.planes and all(case.directions for case in catalog.cases if case.volume):
        return {}  # `StoredCase` reorients them
    actual, expected, is_xyz = catalog.slice_axis, inputs.slice_axis, has_xyz_axes(catalog)
    if inputs.planes and is_xyz and not catalog.provenance:
        return {"orientation (its release did not record any)": "this release"}
    if inputs.planes:
        notes.append(
            "This store records no orientation for some volumes, so they are used as stored. "
            f"The model's is {get_axis_codes(inputs.planes[0])}."
        )
    if actual is None or expected is None:
        return {}
    if is_xyz == inputs.axis_is_xyz:
        difference = f"--axis ({actual}, not {expected})"
        return {} if actual == expected else {difference: f"--axis {expected}"}
    if catalog.provenance and "axis" in catalog.provenance.options:
        return {}
    difference = f"axis order (its axis {actual} was inferred; the model's is axis {expected} of"
    return {f"{difference} another format)": "the --axis that gives the training plane"}


def select_unseen_cases(
    model: ExportedModel, store: Store, skip_seen: bool, unrelated_ids: bool, notes: list[str]
) -> list[StoredCase]:
    catalog, origin = store.catalog, model.card.origin
    subjects, is_own_store = set(catalog.subject_ids), store.hash == origin.store_hash
    if is_own_store and not origin.holdout:
        raise DataError(
            f"The model trained on every subject of {store.path}. Use a store of other subjects, "
            "or list some under `holdout` in the sweep file, then `run` and `export` again."
        )
    if is_own_store:
        notes.append("This is the model's own store: only its holdout is scored.")
        subjects = {s for index, s in enumerate(catalog.subject_ids) if index in origin.holdout}
    cases = [StoredCase(model.card, store, c) for c in catalog.cases if c.subject in subjects]
    by_image = {case.source.subject for case in cases if model.fingerprints.has_images(case)}
    by_id = set() if is_own_store else set(filter(model.fingerprints.has_subject, subjects))
    # A subject that matches by both id and image shows that the stores use the same ids.
    is_related = bool(by_id & by_image)
    seen = by_image if unrelated_ids and not is_related else by_image | by_id
    ids = escape_text(format_list(sorted(seen), 20))
    if seen and (not skip_seen or seen == subjects):
        matches = f"{format_count(len(seen), 'subject')} of {store.path} ({ids})"
        hint = "Use a store of other subjects." if seen == subjects else "Pass --skip-seen."
        if is_related or seen == by_image:
            raise DataError(f"The model trained on {matches}, possibly under other ids. {hint}")
        raise DataError(
            f"The model trained on subjects with the same ids as {matches}, so the scores could "
            f"be biased. {hint} If they are other people, pass --unrelated-ids."
        )
    if seen:
        notes.append(f"Skipped as training subjects: {ids}.")
    if collisions := sorted(by_id - seen):
        notes.append(f"Treated as other people than in training: {format_list(collisions, 20)}.")
    return [case for case in cases if case.source.subject not in seen]


def describe_seen_subjects(
    card: ModelCard, fingerprints: Fingerprints, store: Store, unrelated_ids: bool
) -> str | None:
    """The subjects of `store` that match `fingerprints`, and the remedy in a sweep."""

    def has_images(case: Case) -> bool:
        with suppress(DataError):  # the card's preprocessing may not apply to this store
            return fingerprints.has_images(StoredCase(card, store, case))
        return fingerprints.has_stored_images(store, case)

    by_image = {case.subject for case in store.catalog.cases if has_images(case)}
    by_id = set(filter(fingerprints.has_subject, store.catalog.subject_ids))
    if not (seen := by_image or (set() if unrelated_ids else by_id)):
        return None
    seen |= by_id if by_id & by_image else set()  # which shows that both use the same ids
    ids = escape_text(format_list(sorted(seen), 20))
    matches = f"{format_count(len(seen), 'subject')} of {store.path} ({ids})"
    hint = "Import that store again with --exclude for each."
    if by_image:
        return f"{matches}, possibly under other ids. {hint}"
    return (
        f"subjects with the same ids as {matches}. {hint} "
        "If they are other people, set `unrelated_ids: true`."
    )


def describe_partial_labels(cases: Iterable[StoredCase]) -> list[str]:
    partial = {
        c.source.subject for c in cases if c.source.count_ignored_pixels(c.store.truth(c.source))
    }
    subjects = format_count(len(partial), "subject")
    note = f"Ignored pixels count in no score: {subjects} scored on labelled pixels only."
    return [note] if partial else []


def _check_segment_values(card: ModelCard, store: Store) -> None:
    """Classes are matched by value, so a segment name must have the same one in both."""
    expected, actual = card.outputs.segment_values, store.catalog.segment_values
    shared = [name for name, value in actual.items() if value and name in expected]
    if conflicts := [name for name in shared if actual[name] != expected[name]]:
        values = ", ".join(f"{name} is {actual[name]}, not {expected[name]}" for name in conflicts)
        # A segment that the model does not know becomes background.
        options = shlex.join(f"--segment={name}={expected.get(name, 0)}" for name in actual)
        message = f"{store.path} numbers its segments differently from the model's store ({values})"
        raise DataError(escape_text(f"{message}. Import it again with {options}."))


def _match_class_names(card: ModelCard, store: Store, notes: list[str]) -> tuple[int, ...]:
    """For each class of `store`, the model's label of the same name, or else its own label."""
    catalog, model_names = store.catalog, card.outputs.class_names
    if store.hash == card.origin.store_hash:  # `name-classes` may have changed its names since
        return catalog.labels
    model_labels = {normalize_name(name): label for label, name in model_names.items()}
    targets = dict(zip(catalog.labels, catalog.labels, strict=True))
    for label, name in catalog.class_names.items():
        if normalize_name(name) == normalize_name(model_names.get(label, "")):
            continue
        targets[label] = target = model_labels.get(normalize_name(name), label)
        if target in model_names:
            notes.append(
                f"This store's label {format_label(label)} ({name}) is scored against the model's "
                f"{format_label(target)} ({model_names[target]})."
            )
    if len(set(targets.values())) < len(targets):
        actual, expected = (
            format_list([f"{format_label(n)}={format_class(n, names)}" for n in labels[1:]], 12)
            for labels, names in (
                (catalog.labels, catalog.class_names),
                (card.outputs.labels, model_names),
            )
        )
        raise DataError(
            f"{store.path} numbers its classes ({actual}) differently from the model's store "
            f"({expected}). Give each the model's name with `normsweep name-classes`."
        )
    return tuple(targets.values())


def _map_classes(card: ModelCard, actual: tuple[int, ...], notes: list[str]) -> list[int] | None:
    expected = card.outputs.labels
    if actual != expected and {actual[1:], expected[1:]} <= _BINARY_FOREGROUND_LABELS:
        notes.append(f"This store's label {actual[1]} is mapped to the model's {expected[1]}.")
        return [0, 1]
    if not set(actual) <= set(expected):
        return None
    if missing := [label for label in expected if label not in actual]:
        notes.append(
            f"No mask of this store has label {_format_labels((0, *missing))}, so the means are "
            "over fewer classes than the sweep's."
        )
    return [expected.index(label) for label in actual]


def _format_label_options(card: ModelCard, catalog: Catalog) -> str:
    labels, ignore_label = card.outputs.labels[1:], card.outputs.ignore_label
    options = [("--label", label) for label in labels if label in catalog.labels]
    if options and ignore_label is not None and ignore_label in catalog.labels:
        options.append(("--ignore-label", ignore_label))
    return " ".join(f"{name} {shlex.quote(format_label(label))}" for name, label in options)


def _format_labels(labels: tuple[int, ...]) -> str:
    return format_list([format_label(label) for label in labels[1:]], 12)
