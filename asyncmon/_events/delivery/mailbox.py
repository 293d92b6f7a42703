"""The one bounded queue between those who log and a handler.

Invariant: no producer ever waits, and there is no lock, as a deque's ends are atomic. Reports
(windows, and the library's own events) and other events wait in two lanes, each of `capacity`,
so a flood of one kind drops none of the other. Every letter has its number among the accepted
events, by which the consumer takes them in the order in which they were logged.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, get_args

import msgspec

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.batch import Batch
from asyncmon._events.event import Event
from asyncmon._runtime import clock
from asyncmon._runtime.backlog import Queue
from asyncmon._runtime.checks import brief, check_int
from asyncmon._runtime.late import anyio
from asyncmon._runtime.threads import make_way
from asyncmon._runtime.wakeup import Wakeup

Overflow = Literal["drop_oldest", "drop_newest"]

DEFAULT_CAPACITY = 65_536
_TIME_SLICE_NS = 1_000_000
_GATHER_SECONDS = 0.05
_GATHER_EVENTS = 1024


def check_mailbox(capacity: int, overflow: Overflow) -> None:
    check_int(capacity, "capacity", 1)
    if overflow not in get_args(Overflow):
        raise ValueError(f"overflow must be 'drop_oldest' or 'drop_newest', not {brief(overflow)}")


class Letter(msgspec.Struct, gc=False):
    """What waits in a mailbox: an event, a batch, or a call that was begun inline."""

    item: Any
    depth: int  # how many queued calls, each logging the next one's event, led to it
    size: int = 1  # in events
    is_batch: bool = False
    number: int = -1  # of its last event, among all that the handler has accepted
    end: int = 0  # of a report: the size of the lane's letters up to and including it


class Mailbox:
    """Letters for one consumer. Threads that race can pass the capacity by one letter each."""

    def __init__(self, counts: DeliveryCounts, capacity: int, overflow: Overflow) -> None:
        self._counts = counts
        self._capacity = capacity
        self._keeps_oldest = overflow == "drop_newest"
        self._when_full = f"its mailbox is full; speed it up, or raise capacity={capacity}"
        self.far_behind: float = math.inf
        """With more events than this, those who log let the consumer's thread have the GIL."""
        self.yield_at = 0
        """When a consumer in a task must next let other tasks run."""
        self._tried_to_yield = False
        self.closed = False
        self.reset()

    def reset(self) -> None:
        self._events: deque[Letter] = deque()
        self._reports: deque[Letter] = deque()
        self._first: deque[Letter] = deque()  # what is left of a batch that is being taken apart
        self._wake_at = 0  # the number of the event that is worth waking the consumer for
        self.changed = Wakeup()  # the consumer waits here
        self.room = Wakeup()  # `aemit` waits here

    def has_items(self) -> bool:
        return bool(self._events or self._reports or self._first)

    def has_room(self) -> bool:
        return len(self._events) < self._capacity

    def oldest_number(self) -> float:
        oldest = math.inf
        for lane in (self._first, self._reports, self._events):
            with contextlib.suppress(IndexError):
                oldest = min(oldest, lane[0].number)
        return oldest

    def put(self, event: Event, depth: int, queue: Queue | None, force: bool = False) -> None:
        """Queue an event. `queue` is the backlog's, whose head this call takes over."""
        events = self._events
        counts = self._counts
        letter = Letter(event, depth)
        is_full = len(events) >= self._capacity and not force
        # One turn, which counts and queues or drops in one go: see `_runtime/backlog.py` on Ctrl-C.
        for number in counts.accepted:
            letter.number = number
            if queue:
                del queue[0]
            if not is_full:
                events.append(letter)
                break
            try:
                if not self._keeps_oldest:
                    events += (letter,)  # `append` would be a call
                    del events[0]
                next(counts.dropped)
            except IndexError:  # the consumer has emptied it
                is_full = False
            break
        if is_full:
            counts.report_drop(1, self._when_full)
        if len(events) > self.far_behind:
            make_way()
        if self.changed.waiters or self.closed:
            self._announce(letter)

    def put_report(self, letter: Letter, queue: Queue | None) -> None:
        """`put` for the reports' lane. A batch is kept or dropped whole, so any size fits."""
        reports = self._reports
        size = letter.size
        letter.end, beyond_oldest = self._measure_reports(size)
        for number in itertools.islice(self._counts.accepted, size - 1, size):  # as in `put`
            letter.number = number
            if queue:
                del queue[0]
            reports.append(letter)
        if beyond_oldest >= self._capacity:
            self._drop_reports(letter)
        if beyond_oldest > self.far_behind:
            make_way()
        if self.changed.waiters or self.closed:
            self._announce(letter)

    def put_first(self, item: object) -> None:
        """Queue something that has been counted as accepted already."""
        self._first.append(Letter(item, 0))
        self.changed.notify()

    def take(self, whole_batch: bool = False) -> Letter | None:
        """The next letter, which unless `whole_batch` holds a single event."""
        events = self._events
        reports = self._reports
        try:
            if self._first:
                letter = self._first.popleft()
            elif reports and not (events and events[0].number < reports[0].number):
                letter = reports.popleft()
            else:
                letter = events.popleft()
                if reports and self._has_report_before(letter):  # both came after the look above
                    events.appendleft(letter)
                    return self.take(whole_batch)
        except IndexError:  # it is empty, or another thread was quicker
            return None
        if self.room.waiters:
            self.room.notify()
        if letter.is_batch and not whole_batch:
            return self._split(letter)
        return letter

    def take_many(self, limit: int, whole_batches: bool) -> list[Letter]:
        """Letters of up to `limit` events, and the rest of a batch that passes it."""
        letters: list[Letter] = []
        events = self._events
        if limit > 1 and events and not (self._reports or self._first):
            # With a single lane in use, there is no need to compare numbers for each letter.
            count = min(limit, len(events))
            with contextlib.suppress(IndexError):  # producers that overflow it take some too
                letters.extend(events.popleft() for _ in range(count))
            if not (letters and self._has_report_before(letters[-1])):
                self.room.notify()
                return letters
            events.extendleft(reversed(letters))  # a report came meanwhile, and goes among them
            letters = []
        while limit > 0:
            letter = self.take(whole_batches)
            if letter is None:
                break
            letters.append(letter)
            limit -= letter.size
        return letters

    def gather(self, is_urgent: Callable[[], object]) -> None:
        """Let a trickle of events pile up for a moment, with no wake-up for each."""
        counts = self._counts
        enough = min(self._capacity // 64, _GATHER_EVENTS)
        goal = counts.count_settled() + enough
        self._wake_at = goal - 1
        self.changed.wait(lambda: counts.accepted.value >= goal or is_urgent(), _GATHER_SECONDS)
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
        left = 0
        while self.has_items():
            if (letter := self.take(whole_batch=True)) is not None:
                left += letter.size
        self._counts.drop(left, why)
        self.changed.notify()
        self.room.notify()

    def _has_report_before(self, letter: Letter) -> bool:
        try:
            return self._reports[0].number < letter.number
        except IndexError:
            return False

    def _announce(self, letter: Letter) -> None:
        if self.closed:  # it closed after the caller looked, so nobody else will count this
            self.close(None)
        elif letter.number >= self._wake_at:
            self.changed.notify()

    def _measure_reports(self, added: int) -> tuple[int, int]:
        """With `added` more events: the lane's end, and how many follow its oldest letter."""
        try:
            end = self._reports[-1].end + added
            return end, end - self._reports[0].end
        except IndexError:
            return added, 0

    def _drop_reports(self, newest: Letter) -> None:
        reports = self._reports
        dropped = 0
        try:
            if not self._keeps_oldest:
                while newest.end - reports[0].end >= self._capacity:
                    dropped += reports.popleft().size
            elif newest.end - newest.size - reports[0].end >= self._capacity - 1:
                dropped = reports.pop().size
        except IndexError:  # the consumer has emptied it
            pass
        finally:
            self._counts.drop(dropped, self._when_full)

    def _split(self, letter: Letter) -> Letter:
        """Take the next event of a batch, and put the rest back in front."""
        batch: Batch = letter.item
        index = len(batch) - letter.size
        if letter.size > 1:
            letter.size -= 1
            self._first.appendleft(letter)
        return Letter(batch.event(index), letter.depth)
