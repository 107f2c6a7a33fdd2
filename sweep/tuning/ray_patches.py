"""Every use of Ray's private names. tests/sweep/tuning/test_ray_patches.py checks each."""

from typing import Any

from ray.exceptions import RayActorError, RayTaskError


def disable_dashboard() -> None:
    """For a local Ray, before `ray.init`."""
    from ray._private import node, utils

    # The API server requests cloud metadata addresses, and no setting prevents that.
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    # Selects the minimal dashboard agent. The full one delays the node by 5 s, looking for that
    # server.
    utils.get_dashboard_dependency_error = ImportError


def treat_task_errors_as_worker_deaths() -> None:
    """Tune aborts the experiment when Ray kills a worker for memory, or loses a result."""
    from ray.air.execution._internal.actor_manager import RayActorManager

    handle_failure = RayActorManager._actor_task_failed

    def handle_any_failure(self: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=str(exception))
        handle_failure(self, tracked_actor_task, exception)

    RayActorManager._actor_task_failed = handle_any_failure  # type: ignore[method-assign]
