import itertools

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from synthetic_sweeps import (
    SINGLE_CHANGE_SECTIONS,
    get_typical_dsc,
    write_discs,
    write_synthetic_sweep,
)
from tiny import run_tiny_sweep

from normsweep.analysis.results import Results
from normsweep.reporting import overlays, style
from normsweep.reporting.loss_figure import Smoothing, draw_losses
from normsweep.reporting.lr_figure import draw_lrs
from normsweep.reporting.page import FIGURES
from normsweep.reporting.report_data import MissingDataError, ReportData
from normsweep.reporting.slices import create_readers


@pytest.fixture
def skip_rendering(monkeypatch):
    """Make the drawing functions return the matplotlib figure."""
    monkeypatch.setattr(style, "render_figure", lambda figure, *_, **__: figure)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(65_000, (20, 31)), (3_000, (20, 31)), (384, (2, 31)), (48, (1, 9)), (1, (1, 1))],
)
def test_smoothing_is_the_papers_unless_the_training_is_short(steps, expected):
    assert Smoothing.from_step_count(steps) == expected


def test_a_smoothed_point_is_the_mean_of_31_times_20_steps():
    losses = np.random.default_rng(0).random(4_000)
    steps, means = Smoothing(20, 31).smooth_losses(losses)
    assert steps.tolist() == list(range(20, 4_001, 20))
    assert means[15:-15] == pytest.approx(np.convolve(losses, np.ones(620) / 620, "valid")[::20])


def test_a_curve_ends_where_it_diverged():
    steps, means = Smoothing(2, 1).smooth_losses([1, 3, 5, np.inf, 1, np.nan])
    assert (steps.tolist(), means.tolist()) == ([2, 3], [2, 5])
    assert Smoothing(20, 31).smooth_losses([np.nan])[1].size == 0


def test_stopped_dead_and_diverged_trials_are_marked_at_their_lrs(tmp_path, skip_rendering):
    def get_outcome(configuration, trial, mode):
        return {1: "dead", 10: "diverged"}.get(trial.lr) or get_typical_dsc(
            configuration, trial, mode
        )

    keys = {"norms": ["in"], "batch_sizes": [1], "lrs": [0.001, 0.1, 1, 10], "search": "race"}
    directory = write_synthetic_sweep(tmp_path, outcome=get_outcome, noise=0, **keys)
    (axes,) = draw_lrs(ReportData(Results.from_directory(directory))).axes
    tick_labels = {label.get_position()[1]: label.get_text() for label in axes.get_yticklabels()}
    points = {tuple(point) for line in axes.lines for point in line.get_xydata().round(9)}
    marked = {
        tick_labels[min(tick_labels, key=lambda item: abs(item - y))]: x for x, y in points if y < 0
    }
    assert marked == {"stopped": -3, "dead": 0, "diverged": 1} and (-1, 0.9) in points


def test_losses_are_drawn_while_no_lr_is_complete(tmp_path, skip_rendering):
    directory = write_synthetic_sweep(
        tmp_path,
        outcome=lambda c, trial, m: 0.8 if trial.fold == 2 else None,
        pictures=True,
        seeds=[0],
    )
    assert [
        len(axes.lines) for axes in draw_losses(ReportData(Results.from_directory(directory))).axes
    ] == [3, 3]


def test_losses_that_were_never_finite_are_omitted(tmp_path):
    directory = write_synthetic_sweep(
        tmp_path, outcome=lambda *_: "diverged", pictures=True, norms=["in"]
    )
    for path in directory.glob("details/*"):
        np.savez(path, losses=[np.nan])
    with pytest.raises(MissingDataError, match="not finite at step 1"):
        draw_losses(ReportData(Results.from_directory(directory)))


@pytest.mark.parametrize(("last_loss", "scale"), [(0.5, "log"), (-0.5, "linear")])
def test_the_loss_axis_covers_a_negative_loss(tmp_path, skip_rendering, last_loss, scale):
    directory = write_synthetic_sweep(tmp_path, pictures=True, norms=["in"], lrs=[0.1])
    for path in directory.glob("details/*"):
        np.savez(path, losses=np.repeat([2, last_loss], 2_000))
    for axes in draw_losses(ReportData(Results.from_directory(directory))).axes:
        low, high = axes.get_ylim()
        assert axes.get_yscale() == scale and last_loss - 0.2 < low < last_loss and high > 2


def collect_drawn_texts(figure, monkeypatch):
    """Each text that is drawn, with its box."""
    texts, draw = {}, Text.draw

    def record_text(text, renderer):
        if text.get_visible() and text.get_text():
            texts[id(text)] = text.get_text(), text.get_window_extent(renderer)
        draw(text, renderer)

    with monkeypatch.context() as patch:
        patch.setattr(Text, "draw", record_text)
        FigureCanvasAgg(figure).draw()
    return list(texts.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        SINGLE_CHANGE_SECTIONS,
        [{}, {"shift": 0.1, "dice_weight": 1}],
        [{}, {"shift": 0.1, "dice_weight": 1, "weight_decay": 1e-4, "largest_component": True}],
        {"intensity": ["percentile", "zscore"], "decay_factor": [5, 10], "empty_slices": [0.5, 1]},
    ],
)
def test_labels_are_untruncated_and_overlap_neither_each_other_nor_the_edge(
    tmp_path, monkeypatch, train
):
    def get_outcome(configuration, trial, mode):
        gain = 0.03 * configuration.train.dice_weight
        return "diverged" if trial.lr == 1 else get_typical_dsc(configuration, trial, mode) + gain

    def render_figure(figure, *arguments, **keywords):
        original_render(figure, *arguments, **keywords)
        figure.set_dpi(600)  # where letters are as wide as in the files
        return figure

    original_render = style.render_figure
    monkeypatch.setattr(style, "render_figure", render_figure)
    keys = {"pictures": True, "lrs": [0.1, 1], "faulty": ["s01"], "train": train}
    data = ReportData(
        Results.from_directory(write_synthetic_sweep(tmp_path, outcome=get_outcome, **keys))
    )
    for name in (name for name in FIGURES if "colour-blind" not in name):
        with style.use_report_style():
            texts = collect_drawn_texts(figure := FIGURES[name](data), monkeypatch)
        for text, box in texts:
            assert "…" not in text and figure.bbox.count_contains(box.corners()) == 4, (name, text)
        for (one, box), (other, other_box) in itertools.combinations(texts, 2):
            assert not box.overlaps(other_box), (name, one, other)


def test_overlay_captions_state_when_a_norm_is_not_shown_at_its_best(tmp_path):
    directory = write_synthetic_sweep(tmp_path, norms=["none", "in"], pictures=True, noise=0)
    data = ReportData(Results.from_directory(directory))
    assert "better row" not in FIGURES["overlays"](data).caption
    for path in directory.glob(f"predictions/{data.results.sweep.configurations[0].key}*"):
        path.unlink()
    assert 'better row "none, batch 1"' in FIGURES["overlays"](data).caption


def test_truth_is_red_prediction_green_and_overlap_yellow():
    truth, prediction = np.array([[0, 1, 0, 1, 2]]), np.array([[0, 0, 1, 1, 1]])
    rgb = overlays.render_overlay(
        np.zeros((1, 5), np.float32), truth, prediction, overlays.STANDARD_PALETTE
    )
    bright_channels = (rgb[0] > 100).astype(int).tolist()
    assert bright_channels == [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1]]


def test_overlays_show_the_masks_that_a_real_trial_was_scored_on(tmp_path):
    write_discs(tmp_path / "discs.h5", list("abcd"), classes=2, side=24, crop=16)
    results = run_tiny_sweep(
        tmp_path, tmp_path / "discs.h5", folds=2, lrs=[0.3], train={"steps": 60}
    )
    data = ReportData(results)
    with data.open_store() as store:
        (reader,) = create_readers(data, store)
        slices = reader.list_slices()
        for item in slices:
            truth, mask = reader.read_truth(item), reader.read_prediction(item)
            pairs = [(truth == label, mask == label) for label in (1, 2)]
            dscs = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
            assert item.dsc == pytest.approx(np.mean(dscs))
            assert reader.read_image(item)[truth > 0].min() > 0.3  # the disc is bright
    ordered = sorted(item.dsc for item in slices)
    assert len(slices) == 12 and ordered[-1] > 0.3
    assert [item.dsc for item in reader.select_examples().values()] == [
        ordered[n] for n in (-1, 6, 0)
    ]
