"""The events go through matplotlib's canvas, as a window's do, in place of its main loop."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.backend_bases import KeyEvent, MouseButton, MouseEvent
from PIL import Image
from stains import create_stained_image

import normsweep
from normsweep.tissue.region_selector import select_region
from normsweep.utils.errors import SweepError

IMAGE, _ = create_stained_image()


@pytest.fixture(autouse=True)
def no_window():
    plt.switch_backend("agg")


@pytest.fixture
def user(monkeypatch):
    """Queue what the user does: a key's name, or a drag between two points of the image."""

    def queue_actions(*actions):
        def show(block):
            figure = plt.gcf()
            canvas, to_screen = figure.canvas, figure.axes[0].transData.transform
            canvas.draw()
            for action in actions:
                if isinstance(action, str):
                    at = to_screen((5, 5))
                    canvas.callbacks.process(
                        "key_press_event", KeyEvent("key_press_event", canvas, action, *at)
                    )
                    continue
                start, end = to_screen(action)
                for name, at in [
                    ("button_press_event", start),
                    ("motion_notify_event", (start + end) / 2),
                    ("motion_notify_event", end),
                    ("button_release_event", end),
                ]:
                    canvas.callbacks.process(name, MouseEvent(name, canvas, *at, MouseButton.LEFT))
            assert plt.fignum_exists(figure.number) == ("enter" not in actions)

        monkeypatch.setattr(plt, "show", show)

    return queue_actions


@pytest.mark.parametrize("drag", [[(20, 30), (120, 90)], [(120, 90), (20, 30)]])
def test_a_drag_in_either_direction_picks_its_rectangle(user, drag):
    user(drag, "enter")
    assert select_region(IMAGE) == (20, 30, 100, 60)


def test_the_last_drag_counts_and_a_corner_can_be_moved(user):
    user([(150, 120), (190, 150)], [(20, 30), (120, 90)], [(120, 90), (140, 100)])
    assert select_region(IMAGE) == (20, 30, 120, 70)


def test_a_drag_past_the_border_stops_at_it(user):
    user([(20, 30), (204, 164)], "enter")
    assert select_region(IMAGE) == (20, 30, 180, 130)


def test_a_subsampled_image_is_picked_in_its_own_pixels(user):
    user([(1000, 500), (4000, 2500)], "enter")
    large = np.broadcast_to(np.uint8(200), (1, 3001, 9001))
    assert select_region(large) == pytest.approx((1000, 500, 3000, 2000), abs=20)


@pytest.mark.parametrize("actions", [(), ([(9, 9), (9, 9)],), ([(20, 30), (120, 90)], "escape")])
def test_closing_without_a_rectangle_is_an_error(user, actions):
    user(*actions)
    with pytest.raises(SweepError, match="No region was selected"):
        select_region(IMAGE)


@pytest.mark.filterwarnings("error")
def test_without_a_display_the_error_names_region():
    with pytest.raises(SweepError, match=r"requires a display.*--region"):
        select_region(IMAGE)


def test_a_picked_region_trains_what_the_same_region_would(user, tmp_path, caplog):
    caplog.set_level("INFO", "normsweep")
    image, out = tmp_path / "slide.png", tmp_path / "out.png"
    Image.fromarray(IMAGE.transpose(1, 2, 0)).save(image)
    user([(20, 30), (120, 90)], "enter")
    normsweep.kohonen(image, out, pick=True, save_network=tmp_path / "a")
    normsweep.kohonen(image, out, region=(20, 30, 100, 60), save_network=tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert "--region 20,30,100,60" in caplog.text
