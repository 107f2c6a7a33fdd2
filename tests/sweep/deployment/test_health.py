import pytest
from threshold_models import create_block_scan
from tiny import run_tiny_sweep, write_case_store

import normsweep
from normsweep.deployment import retraining
from normsweep.deployment.retraining import ReferenceScores


@pytest.mark.parametrize(
    ("sweep_dscs", "dsc", "is_lost"),
    [
        ([0.13, 0.3, 0.55], 0.006, True),
        ([0.13, 0.3, 0.55], 0.2, False),
        ([0.0, 0.0, 0.6], 0.01, True),  # runs that lost the class set no threshold
        ([0.06, 0.9, 0.9], 0.1, True),
        ([0.0, 0.01, 0.02], 0.0, False),  # the sweep never learnt it either
        ([], 0.0, False),
    ],
)
def test_each_class_is_compared_with_the_sweeps_runs(sweep_dscs, dsc, is_lost):
    expected = ReferenceScores([0.6], [0.1], {1: [0.9], 7: sweep_dscs})
    message = expected.find_lost_classes({1: 0.95, 7: dsc})
    assert bool(message) == is_lost
    assert not is_lost or (f"label 7: {dsc:.3f}" in message and "label 1" not in message)


@pytest.mark.parametrize(("loss", "is_collapsed"), [(-0.9, False), (-0.5, False), (-0.3, True)])
def test_a_negative_loss_has_a_margin_too(loss, is_collapsed):
    expected = ReferenceScores([0.85, 0.9], [-0.9, -0.8])
    assert bool(expected.detect_collapse(0.8, loss)) == is_collapsed


@pytest.mark.slow
def test_export_retries_a_run_that_lost_one_class(tmp_path, monkeypatch, caplog):
    cases = {f"p{seed}": create_block_scan(seed, (4, 24, 24), classes=3) for seed in range(4)}
    train = {"steps": 150, "rotate_max": 0, "dice_weight": 1}
    store = write_case_store(tmp_path / "s.h5", cases)
    results = run_tiny_sweep(
        tmp_path, store, folds=2, train=train, model={"levels": 2, "features": 8}
    )
    train_with_progress, trainings = retraining.train_with_progress, []

    def suppress_class_in_first_run(engine, training, quiet):
        train_with_progress(engine, training, quiet)
        if not trainings:
            training.state["head.bias"][2] = -1e4
        trainings.append(training)

    monkeypatch.setattr(retraining, "train_with_progress", suppress_class_in_first_run)
    table = normsweep.export(results.directory.path, tmp_path / "model", cpus=1, gpus=0, quiet=True)
    assert table.seed[0] == 1
    assert "seed 0 lost a class. DSC on its training cases for label 2: 0.000" in caplog.text
