"""The timestamps of each call, on their way to the totals.

A caller only appends to its recorder's lists, without a lock. Whoever takes from them removes
just the items that it copied, so none is lost.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from asyncmon._runtime import native
from asyncmon.bench._callers.replies import Reply, TokenCounts, describe

FLUSH_SIZE = 4096
"""A caller flushes its recorder when `spans` holds this many numbers."""
_FLUSH_SIZE_OF_ROWS = 4 * FLUSH_SIZE


class CallRecord(NamedTuple):
    """One call, in readings of the real clock. Each field is an int, or an array for many calls."""

    due: Any
    begin: Any
    end: Any
    failed: Any = 0
    found_caller: Any = 0
    """A caller was free when the call was due, so any wait is the load generator's fault."""
    first_token: Any = 0
    tokens: Any = 0
    tokens_are_guessed: Any = 0
    check_ns: Any = 0
    paced_ns: Any = 0
    paced_tokens: Any = 0
    """The two parts of a `Pace`."""


_WIDTH = len(CallRecord._fields)


class RecordedCalls(NamedTuple):
    """Calls on their way from a recorder to the totals, maybe from another process."""

    spans: list[int]
    """The beginning and the end of each call that has nothing else to tell."""
    rows: list[int]
    """A `CallRecord` for each other call."""
    gaps: list[int]
    """The times between the tokens of streams."""
    errors: list[tuple[str, str]]
    """The kind of each error, and for the first of a kind its text."""
    counts: list[TokenCounts]
    """For each call to an LLM server that succeeded."""

    @classmethod
    def empty(cls) -> Self:
        return cls([], [], [], [], [])

    @property
    def calls(self) -> int:
        return len(self.spans) // 2 + len(self.rows) // _WIDTH

    def add(self, other: "RecordedCalls") -> None:
        for ours, theirs in zip(self, other, strict=True):
            ours.extend(theirs)  # type: ignore[attr-defined]

    def one_by_one(self) -> Iterator[CallRecord]:
        for begin, end in zip(self.spans[::2], self.spans[1::2], strict=True):
            yield CallRecord(begin, begin, end)
        for first in range(0, len(self.rows), _WIDTH):
            yield CallRecord(*self.rows[first : first + _WIDTH])

    def columns(self) -> CallRecord:
        """All the calls, with an array in each field."""
        spans = np.fromiter(self.spans, np.int64, len(self.spans)).reshape(-1, 2)
        rows = np.fromiter(self.rows, np.int64, len(self.rows)).reshape(-1, _WIDTH)
        table = np.zeros((self.calls, _WIDTH), np.int64)
        table[: len(spans), :3] = spans[:, [0, 0, 1]]  # Each was due when it began.
        table[len(spans) :] = rows
        return CallRecord(*table.T)


class Recorder:
    """One caller's calls, until they are flushed to `sink` or taken."""

    def __init__(
        self,
        sink: Callable[[RecordedCalls], object],
        on_call: Callable[[CallRecord], None] | None = None,
    ) -> None:
        self._sink = sink
        self.on_call = on_call
        self._held = RecordedCalls.empty()
        self.spans = self._held.spans
        """The timed loop appends to it directly."""
        self._error_kinds: set[str] = set()  # those whose text has been kept
        self._taking = native.RLock()
        self._calls_taken = 0
        self.free_ns = 0
        """When the caller last became free."""
        self.gave_up = False
        """An arrival waited for longer than `max_queue_time`."""

    @classmethod
    def discarding(cls) -> Self:
        return cls(sink=lambda _: None)

    def add(self, due: int, begin: int, reply: Reply) -> None:
        """Record one call. `due` is 0 for a call without an arrival time."""
        held = self._held
        if reply.error is None:
            held.gaps.extend(reply.gaps)
            if reply.counts:
                held.counts.append(reply.counts)
        else:
            kind = type(reply.error).__name__
            text = "" if kind in self._error_kinds else describe(reply.error)
            held.errors.append((kind, text))
            self._error_kinds.add(kind)
        # The fields of a `CallRecord`, which would cost a Python call to make.
        row = (
            due or begin,
            begin,
            reply.end_ns,
            reply.error is not None,
            due > self.free_ns,
            reply.first_token_ns,
            reply.tokens,
            reply.tokens_are_guessed,
            reply.check_ns,
            *reply.pace,
        )
        held.rows.extend(row)
        self.free_ns = reply.end_ns + reply.check_ns
        if self.on_call:
            self.on_call(CallRecord(*row))
        if len(held.rows) + len(held.gaps) >= _FLUSH_SIZE_OF_ROWS:
            self.flush()

    def extend(self, batch: RecordedCalls) -> None:
        """Add the calls that a recorder in another process took."""
        if self.on_call:
            for call in batch.one_by_one():
                self.on_call(call)
        self._held.add(batch)
        self.flush()

    def count(self) -> int:
        with self._taking:
            return self._calls_taken + self._held.calls

    def has_calls(self) -> bool:
        return any(self._held)

    def take(self) -> RecordedCalls:
        with self._taking:
            batch = RecordedCalls(*map(_take, self._held))
            self._calls_taken += batch.calls
            return batch

    def flush(self) -> None:
        """Give the sink the calls that are held, after any that another thread is giving it."""
        with self._taking:
            if self.has_calls():
                self._sink(self.take())


def _take(items: Any) -> Any:
    taken = items[:]
    del items[: len(taken)]  # Items added since the copy stay.
    return taken
