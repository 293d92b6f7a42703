"""How the main thread lets the sampler's thread have the GIL.

Beside a busy event loop that thread would wait for seconds. It would also be woken in vain at each
of the loop's turns, which takes several per cent of a core. So once a look has been starved, the
CPU timer is set for the moments of the next ones too, and its handler makes way.
"""

from asyncmon._runtime import clock
from asyncmon._runtime.threads import make_way

_STARVED_NS = 15_000_000  # three times as long as a look waits to take the GIL by force
_HELPED = 32  # looks; then one is left to itself, as those tell more


class Way:
    def __init__(self) -> None:
        self.look_due_ns: int | None = None
        """None until the sampler's thread waits for a look."""
        self.is_being_made = False
        self._to_help = 0

    @property
    def is_needed(self) -> bool:
        return bool(self._to_help)

    def wanted_in_ns(self) -> int | None:
        """How soon the handler should be called for this, if at all."""
        if not self._to_help or self.look_due_ns is None:
            return None
        left_ns = self.look_due_ns - clock.real_ns()
        return left_ns if left_ns > 0 else None

    def make_if_wanted(self) -> None:
        """In the handler."""
        patience_ns = 0 if self._to_help else _STARVED_NS
        if self.look_due_ns is None or clock.real_ns() < self.look_due_ns + patience_ns:
            return
        self._to_help = (self._to_help or _HELPED) - 1
        try:
            self.is_being_made = True
            make_way()
        finally:
            self.is_being_made = False
