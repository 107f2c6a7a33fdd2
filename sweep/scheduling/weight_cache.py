"""Keeps the first seed's fold weights of the leading configurations and LRs, for an ensemble.

The winner is unknown until the sweep ends, so as many candidates are kept as the limit allows.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from statistics import fmean

from normsweep.config.resolver import group_by_training
from normsweep.config.spec import Configuration, Sweep, Trial
from normsweep.storage.records import Record
from normsweep.storage.sweep_directory import SweepDirectory

MAX_CANDIDATES = 32
RUNNER_UP_GAP = 0.03  # in DSC; within it, another seed may change the order
_Candidate = tuple[str, float, int]  # the training key, LR and seed of an ensemble
_RunDscs = dict[tuple[int, int], float]  # by seed and fold


class WeightCache:
    def __init__(
        self, directory: SweepDirectory, sweep: Sweep, configurations: Mapping[str, Configuration]
    ) -> None:
        """`configurations` may gain LRs later."""
        self.directory, self.sweep, self.configurations = directory, sweep, configurations
        self.groups = group_by_training(sweep)
        self.training_keys = {k: training for training, keys in self.groups.items() for k in keys}
        self.min_dscs: tuple[float, ...] = ()  # by fold, once the cache is full
        self._sizes: dict[_Candidate, int] = {}  # of one fold, in bytes

    def add_weights(self, trial: Trial, content: bytes, records: Mapping[Trial, Record]) -> None:
        """Evicts before it writes, so the limit holds at all times."""
        trial = trial._replace(configuration=self.training_keys[trial.configuration])
        files = defaultdict(list)
        for kept in self.directory.list_artifacts("fold_weights"):
            files[_get_candidate(kept)].append(self.directory.get_path("fold_weights", kept))
        self._sizes[_get_candidate(trial)] = len(content)
        for candidate in files.keys() - self._sizes.keys():  # from an earlier run
            self._sizes[candidate] = files[candidate][0].stat().st_size
        sizes = {c: self._sizes[c] for c in (*files, _get_candidate(trial))}
        evicted = self._select_evicted(sizes, records)
        for candidate in evicted:
            for path in files[candidate]:
                path.unlink(missing_ok=True)
        if _get_candidate(trial) not in evicted:
            self.directory.write_artifact("fold_weights", trial, content)

    def _select_evicted(
        self, sizes: Mapping[_Candidate, int], records: Mapping[Trial, Record]
    ) -> list[_Candidate]:
        """`sizes` are of one fold. A candidate reserves the space of all its folds."""
        max_bytes = self.sweep.settings.resources.weights_gb * 1e9 / len(self.sweep.folds)
        if len(sizes) <= MAX_CANDIDATES and sum(sizes.values()) <= max_bytes:
            return []
        dscs = {candidate: self._collect_dscs(candidate, records) for candidate in sizes}
        kept, evicted = list[_Candidate](), []
        for candidate in _order_candidates(dscs, len(self.sweep.folds)):
            if len(kept) < MAX_CANDIDATES and sizes[candidate] <= max_bytes:
                kept.append(candidate)
                max_bytes -= sizes[candidate]
            else:
                evicted.append(candidate)
        if any(dscs[candidate] for candidate in evicted):
            runs = product(self.sweep.settings.seeds[:1], self.sweep.fold_numbers)
            self.min_dscs = tuple(
                min((dscs[c][run] for c in kept if run in dscs[c]), default=0) - RUNNER_UP_GAP
                for run in runs
            )
        return evicted

    def _collect_dscs(self, candidate: _Candidate, records: Mapping[Trial, Record]) -> _RunDscs:
        """Of its best row. Empty if the sweep file no longer has its settings, LR or first seed."""
        (training_key, lr, first_seed), dscs = candidate, defaultdict[tuple[int, int], float](float)
        keys = self.groups.get(training_key, ()) if first_seed == self.sweep.all_seeds[0] else ()
        keys = [key for key in keys if lr in self.configurations[key].lrs]
        for key, seed, fold in product(keys, self.sweep.search_seeds, self.sweep.fold_numbers):
            if (record := records.get(Trial(key, lr, fold, seed))) and record.is_finished:
                dscs[seed, fold] = max(dscs[seed, fold], record.best_dsc)
        return dict(dscs)


def _get_candidate(trial: Trial) -> _Candidate:
    return trial.configuration, trial.lr, trial.seed


def _order_candidates(dscs: Mapping[_Candidate, _RunDscs], fold_count: int) -> list[_Candidate]:
    """Best first, by the mean gap to each run's best DSC: not all have finished the same folds.

    Unfinished folds count as RUNNER_UP_GAP better, since an eviction cannot be reversed.
    """
    best = defaultdict[tuple[int, int], float](float)
    for runs in dscs.values():
        for run, dsc in runs.items():
            best[run] = max(best[run], dsc)

    def compute_gap(runs: _RunDscs) -> float:
        gap = fmean(best[run] - dsc for run, dsc in runs.items()) if runs else math.inf
        return gap - RUNNER_UP_GAP * max(0, 1 - len(runs) / fold_count)

    return sorted(dscs, key=lambda candidate: (compute_gap(dscs[candidate]), candidate))
