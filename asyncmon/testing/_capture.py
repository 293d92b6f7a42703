"""Keeping what is logged and recorded, for a test to look at."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, overload

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._events.event import Event
from asyncmon._events.matching import Match, Patterns
from asyncmon._events.names import OPT_IN
from asyncmon._metrics.series.labels import Labels, label_key
from asyncmon._metrics.timers.decorate import scope
from asyncmon._runtime.checks import brief, check_name, check_timeout
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._summary.summary import Summary
from asyncmon.testing._expectation import Expectation, describe

_SHOWN = 50  # events, from the end
_SHOWN_HITS = 5  # of the events that match


class NotLoggedInTime(AssertionError, TimeoutError):
    pass


class Capture(Sequence[Event]):
    """The events logged from any task or thread, in order, from `capture()`.

    Its methods take a name, which may be a glob or a stat's name, and fields. A field is looked
    up in the event's data, labels, step and context. A callable is a test for the field's value.
    """

    __module__ = "asyncmon.testing"

    def __init__(self, bus: Bus, patterns: Patterns) -> None:
        self._patterns = patterns
        self._events: list[Event] = []
        self._arrival = Wakeup()
        self._tap = core_of(bus).tap()

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return self._events[index]

    def __len__(self) -> int:
        return len(self._events)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return self._events == list(other)

    def __repr__(self) -> str:
        return f"<Capture of {len(self)} events>"

    def __str__(self) -> str:
        """The latest events, and what each stat recorded."""
        events = self._events.copy()
        skipped = max(len(events) - _SHOWN, 0)
        lines = []
        if skipped:
            lines.append(f"({skipped} earlier events)")
        for index in range(skipped, len(events)):
            lines.append(f"[{index}] {describe(events[index])}")
        for info, samples in self._tap.read()[:_SHOWN]:
            labels = f" {dict(info.labels)}" if info.labels else ""
            lines.append(f"stat {info.name!r}{labels}: {samples.summary}")
        return "\n".join(lines) or "Nothing was logged or recorded."

    async def wait_for(self, name: str, /, timeout: float | None = 5.0, **fields: Any) -> Event:
        """The first such event, whether it came before this call or comes within `timeout`.

        The time-out is real time. Its error is both an `AssertionError` and a `TimeoutError`.
        """
        __tracebackhide__ = True
        expected = self._expect(name, fields)
        position = 0

        def has_come() -> bool:
            nonlocal position
            while position < len(self._events):
                if expected.matches(self._events[position]):
                    return True
                position += 1
            return False

        if not await self._arrival.until(has_come, check_timeout(timeout)):
            raise NotLoggedInTime(
                f"Expected {expected} within {timeout} s.\n{expected.explain_absence(self[:])}"
            )
        return self._events[position]

    def assert_logged(self, name: str, /, **fields: Any) -> Event:
        """Return the first such event."""
        __tracebackhide__ = True
        expected = self._expect(name, fields)
        events = self[:]
        found = next(filter(expected.matches, events), None)
        if found is None:
            raise AssertionError(f"Expected {expected}.\n{expected.explain_absence(events)}")
        return found

    def assert_not_logged(self, name: str, /, **fields: Any) -> None:
        __tracebackhide__ = True
        unwanted = self._expect(name, fields)
        events = self[:]
        hits = unwanted.indices_in(events)
        if hits:
            lines = [f"Expected no {unwanted}, but found {len(hits)}:"]
            lines += [f"  [{index}] {describe(events[index])}" for index in hits[:_SHOWN_HITS]]
            raise AssertionError("\n".join(lines))

    def assert_order(self, *expected: str | tuple[str, Mapping[str, Any]]) -> None:
        """Each a name or (name, fields), these came in this order, perhaps with others between."""
        __tracebackhide__ = True
        if not expected:
            raise TypeError("assert_order needs the names of the events, such as ('start', 'end')")
        events = self[:]
        expectations = [self._expect_item(item) for item in expected]
        lines = ["Expected these in this order:"]
        position = 0
        for wanted in expectations:
            hits = wanted.indices_in(events)
            later = [index for index in hits if index >= position]
            if not later:
                lines.append(f"  {wanted}: not found")
                if hits:
                    lines.append(f"It came only earlier, at {hits[-_SHOWN_HITS:]}.")
                else:
                    lines.append(wanted.explain_absence(events))
                raise AssertionError("\n".join(lines))
            lines.append(f"  {wanted}: found at [{later[0]}]")
            position = later[0] + 1

    def summary(self, stat_name: str, *, labels: Labels | None = None) -> Summary:
        """All that the stat recorded during the capture, in open and closed windows alike.

        It merges every series of that name or, with `labels`, every one that has those labels.
        """
        name = check_name(stat_name, "a stat's name")
        wanted = set(label_key(labels))
        return Summary.merge(
            samples.summary
            for info, samples in self._tap.read()
            if info.name == name and wanted <= set(info.labels)
        )

    def _expect(self, name: str, fields: Mapping[str, Any]) -> Expectation:
        expected = Expectation(name, fields)
        if name in OPT_IN and not self._patterns.matches(name):
            raise ValueError(f"{name!r} reaches only those who name it; use capture({name!r})")
        return expected

    def _expect_item(self, item: object) -> Expectation:
        match item:
            case str():
                return self._expect(item, {})
            case (str() as name, Mapping() as fields):
                return self._expect(name, fields)
        raise TypeError(f"expected a name or a (name, fields) pair, not {brief(item)}")

    @contextlib.contextmanager
    def _listening(self, bus: Bus) -> Iterator[Self]:
        try:
            with bus.register_event_handler(self._keep, match=self._patterns.globs):
                yield self
        finally:
            self._tap.close()

    def _keep(self, event: Event) -> None:
        self._events.append(event)
        self._arrival.notify()


@scope
def capture(match: Match = "*", *, bus: Bus | None = None) -> Iterator[Capture]:
    """Keep the matching events, and what every stat records, while the block runs."""
    bus = resolve_bus(bus)
    with Capture(bus, Patterns(match))._listening(bus) as events:  # noqa: SLF001 (of this file)
        yield events
