"""How long a thread was ready to run, and got no core. Only Linux tells."""

import contextlib

from asyncmon._runtime import native


class CoreWait:
    def __init__(self) -> None:
        self._thread_id = 0
        self._total = 0.0

    def take(self) -> float:
        """The calling thread's seconds since its last call. 0 if another thread made that."""
        before = self._total
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as file:
            self._total = int(file.read(128).split()[1]) / 1e9
        if self._thread_id != native.get_ident():
            self._thread_id = native.get_ident()
            return 0.0
        return self._total - before
