"""The one bounded queue."""

from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, TypeVar, get_args

import anyio

from asyncmon._events.ledger import Ledger
from asyncmon._runtime import clock
from asyncmon._runtime.beacon import Beacon
from asyncmon._runtime.checks import brief, check_int

T = TypeVar("T")
Overflow = Literal["drop_oldest", "drop_newest"]

DEFAULT_CAPACITY = 65_536
_TIME_SLICE_NS = 1_000_000
_GATHER_SECONDS = 0.05
_GATHER_ITEMS = 1024


def check_mailbox(capacity: int, overflow: Overflow) -> None:
    check_int(capacity, "capacity", 1)
    if overflow not in get_args(Overflow):
        raise ValueError(f"overflow must be 'drop_oldest' or 'drop_newest', not {brief(overflow)}")


class Mailbox(Generic[T]):
    """Many producers, none of which ever waits. It needs no lock, as a deque's ends are atomic.

    Threads that race can pass the capacity by one item each.
    """

    def __init__(self, ledger: Ledger, capacity: int, overflow: Overflow) -> None:
        self._ledger = ledger
        self._capacity = capacity
        self._keeps_oldest = overflow == "drop_newest"
        self._when_full = f"its mailbox is full; speed it up, or raise capacity={capacity}"
        self.yield_at = 0
        self._tried_to_yield = False
        self.closed = False
        self.reset()

    def reset(self) -> None:
        self.items: deque[T] = deque()
        self.taken = 0  # raised before each removal, so `taken + len(items)` is never too low
        self.changed = Beacon()  # the consumer waits here
        self._wake_at = 0  # items that are worth waking it for
        self.room = Beacon()  # `aemit` waits here

    def has_room(self) -> bool:
        return len(self.items) < self._capacity

    def put(self, item: T, force: bool = False) -> None:
        next(self._ledger.accepted)
        items = self.items
        if len(items) >= self._capacity and not force:
            if self._keeps_oldest:
                self._ledger.drop(1, self._when_full)
                return
            items.append(item)  # before the report, which may log an event of its own
            self._ledger.drop(len(self._remove(1)), self._when_full)
        else:
            items.append(item)
        if self.closed:  # it closed after the caller looked, so nobody else will count this
            self.close(None)
        if self.changed.waiters and len(items) >= self._wake_at:
            self.changed.notify()

    def take(self, limit: int) -> list[T]:
        count = min(limit, len(self.items))
        self.taken += count
        batch = self._remove(count)
        if self.room.waiters:
            self.room.notify()
        return batch

    def gather(self, is_urgent: Callable[[], object]) -> None:
        """Let a trickle of items pile up for a moment, with no wake-up for each."""
        self._wake_at = enough = min(self._capacity // 64, _GATHER_ITEMS)
        self.changed.wait(lambda: len(self.items) >= enough or is_urgent(), _GATHER_SECONDS)
        self._wake_at = 0

    async def share_loop(self) -> None:
        """Let other tasks run, if this consumer has kept the loop for a while."""
        if clock.real_ns() > self.yield_at:
            # A cancelled yield counts, or a consumer with a shorter time-out would never get on.
            if not self._tried_to_yield:
                self._tried_to_yield = True
                await anyio.lowlevel.checkpoint()
            self._tried_to_yield = False
            self.yield_at = clock.real_ns() + _TIME_SLICE_NS

    def close(self, why: str | None) -> None:
        """Count whatever is left as dropped."""
        self.closed = True
        self._ledger.drop(len(self._remove(len(self.items))), why)
        self.changed.notify()
        self.room.notify()

    def _remove(self, count: int) -> list[T]:
        removed = []
        try:
            while count:
                removed.append(self.items.popleft())
                count -= 1
        except IndexError:  # another thread was quicker
            pass
        return removed
