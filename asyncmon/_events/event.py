"""The one thing that travels on a bus."""

import contextvars
from collections.abc import Coroutine, Mapping
from datetime import datetime
from typing import Any, Self

from asyncmon._events.matching import Topic
from asyncmon._events.values import capture, capture_strictly
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, check_int, check_name

_PREFIX = "structlog_"  # of its context variables, which hold `...` while they are unbound


class Event:
    """Something that happened: a name, a time and plain data. Every attribute is assignable.

    `timestamp` defaults to now. A value in `data` that cannot be logged raises `TypeError`.
    """

    __module__ = "asyncmon"

    # `emit` sets only `name` and these four, so that the rest costs nothing until it is read.
    _data: dict[str, Any]
    _time_ns: int
    _bus_step: int | None
    _origin: contextvars.Context | None  # the context variables where it was logged

    _timestamp: datetime | None = None
    _step: int | None = None
    _context: dict[str, Any] | None = None

    # What delivery notes on an event.
    _reusable = False  # its maker may change it and log it again, so mailboxes take a copy
    _relogged_ns = 0  # when `log_event` last got it, whatever time it tells
    _restamp = False  # each logging gives it the bus's step and the current context
    _awaited: tuple[object, ...] = ()  # the targets in which `aemit` waited for room
    _started: Coroutine[Any, Any, object] | None = None  # a handler's call, yet to be awaited

    def __init__(
        self, name: str, timestamp: datetime | None = None, data: Mapping[str, Any] | None = None
    ) -> None:
        self.name = check_name(name)
        self._data = {} if data is None else capture_strictly(data)
        self._time_ns = clock.wall_ns()
        self._bus_step = self._origin = None
        self._restamp = True
        if timestamp is not None:
            self.timestamp = timestamp

    @property
    def data(self) -> dict[str, Any]:
        return self._data

    @data.setter
    def data(self, data: Mapping[str, Any]) -> None:
        self._data = capture_strictly(data)

    @property
    def time_ns(self) -> int:
        """Nanoseconds since the Unix epoch."""
        return self._time_ns

    @time_ns.setter
    def time_ns(self, time_ns: int) -> None:
        self._time_ns, self._timestamp = check_int(time_ns, "time_ns", -(2**70)), None

    @property
    def timestamp(self) -> datetime:
        """The datetime that was given, or else naive local time."""
        if self._timestamp is not None:
            return self._timestamp
        seconds, nanoseconds = divmod(self._time_ns, 10**9)
        return datetime.fromtimestamp(seconds).replace(microsecond=nanoseconds // 1000)

    @timestamp.setter
    def timestamp(self, timestamp: datetime) -> None:
        if not isinstance(timestamp, datetime):
            raise TypeError(f"timestamp must be a datetime, not {brief(timestamp)}")
        seconds = int(timestamp.replace(microsecond=0).timestamp())
        self._time_ns, self._timestamp = seconds * 10**9 + timestamp.microsecond * 1000, timestamp

    @property
    def step(self) -> int | None:
        """Its own `step` field, or else the last step that had ended when it was logged."""
        if self._step is not None:
            return self._step
        own = self._data.get("step")
        return own if type(own) is int else self._bus_step

    @step.setter
    def step(self, step: int | None) -> None:
        self._step = None if step is None else check_int(step, "step", -(2**63))
        self._bus_step = None

    @property
    def context(self) -> dict[str, Any]:
        """structlog's context variables, as they were bound when it was logged."""
        if self._context is None:
            self._context = self._read_context()
        return self._context

    @context.setter
    def context(self, context: Mapping[str, Any]) -> None:
        self._context, self._restamp = capture_strictly(context), False

    def _read_context(self) -> dict[str, Any]:
        return read_context(self._origin)

    def _logged_ns(self) -> int:
        return self._relogged_ns or self._time_ns

    def _topic(self) -> Topic:
        """What the router looks up."""
        return self.name

    def _stamp(self, step: int | None) -> None:
        """Get ready to be logged by `log_event`. A forwarded event keeps its step and context."""
        self._data = capture(self.data, self.name)
        if self._restamp:
            self._bus_step, self._context = step, None
        else:
            self._context = self.context
        self._origin, self._reusable = contextvars.copy_context(), True
        self._relogged_ns = clock.wall_ns()

    def _snapshot(self) -> Self:
        """A copy that later changes to this event do not reach."""
        twin = object.__new__(type(self))
        data = capture(self.data, None)
        vars(twin).update(vars(self), _data=data, _restamp=False)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        resolved = {"_data": self.data, "_context": self.context, "_origin": None}
        state = vars(self) | resolved
        for note in ("_reusable", "_relogged_ns", "_awaited", "_started"):
            state.pop(note, None)
        return state | {"_restamp": self._restamp and self._origin is None}

    def __repr__(self) -> str:
        return f"Event({self.name!r}, {self.timestamp!r}, {self.data!r})"


class Emitted(Event):
    """An `Event` that `emit` fills in. Without an `__init__`, making one takes half the time."""

    __init__ = object.__init__


def read_context(origin: contextvars.Context | None) -> dict[str, Any]:
    """What `structlog.contextvars.get_contextvars` gives there, without importing structlog."""
    bound = {}
    for variable, value in origin.items() if origin else ():
        if variable.name.startswith(_PREFIX) and value is not ...:
            bound[variable.name.removeprefix(_PREFIX)] = value
    return bound and capture(bound, None)
