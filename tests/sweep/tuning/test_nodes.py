"""The GPUs of nodes, with fakes for torch's device list and Ray's node list."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch
from simulated_gpus import create_gpus

from normsweep import SweepError
from normsweep.resources.hardware import get_usable_gpus
from normsweep.tuning import nodes
from normsweep.tuning.remote_calls import RayNode


def set_fake_gpus(monkeypatch, *capabilities):
    gpus = [
        SimpleNamespace(name=f"card {major}.{minor}", major=major, minor=minor, total_memory=1)
        for major, minor in capabilities
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "compute_100"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can use no GPU")
@pytest.mark.parametrize("marker", ["dev/nvidia0", "usr/lib/wsl/lib/nvidia-smi"])
def test_gpus_that_torch_cannot_see_are_rejected_unless_hidden(tmp_path, monkeypatch, marker):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()  # WSL has it for a GPU of any vendor
    assert get_usable_gpus(tmp_path) == ()
    (tmp_path / marker).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / marker).touch()
    with pytest.raises(SweepError, match=r"GPUs \(.*(CUDA|driver).*\).*--gpus 0"):
        get_usable_gpus(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert get_usable_gpus(tmp_path) == ()


def test_a_gpu_without_kernels_is_named_and_excluded(monkeypatch, caplog):
    set_fake_gpus(monkeypatch, (6, 1), (8, 9), (9, 0), (12, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert list(nodes.map_gpu_ids(get_usable_gpus())) == ["5", "7"]
    assert "GPU 0, a card 6.1" in caplog.text and "GPU 2, a card 9.0" in caplog.text
    set_fake_gpus(monkeypatch, (6, 1))
    with pytest.raises(SweepError, match="no kernels for GPU 0"):
        get_usable_gpus()


def test_pending_gpus_are_dropped_after_15_minutes_without_a_new_one(monkeypatch):
    def inspect_at_once(function, node_id, node):
        future = Future()
        future.set_result([create_gpus(24, 24)[node_id]])
        return future

    now, ray_nodes, pending_counts = 0, {}, []
    monkeypatch.setattr(nodes, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(nodes, "list_nodes", ray_nodes.copy)
    monkeypatch.setattr(nodes, "call_in_background", inspect_at_once)
    cluster = nodes.ClusterNodes(None, on_gpu=True, expected_gpu_count=4)
    for now, gpu_count in [(0, 1), (800, 2), (1600, 2), (1800, 2)]:  # noqa: B007 (the clock reads it)
        ray_nodes.update(dict.fromkeys(range(gpu_count), RayNode("host", 1, 1)))
        pending_counts.append(cluster.get_capacity().pending_gpu_count)
    assert pending_counts == [3, 2, 2, 0]
