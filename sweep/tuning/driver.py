"""The process that `launch` starts. Responses go to standard output, and all else to the log."""

import contextlib
import errno
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

import psutil

from normsweep.scheduling.scheduler import Scheduler
from normsweep.scheduling.worker_pool import WorkerPool
from normsweep.storage.sweep_directory import SweepDirectory
from normsweep.tuning.protocol import RAY_STOPPED, DriverRequest, DriverResponse
from normsweep.utils.errors import SweepError
from normsweep.utils.text import get_first_line


def main() -> None:
    request, pipe = DriverRequest.model_validate_json(sys.argv[1]), os.dup(1)
    temporary_directory = Path(sys.argv[2])
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_launcher, args=[temporary_directory], daemon=True).start()
    try:
        _serve_request(request, temporary_directory, pipe)
    except Exception as error:
        _send_response(pipe, error=_format_error(error))
        traceback.print_exc()
    finally:
        exit_process(temporary_directory)


def exit_process(temporary_directory: Path) -> NoReturn:
    """Ray's own shutdown waits for each of its processes in turn, and saves nothing of use."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    shutil.rmtree(temporary_directory, ignore_errors=True)
    os._exit(0)


def _serve_request(request: DriverRequest, temporary_directory: Path, pipe: int) -> None:
    from normsweep.tuning.nodes import ClusterNodes, delete_stores
    from normsweep.tuning.probe import probe_nodes
    from normsweep.tuning.ray_instance import join_cluster, start_local

    def log_message(message: str) -> None:
        _send_response(pipe, message=message)

    if request.address is not None:
        join_cluster(request.address)
    if request.command == "probe":
        return _send_response(pipe, cluster=probe_nodes(request, log_message))
    if request.command == "clean":
        return delete_stores(log_message)
    scheduler = Scheduler(SweepDirectory(request.directory), on_gpu=bool(request.machine.gpus))
    if request.address is None:
        nodes = start_local(request.machine, temporary_directory)
    else:
        nodes = ClusterNodes(scheduler.sweep, scheduler.on_gpu, request.expected_gpu_count)
    from normsweep.tuning.experiment import run_experiment  # `start_local` has imported Tune

    os.chdir(request.directory)  # for the files that callbacks write
    pool = WorkerPool(scheduler, request.cpus, request.gpus)
    return run_experiment(
        pool, nodes, temporary_directory, lambda s: _send_response(pipe, status=s)
    )


def _format_error(error: Exception) -> str:
    if isinstance(error, SweepError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        hint = " Free some space there." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return f"{error.filename}: {error.strerror}.{hint}"
    return f"{RAY_STOPPED} ({type(error).__name__}: {get_first_line(error)})."


def _send_response(descriptor: int, **fields: Any) -> None:
    with open(descriptor, "wb", closefd=False) as pipe:
        pipe.write(DriverResponse(**fields).model_dump_json().encode() + b"\n")


def _exit_with_launcher(temporary_directory: Path) -> None:
    os.read(0, 1)
    exit_process(temporary_directory)


if __name__ == "__main__":
    main()
