"""Logs the reason for a long wait, and ends it with an error after a timeout."""

import time
from collections.abc import Callable

from normsweep.utils.errors import SweepError

LOG_DELAY = 10  # seconds
TIMEOUT = 30 * 60  # enough to launch a node and install torch on it


class WaitTimer:
    def __init__(self, log_message: Callable[[str], None]) -> None:
        self.log_message = log_message
        self.reset_timeout()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def reset_timeout(self) -> None:
        self._start_time = time.monotonic()

    def check_timeout(self, reason: str, *, disable_timeout: bool = False) -> None:
        if self.elapsed_seconds > TIMEOUT and not disable_timeout:
            raise SweepError(f"Timed out after {TIMEOUT // 60} minutes: {reason}.")
        if self.elapsed_seconds > LOG_DELAY:
            self.log_message(f"Waiting: {reason}.")
