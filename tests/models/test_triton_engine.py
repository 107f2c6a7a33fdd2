"""The Triton kernels against PyTorch: on a GPU if there is one, otherwise in the interpreter."""

import math
from dataclasses import replace

import pytest
import torch
from reference import NORMS, Problem
from torch import nn

from normsweep.models import ModelError, UNet
from normsweep.models.layer_graph import trace_layers
from normsweep.models.training import train_population

# Older interpreters fail on a run-time loop bound with a recent NumPy.
pytest.importorskip("triton", minversion=None if torch.cuda.is_available() else "3.9")

from normsweep.models.triton_tilings import Tiling, fit_tiling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = Problem("in", batch_size=1, shape=(1, 6, 4), levels=2, device=DEVICE)


def force_tiling(tiling, strip=None):
    def select_tiling(shape, kind):
        use_strip = strip and shape.stride == 1 and kind != "weight gradient"
        return fit_tiling(shape, kind, strip if use_strip else tiling)

    return select_tiling


@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_trains_like_the_plain_loop(norm):
    problem = replace(
        SMALL, norm=norm, batch_size=2, features=6
    )  # GN's groups have 3 and 6 channels
    problem.assert_matches_plain_loop(
        problem.create_engine("triton"), [problem.create_training(0, 1, lr=0.5)]
    )


@pytest.mark.slow
def test_members_have_their_own_lr_samples_and_length_with_every_train_option():
    options = {"momentum": 0.5, "weight_decay": 0.1, "dice_weight": 0.7}
    problem = replace(SMALL, norm="bn", shape=(3, 6, 4), classes=5, **options)
    trainings = [problem.create_training(0, 1, lr=0.5), problem.create_training(1, 2, lr=0.02)]
    problem.assert_matches_plain_loop(problem.create_engine("triton", 2), trainings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "clip_norm"), [("nesterov", 0.2), ("adamw", None), ("adamw", 0.2)]
)
def test_each_optimizer_trains_like_the_plain_loop(optimizer, clip_norm):
    """The last member starts while the first is at its second step."""
    options = {"optimizer": optimizer, "clip_norm": clip_norm, "weight_decay": 0.1}
    problem = replace(SMALL, norm="ln", levels=1, **options)
    trainings = [problem.create_training(n, steps, 0.05) for n, steps in enumerate([2, 1, 1])]
    problem.assert_matches_plain_loop(problem.create_engine("triton", 2), trainings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "select_tiling"),
    [
        # Tiles that end inside the image, and weight gradients in several splits.
        ({"shape": (1, 10, 6), "batch_size": 2}, force_tiling(Tiling(32, 32, 16, 4, 2, 0, 32))),
        # Two strips across and two down, all but one partial.
        ({"shape": (1, 6, 18)}, force_tiling(Tiling(64, 64, 64, 4, 2), Tiling(16, 0, 0, 4, 2, 4))),
        # Three levels, down to 1x2 pixels, and more than one block of channels and classes.
        ({"shape": (17, 4, 8), "levels": 3, "features": 10, "classes": 17}, None),
        ({"shape": (1, 5, 3), "levels": 1}, None),
    ],
)
def test_other_shapes_and_tilings_train_like_the_plain_loop(sizes, select_tiling):
    problem = replace(SMALL, norm="gn", **sizes)
    engine = problem.create_engine(
        "triton", **{"select_tiling": select_tiling} if select_tiling else {}
    )
    problem.assert_matches_plain_loop(engine, [problem.create_training(0, 1)])


@pytest.mark.parametrize("strip", [None, Tiling(16, 0, 0, 4, 2, 4)])
def test_the_variance_is_stable_at_a_large_mean(strip):
    """In fp32, the mean of squares minus the squared mean would have no correct digit."""
    problem = replace(SMALL, norm="bn", shape=(1, 6, 18), levels=1)
    training = problem.create_training(0, 1)
    training.state["down.0.0.bias"].fill_(3000)
    _, expected = problem.train_reference(training)
    select_tiling = force_tiling(Tiling(64, 64, 64, 4, 2), strip)
    train_population(problem.create_engine("triton", select_tiling=select_tiling), [training])
    name = "down.0.1.running_var"
    torch.testing.assert_close(
        training.state[name].cpu().double() - 0.9, expected[name] - 0.9, rtol=2e-3, atol=0
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets NaN
def test_a_member_has_the_same_bits_in_any_slot_beside_and_after_a_diverged_one():
    problem = replace(SMALL, norm="bn", levels=1)
    alone, beside, after, diverged = (problem.create_training(0, 2) for _ in range(4))
    diverged.state["down.0.0.weight"].fill_(math.nan)
    diverged.steps = 1
    train_population(problem.create_engine("triton"), [alone])
    train_population(problem.create_engine("triton", 2), [diverged, beside, after])
    assert (diverged.stop_reason, len(diverged.losses)) == ("diverged", 1)
    for other in (beside, after):
        assert other.losses == alone.losses
        torch.testing.assert_close(other.state, alone.state, atol=0, rtol=0)


def test_a_network_with_another_operation_is_rejected():
    with torch.device("meta"):
        network = UNet(norm=lambda channels: nn.Tanh(), levels=2)
    with pytest.raises(ModelError, match="no kernel for tanh"):
        trace_layers(network, (1, 8, 8))


def test_a_feature_map_beyond_32_bit_offsets_is_rejected():
    from normsweep.models.triton_engine import TritonEngine

    spec = replace(SMALL.create_engine("eager").spec, image_shape=(1, 8192, 8192))
    with pytest.raises(ModelError, match=r"down\.0\.0 has shape \(4, 8192, 8192\)"):
        TritonEngine(SMALL.create_network().to("meta"), spec, 1)
