from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from normsweep.datasets import DataError
from normsweep.datasets.catalog import CaseMetadata
from normsweep.datasets.folds import split_subjects


def create_cases(subjects, **fields):
    return [
        CaseMetadata(id=f"{s}/{frame}", subject=s, **{name: v[n] for name, v in fields.items()})
        for n, s in enumerate(subjects)
        for frame in range(2)
    ]


@given(st.lists(st.text(), min_size=7, unique=True), st.integers(2, 5), st.integers(0, 99))
def test_folds_partition_the_subjects_evenly_whatever_their_order(subjects, folds, seed):
    split = split_subjects(create_cases(subjects), folds, seed, holdout=subjects[:2])
    assert sorted(s for fold in split for s in fold) == sorted(subjects[2:])
    assert len(split) == folds and max(map(len, split)) - min(map(len, split)) <= 1
    assert split == split_subjects(create_cases(subjects[:1:-1]), folds, seed)


def test_another_seed_is_another_split():
    subjects = create_cases(list("abcdefghijkl"))
    assert len({split_subjects(subjects, 3, seed) for seed in range(5)}) == 5


def test_each_stratum_is_spread_over_the_folds():
    split = split_subjects(create_cases(list("abcdefghi"), stratum="xyzxyzxyz"), 3, 0)
    assert all(Counter(ord(s) % 3 for s in fold) == {0: 1, 1: 1, 2: 1} for fold in split)


def test_assigned_folds_are_kept():
    cases = create_cases(list("abcd"), fold=[2, 1, 2, 2])
    assert split_subjects(cases, 2, 0) == (("b",), ("a", "c", "d"))
    with pytest.raises(DataError, match="set `folds: 2`"):
        split_subjects(cases, 3, 0)
    with pytest.raises(DataError, match="but not for c"):
        split_subjects(create_cases(list("abc"), fold=[1, 2, None]), 2, 0)
