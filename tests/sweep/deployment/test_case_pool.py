import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from threshold_models import write_threshold_model

from normsweep.datasets.geometry import Window
from normsweep.deployment.case_pool import open_case_pool
from normsweep.deployment.inference import ModelSegmenter
from normsweep.deployment.model_file import ModelMember, read_model
from normsweep.resources.hardware import Machine
from normsweep.training.model_factory import build_network
from normsweep.training.norm_statistics import record_statistics

MACHINE = Machine(2, 2**33)


@pytest.fixture
def model(tmp_path):
    path = write_threshold_model(tmp_path / "model", norm="in", levels=2, features=16)
    model = read_model(path, trust_code=False)
    network = build_network(model.card.architecture, seed=0).eval()
    with torch.no_grad(), record_statistics(network, None) as statistics:
        network(torch.rand(4, 1, 16, 16, generator=torch.Generator().manual_seed(0)))
    return replace(model, members=(ModelMember(network.state_dict(), statistics, (0, 1)),))


def create_case(seed, side=16, slice_count=3):
    image = np.random.default_rng(seed).random((slice_count, 1, side, side), np.float32)
    return image, Window(0, 0, side, side), (side, side), True


def test_masks_arrive_in_order_and_equal_those_of_one_thread(model, monkeypatch):
    cases = [create_case(seed, side) for seed, side in enumerate([16, 12, 30, 16, 16, 16, 16])]
    segmenter, masks, is_main_thread = ModelSegmenter(model, MACHINE), [], {}
    segment_image = segmenter.segment_image

    def record_thread(image, *arguments):
        is_main_thread[id(image)] = threading.current_thread() is threading.main_thread()
        return segment_image(image, *arguments)

    monkeypatch.setattr(segmenter, "segment_image", record_thread)
    with open_case_pool(segmenter, MACHINE, len(cases)) as pool:
        for case in cases:
            pool.submit_case(masks.append, *case)
            pool.run_callbacks()
    # The case that exceeds the canvas, and the one that is left over.
    assert [n for n, case in enumerate(cases) if is_main_thread[id(case[0])]] == [2, 6]
    reference = ModelSegmenter(model, MACHINE)
    for mask, case in zip(masks, cases, strict=True):
        assert 0 < mask.mean() < 1
        np.testing.assert_array_equal(mask, reference.segment_image(*case))


def test_an_interrupt_does_not_wait_for_the_running_cases(model):
    segmenter, passes, started = ModelSegmenter(model, MACHINE), [], threading.Event()
    segmenter.networks[0].register_forward_hook(
        lambda *_: passes.append(started.set() or time.sleep(0.05))
    )
    thread_count = torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt), open_case_pool(segmenter, MACHINE, 2) as pool:
        pool.submit_case(print, *create_case(0, slice_count=1024 * 20))  # 20 batches
        assert started.wait(30)
        raise KeyboardInterrupt
    assert len(passes) < 10 and torch.get_num_threads() == thread_count
