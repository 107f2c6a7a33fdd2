import math
from functools import partial

import pytest
import torch
from reference import NORMS, Problem

from normsweep.models.losses import compute_cross_entropy, compute_custom_loss, compute_dice_loss
from normsweep.models.optimizers import AdamW, NesterovSgd, Sgd, describe_optimizers
from normsweep.models.schedules import Schedule
from normsweep.models.training import Population, train_population


@pytest.mark.parametrize(("slot_count", "batch_size"), [(1, 2), (3, 1)])
@pytest.mark.parametrize("norm", NORMS)
def test_training_equals_the_plain_loop(norm, slot_count, batch_size):
    """Each member has its own LR and length, and the last ones wait for a free slot."""
    problem = Problem(norm, batch_size)
    trainings = [problem.create_training(n, 6 - n, 0.05 / (1 + n)) for n in range(slot_count + 1)]
    engine = problem.create_engine("eager", slot_count)
    # On some draws PyTorch's own fp32 is further than the tolerance from its float64.
    problem.assert_matches_plain_loop(engine, trainings, dtype=torch.float32)


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"momentum": 0.0}])
def test_other_optimizer_settings_equal_the_plain_loop(options):
    problem = Problem("gn", **options)
    problem.assert_matches_plain_loop(problem.create_engine("eager"), [problem.create_training(0)])


@pytest.mark.parametrize("clip_norm", [None, 0.2, 1000])
@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adamw"])
def test_each_optimizer_equals_torchs_for_members_at_different_steps(optimizer, clip_norm):
    problem = Problem("ln", 1, levels=2, optimizer=optimizer, clip_norm=clip_norm, weight_decay=0.1)
    trainings = [problem.create_training(n, 6 - 2 * n, 0.01 / (1 + n)) for n in range(3)]
    problem.assert_matches_plain_loop(problem.create_engine("eager", 2), trainings)


@pytest.mark.parametrize("norm", NORMS)
def test_a_member_is_bitwise_independent_of_the_others(norm):
    problem = Problem(norm, batch_size=1)
    alone, with_others = problem.create_training(0), problem.create_training(0)
    diverging, longer = problem.create_training(1), problem.create_training(2, steps=9, lr=0.2)
    diverging.state["down.0.0.weight"].fill_(math.nan)
    population = Population(problem.create_engine("eager", 3))
    population.add(alone, slot=1)
    population.train_segment()
    population.remove(alone)
    train_population(problem.create_engine("eager", 3), [diverging, with_others, longer])
    assert (diverging.stop_reason, len(diverging.losses)) == ("diverged", 1)
    assert (longer.stop_reason, len(longer.losses)) == (None, 9)
    assert with_others.losses == alone.losses
    torch.testing.assert_close(with_others.state, alone.state, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_pausing_changes_no_bit(optimizer):
    problem = Problem("bn", optimizer=optimizer)
    uninterrupted, paused = problem.create_training(0), problem.create_training(0)
    train_population(problem.create_engine("eager"), [uninterrupted])
    for step in range(1, 7):
        paused.pause_fraction = step / 6
        train_population(problem.create_engine("eager"), [paused])
        assert len(paused.losses) == step
    torch.testing.assert_close(paused.state, uninterrupted.state, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("ignores_input", [True, False])
def test_dead_means_no_gradient_no_momentum_and_no_dependence_on_the_input(ignores_input):
    problem = Problem("none")
    training = problem.create_training(0, steps=160, ignores_input=ignores_input)
    training.schedule = Schedule(0.05)
    training.state["merge.1.3.bias"].fill_(-1e4)
    training.state["momentum/down.0.0.weight"] = torch.full((4, 1, 3, 3), 0.01)
    train_population(problem.create_engine("eager"), [training])
    # 0.01 * 0.9**n * 0.05 / (1 - 0.9) falls below a millionth of the weights between 80 and 100.
    expected = ("dead", 100) if ignores_input else (None, 160)
    assert (training.stop_reason, len(training.losses)) == expected


def test_adamw_detects_a_dead_network():
    problem = Problem("none", optimizer="adamw")
    training = problem.create_training(0, steps=45, lr=0.001, ignores_input=True)
    training.state["merge.1.3.bias"].fill_(-1e4)
    train_population(problem.create_engine("eager"), [training])
    assert (training.stop_reason, len(training.losses)) == ("dead", 20)


def test_a_network_with_gradients_is_not_dead():
    training = Problem("in").create_training(0, steps=45, lr=0.01, ignores_input=True)
    train_population(Problem("in").create_engine("eager"), [training])
    assert training.stop_reason is None


@pytest.mark.parametrize(
    ("optimizers", "expected"),
    [
        ([Sgd()], "SGD with momentum 0.9"),
        (
            [Sgd(0.5), Sgd(0.9), Sgd(0.5, 1e-4)],
            "SGD with momentum 0.5 or 0.9 and weight decay 0 or 0.0001",
        ),
        (
            [NesterovSgd(0.99), AdamW(0.9, 0.01)],
            "SGD with Nesterov momentum 0.99, or AdamW with β₁ 0.9, β₂ 0.999 and weight decay 0.01",
        ),
    ],
)
def test_the_optimizer_describes_its_hyperparameters(optimizers, expected):
    assert describe_optimizers(optimizers) == expected


def test_a_batch_of_nothing_but_padding_has_no_loss():
    logits, labels = torch.randn(1, 2, 4, 4), torch.full((1, 1, 4, 4), 255)
    assert (
        compute_cross_entropy(logits, labels).tolist()
        == compute_dice_loss(logits, labels).tolist()
        == [0]
    )


def test_a_custom_loss_gets_each_member_and_nothing_from_ignored_pixels():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 6, 4, 4, generator=generator, requires_grad=True)
    labels = torch.randint(3, (2, 2, 4, 4), generator=generator)
    labels[:, :, 0] = 255
    summed = partial(torch.nn.functional.cross_entropy, reduction="sum")
    losses = compute_custom_loss(summed, logits, labels)
    torch.testing.assert_close(losses, 24 * compute_cross_entropy(logits, labels))
    losses.sum().backward()
    assert not logits.grad[:, :, 0].any() and logits.grad[:, :, 1:].all()


def test_the_dice_term_equals_monais(monai):
    logits, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 1, 8, 8))
    reference = monai.losses.DiceLoss(
        False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1
    )
    torch.testing.assert_close(compute_dice_loss(logits, labels)[0], reference(logits, labels))


def test_a_buffer_outside_the_state_dict_does_not_reach_the_next_member():
    class Counter(torch.nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.register_buffer("step_count", torch.zeros(()), persistent=False)

        def forward(self, x):
            return x + self.step_count.add_(0.01)

    problem = Problem(Counter)
    first, second = problem.create_training(0), problem.create_training(0)
    train_population(problem.create_engine("eager"), [first, second])
    assert first.losses == second.losses
