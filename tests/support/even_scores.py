"""Scores for mock trials."""

from normsweep.storage.records import METRICS, Scores


def even_scores(subjects):
    """0.5 for every subject, in every scoring mode."""
    scores = Scores(
        subjects=subjects,
        metrics=dict.fromkeys(METRICS, (0.5,) * len(subjects)),
        class_dscs=((0.5,),) * len(subjects),
        slice_dsc_mean=0.5,
        slice_dsc_std=0,
        false_positive_cases=0,
        false_positive_pixels=0,
    )
    return dict.fromkeys(("all", "train", "test"), scores)
