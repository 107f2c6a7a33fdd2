"""The fields that normsweep reads in a file for `ray up`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from normsweep.tuning.protocol import ExpectedCluster
from normsweep.utils.errors import SweepError

_GPUS_WITHOUT_BF16 = {"K80", "M60", "P4", "P100", "T4", "V100"}  # by Ray's names


@dataclass(frozen=True)
class SshLogin:
    user: str
    host: str
    key: Path | None
    proxy_command: str | None


def read_login(path: Path) -> SshLogin:
    """How to reach the head."""
    if not path.is_file():
        raise SweepError(f"{path}: no such cluster file. Pass the one that `ray up` used.")
    try:
        config = yaml.safe_load(path.read_bytes())
        provider, auth = config["provider"], config["auth"]
        user, key = auth["ssh_user"], auth.get("ssh_private_key")
        key_file = Path(os.path.expanduser(key)) if key else None  # noqa: PTH111 (Path's can raise)
        host = provider.get("external_head_ip") or provider.get("head_ip")
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise SweepError(
            f"{path} is not a cluster file. Like cluster.yaml, it needs `provider` and `auth`."
        ) from error
    if config.get("docker"):
        raise SweepError(f"{path} uses Docker. Run `ray attach`, and there pass --address auto.")
    if key_file and not key_file.is_file():
        raise SweepError(f"{path}: auth.ssh_private_key={key} does not exist.")
    host = host or _query_head_address(path)
    return SshLogin(str(user), str(host), key_file, auth.get("ssh_proxy_command"))


def parse_expected_cluster(config: dict[str, Any]) -> ExpectedCluster:
    """From the file as `ray up` leaves it on the head, with the node types' resources filled in."""
    node_count, gpu_count, resources = 1, 0, set()
    for name, node_type in config.get("available_node_types", {}).items():
        if max_count := node_type.get("max_workers", 0) + (name == config["head_node_type"]):
            node_resources = node_type.get("resources", {})
            node_count += node_type.get("min_workers", 0)
            gpu_count += node_resources.get("GPU", 0) * max_count
            resources |= {resource for resource, amount in node_resources.items() if amount}
    may_lack_bf16 = any(f"accelerator_type:{gpu}" in resources for gpu in _GPUS_WITHOUT_BF16)
    return ExpectedCluster(
        node_count=node_count,
        gpu_count=gpu_count,
        may_lack_bf16=may_lack_bf16,
        has_gpus=gpu_count > 0,
    )


def _query_head_address(path: Path) -> str:
    command = [sys.executable, "-m", "ray.scripts.scripts", "get-head-ip", str(path.resolve())]
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2]
        raise SweepError(f"Ray finds no head for {path} ({cause}). Has `ray up {path}` been run?")
    return process.stdout.split()[-1]
