"""Starts a Ray that connects to nothing beyond this machine, or joins a running one."""

import os
import re
import socket
import tempfile
from importlib import import_module
from pathlib import Path

import ray
from ray.exceptions import AuthenticationError

from normsweep.resources.hardware import Machine
from normsweep.tuning.nodes import LocalNode, map_gpu_ids
from normsweep.tuning.ray_patches import disable_dashboard
from normsweep.tuning.remote_calls import call_in_background
from normsweep.utils.errors import SweepError

_OBJECT_STORE_BYTES = 2**30  # only records and checkpoints pass through it
_CONNECT_TIMEOUT = 10  # seconds


def start_local(machine: Machine, temporary_directory: Path) -> LocalNode:
    """Requires a process that was started with `launch.get_local_environment()`."""
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0"
    if gpus := map_gpu_ids(machine.gpus):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)  # Ray assigns only these
    disable_dashboard()
    tune_import = call_in_background(import_module, "ray.tune")  # takes as long as `ray.init`
    ray.init(
        address="local",
        num_cpus=machine.cpus,
        num_gpus=len(gpus),
        include_dashboard=False,
        object_store_memory=min(_OBJECT_STORE_BYTES, machine.memory // 8),
        _temp_dir=str(temporary_directory),
    )
    tune_import.result()
    return LocalNode(machine, gpus)


def join_cluster(address: str) -> None:
    """Never starts a Ray, as `ray.init` does for some addresses."""
    if not re.fullmatch(r"auto|([\w.-]+|\[[\w:]+\]):\d{1,5}", address):
        raise SweepError(
            f"--address must be `auto` or the head's HOST:PORT, got {address!r}. "
            "Run normsweep on a node of the cluster, or use --cluster."
        )
    try:
        head = _find_head_address() if address == "auto" else address
        if head != "auto":  # Ray would retry for many minutes
            host, _, port = head.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()
        ray.init(address=head)
    except AuthenticationError as error:
        raise SweepError(
            f"The Ray cluster at address={address} needs its token, and this user has none or "
            "another. Copy ~/.ray/auth_token from the head, or set RAY_AUTH_TOKEN_PATH."
        ) from error
    except (OSError, ValueError, OverflowError) as error:
        raise SweepError(
            f"Cannot join a Ray cluster at address={address}. Check that it is running "
            "(`ray up`, `ray status`), and that this machine is one of its nodes."
        ) from error


def _find_head_address() -> str:
    """From RAY_ADDRESS, or the file that `ray start` writes, which outlives a crashed Ray."""
    root = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    file = Path(root, "ray", "ray_current_cluster")
    return os.environ.get("RAY_ADDRESS") or (file.read_text().strip() if file.exists() else "auto")
