"""`evaluate`: a model's scores on subjects that it has not seen."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from normsweep.datasets.case_view import map_classes
from normsweep.datasets.store import Store
from normsweep.deployment.compatibility import (
    check_compatibility,
    describe_partial_labels,
    select_unseen_cases,
)
from normsweep.deployment.inference import open_segmenter
from normsweep.deployment.model_file import read_model
from normsweep.deployment.score_table import build_score_table
from normsweep.deployment.stored_cases import describe_missed_foreground
from normsweep.resources.hardware import detect_machine
from normsweep.training.scoring import score_case
from normsweep.utils.progress_bar import track_progress


def evaluate(
    model: str | Path,
    store: str | Path,
    *,
    skip_seen: bool = False,
    unrelated_ids: bool = False,
    orientation: str | None = None,
    apply_crop: bool | None = None,
    tta: bool = False,
    cpus: int | None = None,
    gpus: int | None = None,
    trust_code: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """Score the holdout of the model's own store, or all of another store.

    Args:
        model: A file written by `export`.
        store: The model's geometry is applied to it. Foreground outside the crop counts as missed.
        skip_seen: Skip training subjects, instead of raising. They are matched by image and id.
        unrelated_ids: Do not match by id, because the ids of `store` denote other people.
        orientation, apply_crop, tta, trust_code: As in `predict`.

    Returns:
        Rows with a `level` of `case` (one for each case and class), `subject`, `class` and, last,
        `all`. Scores are NaN for a class that the truth lacks. `attrs["notes"]` has the messages.

    Raises:
        DataError: `store` is incompatible with the model, or contains training subjects.
        ModelError: `model` is invalid or untrusted.
    """
    exported, case_scores = read_model(Path(model), trust_code=trust_code), []
    notes: list[str] = []
    with Store(store) as dataset:
        inputs = exported.card.inputs
        if inputs.apply_crop is apply_crop is None:  # a store with the same crop confirms it
            apply_crop = dataset.catalog.preprocessing == inputs.preprocessing or None
        card = exported.card.apply_overrides(orientation, apply_crop)
        classes = check_compatibility(card, dataset, notes)
        dataset.verify()
        exported = replace(exported, card=card)
        cases = select_unseen_cases(exported, dataset, skip_seen, unrelated_ids, notes)
        with open_segmenter(exported, detect_machine(cpus, gpus), tta=tta) as segment_image:
            for stored in track_progress(cases, "cases", quiet=quiet):
                case, image = stored.oriented, stored.read_image()
                name = f"Case {case.id} of {dataset.path}"
                inputs.check_scale(image, name, has_foreground=case.foreground_pixels > 0)
                mask = segment_image(image, stored.window, case.original_shape, case.volume)
                truth = map_classes(stored.read_truth(), classes)
                case_scores.append(score_case(case, mask, truth, len(card.outputs.labels)))
        notes += describe_partial_labels(cases) + describe_missed_foreground(cases)
    labels, store_names = card.outputs.labels, dataset.catalog.class_names
    indices = zip(dataset.catalog.labels, classes, strict=True)
    class_names = {labels[index]: store_names[n] for n, index in indices if n in store_names}
    table = build_score_table(case_scores, labels, card.outputs.class_names | class_names, notes)
    oriented = {c.source.id: (c.oriented, c.oriented.slices) for c in cases}
    has_directions = any(c.source.directions for c in cases)
    notes += card.get_notes(oriented, has_directions and dataset.hash != card.origin.store_hash)
    return table
