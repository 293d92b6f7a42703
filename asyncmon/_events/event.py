"""The one thing that travels on a bus."""

# ruff: noqa: SLF001 (the functions below are the library's side of `Event`)

from collections.abc import Mapping
from contextvars import Context, copy_context
from datetime import datetime
from typing import Any

from asyncmon._events.matching import Topic
from asyncmon._events.secrets import KeyTest
from asyncmon._events.values import capture, capture_masked, capture_strictly
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, check_int, check_name, check_step

_PREFIX = "structlog_"  # of its context variables, which hold `...` while they are unbound


class Event:
    """Something that happened: a name, a time and plain data. Every attribute is assignable.

    `timestamp` defaults to now. A value in `data` that cannot be logged raises `TypeError`.
    """

    __module__ = "asyncmon"

    # `new_event` sets only `name` and these four, so that the rest costs nothing until it is read.
    _data: dict[str, Any]
    _time_ns: int
    _bus_step: int | None
    _origin: Context | None  # the context variables where it was logged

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
        self._bus_step = self._origin = None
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
        self._context, self._restamp = capture_strictly(context), False

    def _read_context(self) -> dict[str, Any]:
        return read_context(self._origin, self._is_secret)

    def __getstate__(self) -> dict[str, Any]:
        resolved = {"_data": self.data, "_context": self.context, "_origin": None}
        state = vars(self) | resolved | {"_restamp": self._restamp and self._origin is None}
        state.pop("_is_secret", None)
        return state

    def __repr__(self) -> str:
        return f"Event({self.name!r}, {self.timestamp!r}, {self.data!r})"

    def _topic(self) -> Topic:
        return self.name


class _Unchecked(Event):
    """Without an `__init__`, making one takes half the time."""

    __init__ = object.__init__


def new_event(
    name: str, data: dict[str, Any], time_ns: int, step: int | None, origin: Context | None
) -> Event:
    """An event of values that are known to be right. `origin` is where it was logged."""
    event: Event = _Unchecked()
    event.name = name
    event._data = data
    event._time_ns = time_ns
    event._bus_step = step
    event._origin = origin
    return event


def restore(
    event: Event,
    context: dict[str, Any] | None = None,
    timestamp: datetime | None = None,
    step: int | None = None,
) -> None:
    """Set, with no checks, what most events lack. `step` overrides a field of that name."""
    event._context, event._timestamp, event._step = context, timestamp, step


def redact_context(event: Event, is_secret: KeyTest | None) -> None:
    """It takes effect when the context is first read, so that the reader pays for it."""
    event._is_secret = is_secret


def topic_of(event: Event) -> Topic:
    """What the router looks up."""
    return event._topic()


def origin_of(event: Event) -> Context | None:
    """The context variables where it was logged. Run code only in a copy of them."""
    return event._origin


def stored_fields(
    event: Event,
) -> tuple[int, datetime | None, dict[str, Any] | None, Context | None]:
    """Its time, the timestamp it was given, its context if that is read or set, and its origin."""
    # The origin alone does not tell what is redacted.
    context = event._context if event._is_secret is None else event.context
    return event._time_ns, event._timestamp, context, event._origin


def stamp(event: Event, step: int | None, is_secret: KeyTest | None) -> None:
    """Get it ready for `log_event`. A forwarded event keeps its step and context."""
    is_window = not isinstance(event._topic(), str)  # its keys are stats' names, such as "tokens"
    event._data = capture(event.data, event.name, None if is_window else is_secret)
    if event._restamp:
        event._bus_step = step
        event._context = None
        event._is_secret = is_secret
    elif is_secret is None:
        event._context = event.context
    else:
        event._context = capture(event.context, None, is_secret)
    event._origin = copy_context()


def snapshot(event: Event, to_log: bool = False) -> Event:
    """A copy that later changes do not reach. `to_log`: it is logged in the event's place."""
    twin: Event = Event.__new__(type(event))
    restamp = to_log and event._restamp and event._origin is None
    data = dict(event.data) if to_log else capture(event.data, None)  # `stamp` copies and redacts
    vars(twin).update(vars(event), _data=data, _restamp=restamp)
    return twin


def read_context(origin: Context | None, is_secret: KeyTest | None = None) -> dict[str, Any]:
    """What `structlog.contextvars.get_contextvars` gives there, with its secrets masked."""
    bound = {}
    for variable, value in origin.items() if origin else ():
        if variable.name.startswith(_PREFIX) and value is not ...:
            bound[variable.name.removeprefix(_PREFIX)] = value
    return bound and capture_masked(bound, is_secret)


def learn_secrets_of(origin: Context | None, is_secret: KeyTest | None) -> None:
    """Before a text is masked, as it may quote a context variable that nobody has read yet."""
    read_context(origin, is_secret)
