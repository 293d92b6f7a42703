"""The tasks, threads and children that have died in a run, by their error's type and line."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, Literal

import msgspec

from asyncmon._bus import core_of
from asyncmon._events.event import Event
from asyncmon._events.names import CHILD_CRASHED, TASK_FAILED
from asyncmon._probes import untaken
from asyncmon._runtime import native, scheduler
from asyncmon._runtime.endings import first_failure
from asyncmon._runtime.loops import Loop
from asyncmon._state.dumps import Crash
from asyncmon._state.format import Death
from asyncmon._text.values import cut_to
from asyncmon._tracking import failure

MOST_KINDS = 100
"""Those that come later are counted together."""

_MOST_IN_STATE = 10
_MOST_HELD = 1000  # that one state counts
_LONGEST_ERROR = 300
_GATHERING = 0.5  # seconds for which alike deaths wait to share an event
_OTHERS = "other errors"

_Kind = Literal["task", "thread", "child"]

_core = core_of(None)


class Deaths:
    """`on_first` hears of the first of each kind. It must not wait."""

    def __init__(self, on_first: Callable[[Death], object]) -> None:
        self._on_first = on_first
        self._fields: dict[object, dict[str, Any]] = {}  # of the first, by key
        self._unlogged: deque[object] = deque()  # a key for each death
        self._logged: dict[object, Death] = {}
        self._logging = native.RLock()
        self._alarm: scheduler.Alarm | None = None

    def start(self) -> None:
        untaken.watch(self._note_error)

    def stop(self, loops: Sequence[Loop]) -> None:
        """What nobody has taken by now counts too."""
        untaken.unwatch()
        untaken.search_heap(is_last=True)
        for error in untaken.held(loops):
            self._note_error("task", error)

    def note_crash(self, crash: Crash) -> None:
        fields = {"error": crash.signal, "traceback": crash.stack, **failure.place_of(crash.line)}
        fields["in_python"] = crash.is_in_python_thread
        self._note("child", (crash.signal, crash.line), lambda: fields)

    def so_far(self) -> tuple[Death, ...]:
        return tuple(self._logged.copy().values())[-_MOST_IN_STATE:]

    def held(self, loops: Sequence[Loop]) -> tuple[Death, ...]:
        """The tasks whose errors the program may yet take."""
        alike: dict[object, list[BaseException]] = {}
        for raised, _ in zip(untaken.held(loops), range(_MOST_HELD), strict=False):
            error = first_failure(raised)
            alike.setdefault((type(error), failure.line_of(error)), []).append(error)
        deaths = []
        for first, *others in list(alike.values())[:_MOST_IN_STATE]:
            text = cut_to(failure.text_of(first), _LONGEST_ERROR)
            place = failure.place_of(failure.line_of(first))
            deaths.append(Death("task", text, **place, count=1 + len(others), is_held=True))
        return tuple(deaths)

    def take_events(self) -> list[Event]:
        """For those that have died since the last call."""
        if not self._logging.acquire(timeout=_GATHERING):  # a signal may have stopped its holder
            return []
        try:
            counts: dict[object, int] = {}
            for _ in range(len(self._unlogged)):
                key = self._unlogged.popleft()
                counts[key] = counts.get(key, 0) + 1
            return [self._event_for(key, count) for key, count in counts.items()]
        finally:
            self._logging.release()

    def _note_error(self, kind: _Kind, raised: BaseException) -> None:
        error = first_failure(raised)
        key = type(error).__qualname__, failure.line_of(error)
        self._note(kind, key, lambda: failure.fields_of(raised))

    def _note(self, kind: _Kind, cause: object, describe: Callable[[], dict[str, Any]]) -> None:
        """It may run in a finalizer, so it takes no lock."""
        key = kind, cause
        if key not in self._fields and len(self._fields) >= MOST_KINDS:
            key = kind, _OTHERS
            self._fields.setdefault(key, {"kind": kind, "error": _OTHERS})
        elif key not in self._fields:
            self._fields[key] = {"kind": kind, **describe()}
        self._unlogged.append(key)
        if self._alarm is None or not self._alarm.is_set():
            self._alarm = scheduler.call_later(_GATHERING, self._publish)

    def _publish(self) -> None:
        with contextlib.suppress(RuntimeError):  # out of threads
            _core.publish_later(self.take_events())

    def _event_for(self, key: object, count: int) -> Event:
        fields = self._fields[key] | {"count": count}
        name = CHILD_CRASHED if fields["kind"] == "child" else TASK_FAILED
        before = self._logged.get(key)
        if before is not None:
            fields.pop("traceback", None)
            self._logged[key] = msgspec.structs.replace(before, count=before.count + count)
            return _core.own_event(name, fields, Context())
        event = _core.own_event(name, fields, Context())
        self._logged[key] = death_of(fields["kind"], event.data, count)
        self._on_first(self._logged[key])
        return event


def death_of(kind: Any, fields: dict[str, Any], count: int = 1) -> Death:
    """From an event's fields."""
    error = cut_to(str(fields.get("error")), _LONGEST_ERROR)
    return Death(kind, error, fields.get("file"), fields.get("line"), fields.get("function"), count)
