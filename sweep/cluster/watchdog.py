"""Ends a worker node's Ray once the head's has gone, since `ray down` stops the head alone.

The cluster files run `python -m normsweep.cluster.watchdog HOST:PORT` after `ray start`.
"""

import contextlib
import socket
import subprocess
import sys
import time

import psutil

_POLL_SECONDS = 3
_HEAD_TIMEOUT = 120  # a head that rejects connections has no Ray; an unresponsive one may recover


def watch_head(address: str, processes: list[psutil.Process]) -> None:
    """Not by `ray stop`, which could also catch a Ray that was just started to replace them."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + _HEAD_TIMEOUT
    while any(process.is_running() for process in processes) and time.monotonic() < deadline:
        try:
            socket.create_connection((host, int(port)), _POLL_SECONDS).close()
            deadline = time.monotonic() + _HEAD_TIMEOUT
        except ConnectionRefusedError:
            break
        except OSError:
            pass
        time.sleep(_POLL_SECONDS)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def main() -> None:
    address, *ids = sys.argv[1:]
    if ids:
        return watch_head(address, [psutil.Process(int(id)) for id in ids])
    ids = [
        str(process.pid)
        for process in psutil.process_iter(["cmdline"])
        if f"--gcs-address={address}" in (process.info["cmdline"] or ())
    ]
    if not ids:
        sys.exit(f"No Ray on this node has joined {address}.")
    null = subprocess.DEVNULL
    subprocess.Popen(
        [*sys.orig_argv, *ids], stdin=null, stdout=null, stderr=null, start_new_session=True
    )
    return None


if __name__ == "__main__":
    main()
