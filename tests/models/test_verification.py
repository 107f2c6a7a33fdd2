import math
from dataclasses import replace

import pytest
import torch
from reference import Problem

from normsweep.models import verification

PROBLEM = Problem("in", features=8)


def measure_changes(engine):
    trainings = [PROBLEM.create_training(seed) for seed in range(verification.MEMBER_COUNT)]
    return verification.measure_changes(engine, trainings)


def measure_references(problem):
    problems = problem, replace(problem, precision="bf16")
    return [measure_changes(problem.create_engine("eager")) for problem in problems]


@pytest.fixture(scope="module")
def references():
    return measure_references(PROBLEM)


def find_mismatches(engine, references):
    ratios = verification.get_error_ratios(measure_changes(engine), *references)
    return {name for name, ratio in ratios.items() if not ratio <= 1}


def test_a_correct_step_passes(references):
    assert not find_mismatches(PROBLEM.create_engine("eager", 2), references)


@pytest.mark.parametrize("factor", [0, 2, math.nan])
@pytest.mark.parametrize("name", ["down.0.0.weight", "down.2.4.bias", "up.1.1.weight", "head.bias"])
def test_a_wrong_gradient_of_one_small_tensor_fails(references, name, factor):
    engine = PROBLEM.create_engine("eager")
    engine.learner.parameters[name].register_hook(lambda gradient: gradient * factor)
    assert name in find_mismatches(engine, references)


def test_adamw_passes_with_rounding_errors_and_fails_with_a_wrong_gradient():
    problem, generator = replace(PROBLEM, optimizer="adamw"), torch.Generator().manual_seed(0)
    references = measure_references(problem)

    def add_noise(gradient):
        noise = torch.randn(gradient.shape, generator=generator)
        return gradient + 0.01 * gradient.square().mean().sqrt() * noise

    engine = problem.create_engine("eager")
    for parameter in engine.learner.parameters.values():
        parameter.register_hook(add_noise)
    assert not find_mismatches(engine, references)
    engine.learner.parameters["up.1.1.weight"].register_hook(lambda gradient: gradient * 2)
    assert {"up.1.1.weight", "momentum/up.1.1.weight"} <= find_mismatches(engine, references)


@pytest.mark.parametrize("field", ["samples", "lrs"])
def test_an_input_that_is_frozen_at_the_first_step_fails(references, field):
    engine = PROBLEM.create_engine("eager")
    train = engine.train_segments

    def train_frozen(segments):
        values = getattr(segments[0], field)
        values[:] = values[:1]
        return train(segments)

    engine.train_segments = train_frozen
    assert find_mismatches(engine, references)


def test_a_wrong_loss_fails(references):
    changes = references[0] | {"loss": references[0]["loss"] * torch.tensor([1, 1.1])}
    assert verification.get_error_ratios(changes, *references)["loss"] > 1


def test_a_reference_that_is_not_finite_fails(references):
    fp32, bf16 = references
    bf16 = bf16 | {"loss": bf16["loss"] * math.nan}
    assert verification.get_error_ratios(fp32, fp32, bf16)["loss"] > 1


def test_velocities_are_not_compared_without_momentum():
    changes = measure_changes(Problem("in", features=8, momentum=0).create_engine("eager"))
    assert changes.keys() == {"loss", *PROBLEM.create_network().state_dict()}
