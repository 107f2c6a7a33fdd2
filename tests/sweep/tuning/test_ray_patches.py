"""Each private name that ray_patches.py uses must exist, and its patch must still be necessary.

The effects on a real Ray are tested in test_launch.py (out of memory) and test_run.py (loopback).
"""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray._private import node, services, utils
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import OutOfMemoryError, RayActorError

from normsweep.tuning import ray_patches


def test_the_api_server_starts_even_without_a_dashboard_unless_patched(monkeypatch):
    monkeypatch.setattr(node.Node, "start_api_server", node.Node.start_api_server)
    monkeypatch.setattr(utils, "get_dashboard_dependency_error", lambda: None)
    unconditional_call = r"^ {8}self\.start_api_server\("
    assert re.search(unconditional_call, inspect.getsource(node.Node.start_head_processes), re.M)
    ray_patches.disable_dashboard()
    assert node.Node.start_api_server(None, include_dashboard=False) is None


def test_a_dependency_error_selects_the_minimal_agent(monkeypatch):
    monkeypatch.setattr(node.Node, "start_api_server", None)
    monkeypatch.setattr(utils, "get_dashboard_dependency_error", lambda: None)
    selection = r"get_dashboard_dependency_error\(\) is not None:(\s+#.*)*\s+.*--minimal"
    assert re.search(selection, inspect.getsource(services.start_raylet))
    ray_patches.disable_dashboard()
    assert isinstance(utils.get_dashboard_dependency_error(), ImportError)


def test_an_out_of_memory_kill_aborts_tune_unless_patched(monkeypatch):
    monkeypatch.setattr(RayActorManager, "_actor_task_failed", RayActorManager._actor_task_failed)
    errors = []
    manager = SimpleNamespace(_failed_actor_ids=set(), _cleanup_actor=lambda tracked_actor: None)
    task = SimpleNamespace(
        _tracked_actor=SimpleNamespace(actor_id=1, _on_error=None),
        _on_error=lambda actor, error: errors.append(error),
    )
    with pytest.raises(RuntimeError, match="unexpected exception"):
        RayActorManager._actor_task_failed(manager, task, OutOfMemoryError("low on memory"))
    ray_patches.treat_task_errors_as_worker_deaths()
    RayActorManager._actor_task_failed(manager, task, OutOfMemoryError("low on memory"))
    assert isinstance(errors[0], RayActorError) and "low on memory" in str(errors[0])


def test_no_other_module_uses_private_names_of_ray_or_mocks():
    pattern = re.compile(r"\b(ray|tune|controller)(\.\w+)*\._[a-z]|unittest")
    paths = Path(ray_patches.__file__).parents[1].rglob("*.py")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["ray_patches.py"]
