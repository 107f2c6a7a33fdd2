"""Ray tasks on a particular node."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# A lambda is serialized as code, so it also runs on a node that lacks normsweep.
_call_function: Any = ray.remote(num_cpus=0)(lambda function, *arguments: function(*arguments))


class RayNode(NamedTuple):
    name: str
    cpus: int
    gpu_count: int


def list_nodes() -> dict[str, RayNode]:
    """The live nodes, by id."""
    return {
        node["NodeID"]: RayNode(
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            int(node["Resources"].get("CPU", 0)),
            int(node["Resources"].get("GPU", 0)),
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    }


def get_node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def call_on_node[T](node_id: str, function: Callable[..., T], *arguments: Any) -> T:
    """Requests no CPU, and raises what `function` raises."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = _call_function.options(scheduling_strategy=strategy).remote(function, *arguments)
    try:
        result: T = ray.get(task)
    except RayTaskError as error:
        raise error.cause from None
    return result


def call_in_background[T](function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Not in a pool: a call that waits for a dead node must block neither others nor the exit."""
    future: Future[T] = Future()

    def set_result() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=set_result, daemon=True).start()
    return future
