"""The one thing that travels on a bus."""

from collections.abc import Mapping
from contextvars import Context, copy_context
from datetime import datetime
from typing import Any

from asyncmon._events.context import read_context
from asyncmon._events.matching import Topic
from asyncmon._events.secrets import KeyTest
from asyncmon._events.values import capture, capture_strictly
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, check_int, check_name, check_step


class Event:
    """Something that happened: a name, a time and plain data. Every attribute is assignable.

    `timestamp` defaults to now. A value in `data` that cannot be logged raises `TypeError`.
    """

    __module__ = "asyncmon"

    # `_unchecked` sets only `name` and these four, so that the rest costs nothing until it is read.
    _data: dict[str, Any]
    _time_ns: int
    _bus_step: int | None
    _origin: Context | None  # where it was logged; run code only in a copy of it

    _timestamp: datetime | None = None
    _step: int | None = None
    _context: dict[str, Any] | None = None
    _is_secret: KeyTest | None = None  # what its bus redacts, for when the context is read

    _restamp = False  # each logging gives it the bus's step and the current context

    def __init__(
        self, name: str, timestamp: datetime | None = None, data: Mapping[str, Any] | None = None
    ) -> None:
        self.name = check_name(name)
        self._data = {} if data is None else capture_strictly(data)
        self._time_ns = clock.wall_ns()
        self._bus_step = None
        self._origin = None
        self._restamp = True
        if timestamp is not None:
            self.timestamp = timestamp

    @property
    def data(self) -> dict[str, Any]:
        """A copy of what was logged, as plain values."""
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
        self._time_ns = check_int(time_ns, "time_ns", -(2**70))
        self._timestamp = None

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
        self._time_ns = seconds * 10**9 + timestamp.microsecond * 1000
        self._timestamp = timestamp

    @property
    def step(self) -> int | None:
        """Its own `step` field, or else the last step that had ended when it was logged."""
        if self._step is not None:
            return self._step
        own = self._data.get("step")
        if type(own) is float and own.is_integer():
            return int(own)
        return own if type(own) is int else self._bus_step

    @step.setter
    def step(self, step: int | None) -> None:
        self._step = None if step is None else check_step(step)
        self._bus_step = None

    @property
    def context(self) -> dict[str, Any]:
        """structlog's context variables, as they were bound when it was logged, less secrets."""
        if self._context is None:
            self._context = self._read_context()
        return self._context

    @context.setter
    def context(self, context: Mapping[str, Any]) -> None:
        self._context = capture_strictly(context)
        self._restamp = False

    def _read_context(self) -> dict[str, Any]:
        return read_context(self._origin, self._is_secret)

    def __getstate__(self) -> dict[str, Any]:
        resolved = {
            "_data": self.data,
            "_context": self.context,
            "_origin": None,  # a `Context` does not pickle
            "_restamp": self._restamp and self._origin is None,
        }
        state = vars(self) | resolved
        state.pop("_is_secret", None)
        return state

    def __repr__(self) -> str:
        return f"Event({self.name!r}, {self.timestamp!r}, {self.data!r})"

    # The rest is for the library.

    @staticmethod
    def _unchecked(
        name: str, data: dict[str, Any], time_ns: int, step: int | None, origin: Context | None
    ) -> "Event":
        """An event of values that are known to be right. `origin` is where it was logged."""
        event: Event = _Unchecked()
        event.name = name
        event._data = data
        event._time_ns = time_ns
        event._bus_step = step
        event._origin = origin
        return event

    def _restore(
        self,
        context: dict[str, Any] | None = None,
        timestamp: datetime | None = None,
        step: int | None = None,
    ) -> None:
        """Set, with no checks, what most events lack. `step` overrides a field of that name."""
        self._context = context
        self._timestamp = timestamp
        self._step = step

    def _redact_context(self, is_secret: KeyTest | None) -> None:
        """Hide these keys in its context when that is first read, so that the reader pays."""
        self._is_secret = is_secret

    def _topic(self) -> Topic:
        """What the router looks up."""
        return self.name

    def _stored_fields(self) -> tuple[int, datetime | None, dict[str, Any] | None]:
        """Its time, the timestamp that it was given, and its context if `_origin` lacks that."""
        context = self._context if self._is_secret is None else self.context
        return self._time_ns, self._timestamp, context

    def _stamp(self, step: int | None, is_secret: KeyTest | None) -> None:
        """Get it ready for `log_event`. A forwarded event keeps its step and context."""
        is_window = not isinstance(self._topic(), str)  # its keys are names such as "tokens"
        is_secret_field = None if is_window else is_secret
        self._data = capture(self.data, self.name, is_secret_field)
        if self._restamp:
            self._bus_step = step
            self._context = None
            self._is_secret = is_secret
        elif is_secret is None:
            self._context = self.context
        else:
            self._context = capture(self.context, None, is_secret)
        self._origin = copy_context()

    def _snapshot(self, to_log: bool = False) -> "Event":
        """A copy that later changes do not reach. `to_log`: it is logged in this one's place."""
        twin: Event = Event.__new__(type(self))
        restamp = to_log and self._restamp and self._origin is None
        data = dict(self.data) if to_log else capture(self.data, None)  # `_stamp` copies too
        vars(twin).update(vars(self), _data=data, _restamp=restamp)
        return twin


class _Unchecked(Event):
    """Without an `__init__`, making one takes half the time."""

    __init__ = object.__init__
