import math
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from normsweep.verdicts import FAMILY_ERROR_RATE, compute_verdicts, contrast, find_collapsed_runs

simulation = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "verdicts.py"))
)
SCENARIOS = simulation.SCENARIOS
FOLDS = np.arange(45) % 3


def sample_scores(levels, seeds=3, run_noise=0.01):
    rng = np.random.default_rng(0)
    runs = rng.normal(0, run_noise, (len(levels), seeds, 3))
    return np.reshape(levels, (-1, 1, 1)) + runs[..., FOLDS] + rng.normal(0, 0.05, 45)


def get_labels(verdicts):
    return [verdict.verdict for verdict in verdicts]


@pytest.mark.parametrize(("rows", "seeds"), [(2, 3), (6, 5), (24, 2)])
@pytest.mark.parametrize(
    "scenario", ["unequal noise", "one noisy row", "5% of runs collapse", "LR picked from a peak"]
)
def test_equal_rows_are_rarely_labelled_worse(scenario, rows, seeds):
    assert simulation.measure_false_worse(SCENARIOS[scenario], rows, seeds, 1000) <= 0.05


def test_a_split_for_each_seed_removes_the_false_worse_from_fold_effects():
    scenario = replace(SCENARIOS["equal noise"], fold_effect=0.02)
    fixed, resplit = (
        simulation.measure_false_worse(replace(scenario, resplit=resplit), 6, 5, 200)
        for resplit in (False, True)
    )
    assert resplit <= 0.05 < 0.15 < fixed


@pytest.mark.slow
def test_the_adaptive_search_finds_small_gaps_and_few_false_ones():
    scenario, gaps = SCENARIOS["LR picked from a peak"], simulation.GAPS
    outcome = simulation.measure_adaptive(scenario, gaps, 40)
    assert outcome.is_worse[:, gaps == 0.03].mean() >= 0.8
    assert outcome.is_worse[:, gaps == 0].any(axis=1).mean() <= 0.05
    assert outcome.budget_fraction.max() <= 1
    unlucky = simulation.ADAPTIVE_SCENARIOS["one good LR against 6"]
    assert simulation.measure_adaptive(unlucky, np.zeros(6), 100).is_worse.any(1).mean() <= 0.05


def test_noise_that_a_rows_lrs_share_gives_no_excess_of_false_worse():
    scenario = simulation.ADAPTIVE_SCENARIOS["100 subjects, large fold effects"]
    # The target is 0.05, with a standard error of 0.03 here. Noise between LRs alone gives 0.23.
    assert simulation.measure_adaptive(scenario, np.zeros(24), 60).is_worse.any(1).mean() <= 0.1


def test_a_test_over_subjects_alone_has_excess_false_positives():
    samples = simulation.sample_sweeps(SCENARIOS["unequal noise"], 2, 3, 200)
    assert np.mean([stats.ttest_rel(*s.mean(axis=1)).pvalue < 0.05 for s, _ in samples]) > 0.15


@pytest.mark.parametrize("scenario", ["unequal noise", "subjects matter most"])
def test_intervals_cover_about_95_percent(scenario):
    for seeds in (1, 3):
        assert 0.93 < simulation.measure_coverage(SCENARIOS[scenario], seeds, 600) < 0.97
    assert 0.93 < simulation.measure_contrast_coverage(SCENARIOS[scenario], 3, 1000) < 0.97


def test_more_seeds_increase_power():
    actual = [
        simulation.measure_power(SCENARIOS["equal noise"], 2, seeds, 300, 0.03)
        for seeds in (2, 3, 5)
    ]
    assert 0.25 < actual[0] < actual[1] < actual[2] > 0.75


def test_with_run_noise_alone_a_contrast_is_the_paired_t_interval_over_runs():
    runs = np.random.default_rng(1).normal(0.8, 0.03, (2, 4, 1))
    scores, folds = np.repeat(runs, 10, axis=2), np.zeros(10, int)
    expected = stats.ttest_rel(*runs[..., 0])
    actual = contrast(*scores, folds, lrs_picked=False)
    assert actual[1:] == pytest.approx(expected.confidence_interval())
    runner_up = max(
        compute_verdicts(scores, folds, lrs_picked=False), key=lambda verdict: verdict.gap
    )
    low, high = expected.confidence_interval(1 - FAMILY_ERROR_RATE)
    assert runner_up.gap_high - runner_up.gap_low == pytest.approx(high - low)


def test_with_subject_noise_alone_a_contrast_is_the_paired_t_interval_over_subjects():
    subjects = np.random.default_rng(1).normal(0.8, 0.03, (2, 1, 20))
    actual = contrast(*np.repeat(subjects, 3, axis=1), np.zeros(20, int))
    assert actual[1:] == pytest.approx(stats.ttest_rel(*subjects[:, 0]).confidence_interval())


def test_verdicts_of_three_rows():
    scores = sample_scores([0.6, 0.85, 0.85])
    scores[2] = scores[1, ::-1] - 0.005  # the same runs in another order, a little lower
    verdicts = compute_verdicts(scores, FOLDS)
    assert get_labels(verdicts) == ["worse", "best", "tied"]
    assert [v.mean for v in verdicts] == pytest.approx(scores.mean(axis=(1, 2)))
    assert 0 < verdicts[0].gap_low < 0.25 < verdicts[0].gap_high


def test_lower_can_be_better():
    verdicts = compute_verdicts(
        sample_scores([0.2, 0.9]) * 30, FOLDS, higher_is_better=False, bounds=(0, math.inf)
    )
    assert get_labels(verdicts) == ["best", "worse"]
    assert verdicts[1].gap_low < 21 < verdicts[1].gap_high


def test_one_seed_is_unknown_however_large_the_gap():
    scores = sample_scores([0.9, 0.2], seeds=1)
    assert {(v.verdict, v.advice) for v in compute_verdicts(scores, FOLDS)} == {
        ("unknown", "add seeds")
    }
    assert contrast(*scores, FOLDS).low is None


def test_an_interval_too_wide_for_a_tie_has_advice():
    scores = sample_scores([0.85, 0.84])
    scores[1, 0, FOLDS == 0] = 0
    assert compute_verdicts(scores, FOLDS)[1].advice == "add seeds"
    assert compute_verdicts(scores, FOLDS, seed_trial_count=6)[1].trials_needed >= 6
    few = np.repeat([[[0.9, 0.5, 0.9, 0.5]], [[0.5, 0.9, 0.5, 0.8]]], 3, axis=1)
    assert compute_verdicts(few, [1, 1, 2, 2])[1].advice == "add subjects"
    assert compute_verdicts(few, [1, 1, 2, 2], seed_trial_count=4)[1].subjects_needed > 4


def test_a_fold_on_which_every_seed_collapsed_is_inconclusive():
    scores = sample_scores([0.85, 0.85], seeds=2)
    scores[1][:, FOLDS == 0] = 0
    assert get_labels(compute_verdicts(scores, FOLDS)) == ["best", "unknown"]


@pytest.mark.filterwarnings("error")
def test_identical_rows_tie_and_cost_no_power():
    scores = sample_scores([0.85, 0.8, 0.7, 0])
    scores[3] = 0
    original, doubled = (
        compute_verdicts(scores, FOLDS),
        compute_verdicts(np.concatenate([scores, scores]), FOLDS),
    )
    assert doubled[:4] == original
    assert (doubled[4].verdict, doubled[4].gap_low, doubled[4].gap_high) == ("tied", 0, 0)
    assert (original[3].verdict, original[3].ci_low, original[3].ci_high) == ("worse", 0, 0)


def test_no_row_is_best_if_all_score_zero():
    assert get_labels(compute_verdicts(np.zeros((2, 3, 45)), FOLDS)) == ["unknown", "unknown"]


def test_a_subject_without_scores_is_dropped_but_a_single_nan_is_rejected():
    scores = sample_scores([0.85, 0.8])
    scores[..., 0] = np.nan
    assert compute_verdicts(scores, FOLDS) == compute_verdicts(scores[..., 1:], FOLDS[1:])
    scores[0, 0, 1] = np.nan
    with pytest.raises(ValueError, match="finite"):
        compute_verdicts(scores, FOLDS)


def test_collapsed_runs_are_dead_or_far_below_their_rows_best():
    scores = sample_scores([0.85, 0.3, 0])
    scores[0, 1, FOLDS == 2] = 0.3
    scores[2] = 0.01
    expected = np.zeros((3, 3, 3), bool)
    expected[0, 1, 2] = expected[2] = True
    assert find_collapsed_runs(scores, FOLDS + 1).tolist() == expected.tolist()


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 8), st.integers(1, 8), st.integers(0))
def test_any_design_gives_valid_intervals_in_any_subject_order(rows, seeds, n, folds, seed):
    rng = np.random.default_rng(seed)
    scores, folds, order = rng.random((rows, seeds, n)), np.arange(n) % folds, rng.permutation(n)
    for one, other in zip(
        compute_verdicts(scores, folds),
        compute_verdicts(scores[..., order], folds[order]),
        strict=True,
    ):
        assert vars(one) == pytest.approx(vars(other))
        assert one.ci_low is None or 0 <= one.ci_low <= one.mean <= one.ci_high <= 1
        assert (one.verdict == "worse") == (one.gap_low is not None and one.gap_low > 0)
        assert (one.verdict == "unknown") == (one.advice is not None)
