"""One series' open window: when it ends, and what happens then."""

import contextvars
import functools
from typing import TYPE_CHECKING, Any

from asyncmon._events.dispatch import dispatch
from asyncmon._metrics import unread
from asyncmon._metrics.options import LabelKey, Length, Options
from asyncmon._metrics.samples import MAX_LOOSE, Closed, Part, fold, is_waiting, pile_up
from asyncmon._metrics.stat_event import STAT_EVENT, StatEvent
from asyncmon._runtime import clock
from asyncmon._runtime.gate import Gate
from asyncmon._runtime.ticker import Ticker

if TYPE_CHECKING:
    from asyncmon._metrics.registry import Registry

BATCH = 8192  # samples that are summarised together
_SHORT_NS = 10**9  # in windows up to this long, every sample reads the clock
_MARGIN_NS = 10**8  # and in longer ones, those this near the end
_UNARMED = -1
_NEVER = 2**100

# One gate for all stats: with one each, two finalizers that record could wait for each other.
gate = Gate()
ticker = Ticker(gate)


class Window:
    """Recorders append to `_buffer` with no lock while it is shorter than `_room`.

    All else happens inside the gate, which takes samples from the buffer's front and never
    replaces the list. So each sample is taken exactly once, whatever the interleaving.
    """

    __slots__ = (
        *(
            "_buffer",
            "_room",
            "_limit",
            "_sealed",
            "_quota",
            "_start",
            "_end",
            "_armed_for",
            "_last",
        ),
        *("_registry", "_key", "_options", "_topic", "_on_device", "__weakref__"),
    )

    def __init__(self, registry: "Registry", name: str, labels: LabelKey, options: Options) -> None:
        self._buffer: list[Any] = []
        self._registry = registry
        self._key = name, labels
        self._options = options
        self._topic = STAT_EVENT, name
        self._limit = BATCH if options.max_samples is None else 0  # a quota is kept in the gate
        self._reset()

    def _reset(self) -> None:
        self._room = 0
        self._buffer.clear()
        self._sealed: list[Part] = []  # the window's samples that have left the buffer
        self._start, self._end = clock.now_ns(), _UNARMED
        self._quota = self._options.max_samples
        self._last: tuple[Closed, int] | None = None  # the last closed window, and its length
        self._on_device = False

    def _put(self, part: Part) -> None:
        """Record a sample for which there was no room."""
        end = self._end
        if clock.now_ns() < end and len(self._buffer) < self._limit:
            self._buffer.append(part)
            if self._end != end:  # it closed just now, and the next must not be left unarmed
                gate.run(self._tick, True)
        else:
            gate.run(self._admit, part, False)

    # The rest runs inside the gate.

    def _admit(self, part: Part, is_bulky: bool) -> None:
        now = clock.now_ns()
        self._roll(now, by_caller=True)
        if self._end == _UNARMED:
            self._arm(now)
        if self._quota == 0:
            return
        self._on_device |= type(part) is unread.Unread
        self._buffer.append(part)
        if self._quota is not None:
            self._quota -= 1
        if self._quota == 0 and self._end != _NEVER:  # a step's number is known only at its end
            self._close(now, by_caller=True)
        elif is_bulky or len(self._buffer) >= BATCH:
            self._seal(is_bulky)

    def _tick(self, by_caller: bool) -> None:
        now, end = clock.now_ns(), self._end
        if self._roll(now, by_caller):
            # Look again later, for a recorder that saw room and was suspended before it appended.
            ticker.wake_at(end + self._armed_for, self)
        if self._end == _UNARMED:
            if self._buffer:
                self._arm(now)
        elif self._end != _NEVER:
            self._schedule(now)

    def _length(self) -> Length:
        return self._options.window_size or self._registry.window_size

    def _arm(self, now: int) -> None:
        length = self._length()
        if length == "step":
            self._end, self._room = _NEVER, self._limit
            self._registry.stepped.add(self)
        else:
            self._armed_for = length  # the setting may change while this window is open
            aligned = now - (now - clock.origin_ns) % length
            self._start, self._end = max(self._start, aligned), aligned + length
            self._schedule(now)

    def _schedule(self, now: int) -> None:
        is_far = self._armed_for > _SHORT_NS and now < self._end - _MARGIN_NS
        self._room = self._limit if is_far else 0
        ticker.wake_at(self._end - _MARGIN_NS if is_far else self._end, self)

    def _rearm(self, jump: int = 0) -> None:
        """The clock or the length changed. The samples so far move to the window of now."""
        was_armed = self._end != _UNARMED
        self._start += jump
        self._end, self._room = _UNARMED, 0
        self._registry.stepped.discard(self)
        if was_armed:
            self._arm(clock.now_ns())

    def _roll(self, now: int, by_caller: bool) -> bool:
        """Close the window if its time is over."""
        end = self._end
        if not 0 <= end <= now:
            return False
        self._end, self._room, self._quota = _UNARMED, 0, self._options.max_samples
        self._close(end, by_caller)
        return True

    def _close_now(self, by_caller: bool = True) -> None:
        now = clock.now_ns()
        self._roll(now, by_caller)
        self._quota = self._options.max_samples
        self._close(now, by_caller)

    def _seal(self, is_bulky: bool = False) -> None:
        """Move the buffer's samples on, to the window and the totals."""
        parts = self._buffer.copy()
        if not (taken := len(parts)):
            return
        if is_bulky or taken >= MAX_LOOSE:
            parts = fold(parts)  # before the removal, so that Ctrl-C in here loses nothing
        del self._buffer[:taken]
        if self._sealed:
            pile_up(self._sealed, parts)
        else:
            self._sealed = parts
        for totals in self._registry.totals:
            totals.add(self._key, self._options, parts)
        if self._on_device and (waiting := [*filter(is_waiting, parts)]):
            job = functools.partial(unread.read, waiting)
            gate.afterwards(self._registry.router.reader.post, job)

    def _close(self, end: int, by_caller: bool, step: int | None = None) -> None:
        start, self._start = self._start, end
        if self._buffer:
            self._seal()
        if not self._sealed:
            return
        samples, self._sealed = Closed(self._sealed), []
        self._last = samples, end - start
        router = self._registry.router
        if self._registry.muted or not (route := router.routes[self._topic]):
            return
        event = self._event(samples, start, end, step)
        if self._on_device:  # behind the reads, also of this stat's earlier windows
            gate.afterwards(router.reader.post, functools.partial(dispatch, route, event))
        elif by_caller:
            gate.afterwards(dispatch, route, event)
        else:
            gate.afterwards(router.courier.post, functools.partial(dispatch, route, event))

    def _event(self, samples: Closed, start: int, end: int, step: int | None) -> StatEvent:
        event = StatEvent.__new__(StatEvent)  # all of it is checked already
        event.stat, event.labels = self._key[0], dict(self._key[1])
        event.unit, event.aggregations = self._options.unit, self._options.reported()
        event.end_ns = event._time_ns = clock.to_wall(end)
        event.start_ns = event.end_ns - (end - start)
        event.rank = self._registry.rank
        event._samples, event._origin = samples, contextvars.copy_context()
        event._by_step = step is not None
        event._bus_step = self._registry.router.step if step is None else step
        return event
