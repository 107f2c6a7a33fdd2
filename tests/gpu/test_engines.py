"""What only a CUDA GPU can show. These need neither Ray nor MONAI."""

import math
from dataclasses import replace

import pytest
import torch
from reference import NORMS, Problem
from tiny import assert_bf16_is_within_seed_noise, get_outcomes, run_tiny_sweep, write_sweep_file

import normsweep
from normsweep.models import verification
from normsweep.models.optimizers import SQUARE_PREFIX
from normsweep.models.training import train_population
from normsweep.resources.estimates import ResourceRequest
from normsweep.training import engine_selection
from normsweep.training.engine_selection import StepMeasurement
from normsweep.training.torch_settings import use_training_settings
from normsweep.training.worker import Worker

pytestmark = pytest.mark.gpu
CUSTOM_CODE = """
from torch import nn

class Synchronizing(nn.Module):
    def forward(self, x):
        return x + 0 * x.sum().item()

def create_dropout(channels):
    return nn.Dropout(0.3)

def create_synchronizing(channels):
    return Synchronizing()
"""


@pytest.fixture(autouse=True)
def apply_training_settings():
    with use_training_settings(ResourceRequest(1, 1)):
        yield


@pytest.mark.parametrize(
    ("norm", "variant"), [*((norm, "captured") for norm in NORMS), ("bn", "compiled")]
)
def test_the_torch_engine_trains_like_the_plain_loop(norm, variant):
    problem = Problem(norm, levels=2, device="cuda")
    trainings = [problem.create_training(n, 6 - n, 0.05 / (1 + n)) for n in range(3)]
    problem.assert_matches_plain_loop(problem.create_engine(variant, 2), trainings)


@pytest.mark.parametrize("optimizer", ["nesterov", "adamw"])
def test_a_captured_step_follows_each_optimizer_with_clipping(optimizer):
    problem = Problem("ln", levels=2, optimizer=optimizer, clip_norm=0.2, device="cuda")
    trainings = [problem.create_training(n, 6 - n, 0.01 / (1 + n)) for n in range(3)]
    if optimizer == "adamw":
        # From 0, its divisor is 1e-8 for a zero gradient, so rounding errors move the weight.
        for state in (training.state for training in trainings):
            state |= {SQUARE_PREFIX + name: torch.full_like(w, 1e-10) for name, w in state.items()}
    problem.assert_matches_plain_loop(problem.create_engine("captured", 2), trainings)


@pytest.mark.parametrize("variant", ["triton", "captured"])
def test_a_result_depends_on_neither_the_slot_nor_the_other_members(variant):
    problem = Problem("bn", 2, (1, 256, 256), 6, 16, precision="bf16", device="cuda")
    alone, *copies = (problem.create_training(0, 30) for _ in range(3))
    diverged, other = problem.create_training(1, 30), problem.create_training(2, 45, lr=0.5)
    diverged.state["down.0.0.weight"].fill_(math.nan)
    train_population(problem.create_engine(variant), [alone])
    train_population(problem.create_engine(variant, 3), [diverged, other, *copies])
    assert (diverged.stop_reason, other.stop_reason, len(other.losses)) == ("diverged", None, 45)
    for copy in copies:
        assert copy.losses == alone.losses
        torch.testing.assert_close(copy.state, alone.state, atol=0, rtol=0)


def test_offsets_beyond_32_bits():
    """The last slots begin after element 2**31 of every activation."""
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of free GPU memory")
    problem = Problem("in", 32, (1, 256, 256), 1, 16, precision="bf16", device="cuda")
    trainings = [problem.create_training(0, 2) for _ in range(66)]
    engine = problem.create_engine("triton", len(trainings))
    assert max(block.source.x.value.numel() for block in engine.blocks) > 2**31
    train_population(engine, trainings)
    torch.testing.assert_close(trainings[-1].state, trainings[0].state, atol=0, rtol=0)
    del engine
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(norm, 2, (1, 256, 256), 6, 16) for norm in NORMS),
        Problem("gn", 3, (3, 72, 88), 3, 24, classes=5, dice_weight=1, weight_decay=0.01),
        Problem("in", 2, (1, 256, 256), 6, 16, optimizer="adamw", weight_decay=0.01),
        Problem("in", 2, (1, 256, 256), 6, 16, optimizer="nesterov", clip_norm=0.5),
    ],
    ids=lambda problem: f"{problem.norm}-{problem.features}-{problem.optimizer}",
)
def test_the_triton_engine_in_bf16_is_as_exact_as_pytorch(problem):
    fp32 = replace(problem, device="cuda")
    bf16 = replace(fp32, precision="bf16")
    trainings = [fp32.create_training(seed) for seed in range(verification.MEMBER_COUNT)]
    engines = (
        bf16.create_engine("triton", 2),
        fp32.create_engine("eager"),
        bf16.create_engine("eager"),
    )
    changes = [verification.measure_changes(engine, trainings) for engine in engines]
    ratios = verification.get_error_ratios(*changes)
    assert {name: ratio for name, ratio in ratios.items() if not ratio <= 1} == {}


@pytest.mark.parametrize("engine", ["triton", "torch"])
@pytest.mark.parametrize("norm", ["bn", "in"])
def test_bf16_scores_within_the_seed_noise_of_fp32(tmp_path, norm, engine):
    assert_bf16_is_within_seed_noise(tmp_path, gpus=1, norms=norm, resources={"engine": engine})


@pytest.mark.parametrize("engine", ["triton", "torch"])
def test_a_sweep_names_its_engine_and_does_not_synchronize_within_a_segment(
    tmp_path, phantoms, engine
):
    keys = {"lrs": [1e20, 0.1], "norms": "none", "resources": {"engine": engine}}
    results = run_tiny_sweep(tmp_path, phantoms, gpus=1, **keys)
    records = results.records.values()
    assert {(record.lr, record.status) for record in records} == {(1e20, "diverged"), (0.1, "done")}
    assert {(r.environment["engine"], r.environment.get("note")) for r in records} == {
        (engine, None)
    }
    selector = Worker(results.sweep, phantoms, ResourceRequest(1, 1)).get_selector(
        results.sweep.configurations[0]
    )
    segments = {0: selector.trainer.create_run(1, 0, 0.1).get_next_segment(10)}
    train_segments = selector.get_engine(1).train_segments
    train_segments(segments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_segments(segments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("engine", "norms", "standardized"),
    [("triton", "in", False), ("torch", ["frn", "brn", "sn"], False), ("torch", "in", True)],
)
def test_every_option_passes_the_check_of_its_engine(
    tmp_path, phantoms, engine, norms, standardized
):
    train = {"steps": 4, "optimizer": "adamw", "schedule": "cosine", "clip_norm": 1}
    train |= {"flip": "both", "elastic": 0.03, "noise": 0.1, "patch_size": 16}
    model = {"levels": 2, "features": 4, "context_slices": 1}
    model["weight_standardization"] = standardized
    keys = {"norms": norms, "lrs": 0.001, "resources": {"engine": engine}}
    results = run_tiny_sweep(tmp_path, phantoms, gpus=1, model=model, train=train, **keys)
    assert {
        (record.status, record.environment["engine"], record.environment.get("note"))
        for record in results.records.values()
    } == {("done", engine, None)}


def test_dropout_in_a_population_equals_dropout_alone(tmp_path, phantoms, monkeypatch):
    # So small a network may be no faster in a population.
    monkeypatch.setattr(
        engine_selection, "measure_throughput", lambda _, __, slots: StepMeasurement(1, slots)
    )
    (tmp_path / "custom.py").write_text(CUSTOM_CODE)
    keys = {"norms": "custom:create_dropout", "train": {"steps": 30}}
    together = run_tiny_sweep(tmp_path, phantoms, gpus=1, **keys)
    alone = run_tiny_sweep(tmp_path, phantoms, "alone", 1, resources={"gpus_per_trial": 1}, **keys)
    for trial, record in together.records.items():
        assert record.shared and "note" not in record.environment
        assert get_outcomes(alone)[trial] == get_outcomes(together)[trial] | {"shared": False}


def test_a_step_that_cannot_be_captured_falls_back_to_the_eager_one(tmp_path, phantoms):
    (tmp_path / "custom.py").write_text(CUSTOM_CODE)
    stream = torch.cuda.current_stream()
    records = run_tiny_sweep(
        tmp_path, phantoms, gpus=1, norms="custom:create_synchronizing"
    ).records.values()
    assert [record.status for record in records] == ["done"] * 3
    assert all("without the captured step" in record.environment["note"] for record in records)
    assert torch.cuda.current_stream() == stream


def test_plan_and_export_run_on_the_selected_engine(tmp_path, phantoms):
    keys = {"lrs": 0.3, "model": {"levels": 2, "features": 8}, "train": {"steps": 200}}
    table = normsweep.plan(write_sweep_file(tmp_path, phantoms, **keys), tmp_path / "out", gpus=1)
    assert table.trials.tolist() == [3] and 0 < table.worker_seconds[0] < 600
    directory = run_tiny_sweep(tmp_path, phantoms, gpus=1, **keys).directory.path
    summary = normsweep.export(directory, tmp_path / "model.safetensors", gpus=1, quiet=True)
    assert summary.training_dsc[0] > 0.4
