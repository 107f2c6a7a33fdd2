"""The paired difference between another tool's scores and those of a sweep's leader."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from normsweep.analysis.external import count_unscored_runs, select_external_scores
from normsweep.analysis.ranking import rank_rows
from normsweep.analysis.results import Results
from normsweep.analysis.row_verdicts import has_multiple_lrs
from normsweep.config.distance_units import OVERLAP_METRICS, get_distance_unit
from normsweep.datasets.catalog import describe_cut_foreground
from normsweep.datasets.store import Store
from normsweep.storage.records import METRICS
from normsweep.training.scoring import CaseScore, summarize_scores
from normsweep.utils.errors import SweepError
from normsweep.utils.text import format_count, format_list
from normsweep.verdicts import compute_interval

COMPARISON_LEVELS = ("masks", "leader", "difference", "ci_low", "ci_high")
_OMISSIONS = (
    "The interval covers the choice of subjects and the leader's training runs. It leaves out the "
    "other tool's run-to-run variation, as the masks are one run. It also cannot show whether that "
    "tool was trained or tuned on these subjects, which would inflate its scores."
)


class Leader:
    """The first row of a sweep's ranking, with its scores on `store`.

    Raises:
        SweepError: The sweep has no ranked row, or did not score `store`.
    """

    def __init__(self, directory: str | Path, store: Store) -> None:
        results = Results.from_directory(directory)
        sweep, self._catalog = results.sweep, store.catalog
        selections = [row.selection for row in rank_rows(results) if row.selection]
        if not selections:
            raise SweepError(f"--against {directory} has no finished row. Run the sweep.")
        leader, self._notes = selections[0], results.notes
        self.name = sweep.format_row_name(leader.configuration, leader.bn_stats)
        self._lrs_picked = has_multiple_lrs(selections) and not leader.is_held_out
        if store.hash != sweep.store_hash:
            external = next(
                (s for s in sweep.external_stores if s.content_hash == store.hash), None
            )
            if not external or count_unscored_runs(leader, external):
                raise SweepError(
                    f"--against {directory} has no scores on {store.path} (content hash "
                    f"{store.hash[:12]}). Pass its own store, {sweep.settings.store}, or add this "
                    "one to its `test_stores` and run it."
                )
            leader = select_external_scores(leader, external)
            self._notes += [f"For the leader: {note}" for note in external.notes]
        else:
            cases = (case for case in store.catalog.cases if case.subject in leader.subject_ids)
            self._notes += [f"For the leader: {note}" for note in describe_cut_foreground(cases)]
            if selections[1:]:
                self._notes.append(
                    f"The leader is the best of {len(selections)} rows on these subjects, which "
                    "favours it."
                )
        self._selection = leader

    def compare_scores(
        self, case_scores: Sequence[CaseScore], notes: list[str]
    ) -> list[dict[str, Any]]:
        """A row for each of COMPARISON_LEVELS. Differences are the masks' minus the leader's."""
        selection, scores = self._selection, summarize_scores(case_scores)
        scored_ids = {score.case.id for score in case_scores}
        partial = {c.subject for c in self._catalog.cases if c.id not in scored_ids}
        dscs = zip(scores.subjects, scores.metrics["dsc"], strict=True)
        own = {subject: n for n, (subject, dsc) in enumerate(dscs) if dsc is not None}
        columns = {
            s: n for n, s in enumerate(selection.subject_ids) if s in own and s not in partial
        }
        if not columns:
            raise SweepError(
                "--against: the masks cover none of the leader's subjects "
                f"({format_list(selection.subject_ids)}) completely. For a holdout, `export` the "
                "leader and `evaluate` it."
            )
        if omitted := sorted(own.keys() - columns.keys()):
            notes.append(
                f"The comparison omits {format_count(len(omitted), 'subject')} without the "
                f"leader's scores or without a mask for every case: {format_list(omitted)}."
            )
        cases = (s.case for s in case_scores if s.case.subject in columns)
        units = {get_distance_unit(case) for case in cases if case.foreground_pixels}
        shared = {"subjects": len(columns), "unit": min(units) if len(units) == 1 else None}
        rows: list[dict[str, Any]] = [{"level": level, **shared} for level in COMPARISON_LEVELS]
        folds = selection.subject_folds[:, list(columns.values())]
        for metric in METRICS if shared["unit"] else OVERLAP_METRICS:
            other = np.array([scores.metrics[metric][own[subject]] for subject in columns], float)
            leader = selection.get_subject_scores(metric)[:, list(columns.values())]
            bound = math.inf if metric == "hd95" else 1
            interval = compute_interval(other - leader, folds, (-bound, bound), self._lrs_picked)
            for row, value in zip(rows, (other.mean(), leader.mean(), *interval), strict=True):
                row[metric] = value
        has_interval = rows[-1]["dsc"] is not None
        notes += self._notes
        notes.append(_OMISSIONS if has_interval else "One subject or run gives no interval.")
        return rows
