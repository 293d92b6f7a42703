"""Doing a costly job only as often as its share of CPU time allows."""

import time
from collections.abc import Callable

_MOST_SAVED = 0.01  # seconds of CPU time


class Budget:
    """CPU seconds for a costly job: `allowance` for each reading, and at least for each second."""

    def __init__(self, allowance: float, most_saved: float = _MOST_SAVED) -> None:
        self._allowance = allowance
        self._most_saved = most_saved
        self._saved = most_saved  # below zero, the job has yet to be paid for
        self._paid_at = time.monotonic()

    def run(self, job: Callable[[], None]) -> None:
        """Add the allowance, and run the job if there is anything to spend."""
        now = time.monotonic()
        earned = self._allowance * max(now - self._paid_at, 1)
        self._paid_at = now
        self._saved = min(self._saved + earned, self._most_saved)
        if self._saved > 0:
            began = time.thread_time()
            job()
            self._saved -= time.thread_time() - began
