"""The hardware that runs a worker."""

from dataclasses import dataclass, field, replace

from normsweep.resources.hardware import Gpu, Machine

_UNINSPECTED = Machine(0, 0)


@dataclass(frozen=True)
class Device:
    """One GPU, or all CPUs of a node in a sweep without GPUs."""

    node_id: str
    gpu_id: str | None  # as in CUDA_VISIBLE_DEVICES
    machine: Machine = field(default=_UNINSPECTED, compare=False)  # the node, with only this GPU
    cpus: float = field(default=0, compare=False)  # a fraction if the node has more GPUs than CPUs
    host: str = field(default="this machine", compare=False)

    def __str__(self) -> str:
        return self.host if self.gpu_id is None else f"GPU {self.gpu_id} of {self.host}"

    @property
    def capacity(self) -> int:
        """In the unit of `WorkerRequest.size`."""
        return self.machine.cpus if self.gpu_id is None else 1


def create_devices(
    node_id: str, host: str, machine: Machine, gpus: dict[str, Gpu] | None
) -> list[Device]:
    """One device for each of `gpus`, which is keyed by GPU id; one for the CPUs if it is None."""
    if gpus is None:
        return [Device(node_id, None, replace(machine, gpus=()), machine.cpus, host)]
    cpus = 100 * machine.cpus // max(1, len(gpus)) / 100
    return [
        Device(node_id, gpu_id, replace(machine, gpus=(gpu,)), int(cpus) or cpus, host)
        for gpu_id, gpu in gpus.items()
    ]
