"""The tasks, threads and children that have died in a run, by their error's type and line."""

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextvars import Context
from traceback import walk_tb
from typing import Any, Literal

import msgspec

from asyncmon._bus import core_of
from asyncmon._events.event import Event
from asyncmon._events.names import CHILD_CRASHED, TASK_FAILED
from asyncmon._probes import untaken
from asyncmon._probes.sampling.sampler import wall_ns
from asyncmon._runtime import endings, native, scheduler, threads
from asyncmon._runtime.endings import first_failure
from asyncmon._runtime.loops import Loop
from asyncmon._state.dumps import Crash
from asyncmon._state.format import Death
from asyncmon._text.values import cut_to
from asyncmon._tracking import child_crashes, exit_code, failure

MOST_KINDS = 100
"""Those that come later are counted together."""

_MOST_IN_STATE = 10
_LONGEST_ERROR = 300
_GATHERING = 0.5  # seconds for which alike deaths wait to share an event
_OTHERS = "other errors"

_Kind = Literal["task", "thread", "main thread", "child"]

_core = core_of(None)


class Deaths:
    """`on_first` hears of the first of each kind. It must not wait."""

    def __init__(self, on_first: Callable[[Death], object]) -> None:
        self._on_first = on_first
        self._fields: dict[object, dict[str, Any]] = {}  # of the first, by key
        self._unlogged: deque[object] = deque()  # a key for each death
        self._logged: dict[object, Death] = {}
        self._held: dict[object, Death] = {}  # so that an error is turned into text once
        self._logging = native.RLock()
        self._alarm: scheduler.Alarm | None = None

    def start(self) -> None:
        untaken.watch(self._note_error)
        child_crashes.on_kill = functools.partial(self.note_crash, Crash("SIGKILL", None, True, ""))
        child_crashes.watch_pools()

    def stop(self, loops: Sequence[Loop]) -> None:
        untaken.unwatch()
        child_crashes.on_kill = None
        self.count_held(loops)

    def count_held(self, loops: Sequence[Loop]) -> None:
        """At the end, what nobody has taken by now counts too."""
        untaken.search_heap(is_last=True)
        for error, is_gathered in untaken.held(loops, is_last=True):
            if not is_gathered:
                self._note_error("task", error)
        if endings.is_sudden() and (fatal := _main_threads_error()):  # no end event tells of it
            self._note_error("main thread", fatal)

    def note_crash(self, crash: Crash) -> None:
        fields = {"error": crash.signal, "traceback": crash.stack, **failure.place_of(crash.line)}
        self._note("child", (crash.signal, crash.line), lambda: fields)

    def so_far(self) -> tuple[Death, ...]:
        return tuple(self._logged.copy().values())[-_MOST_IN_STATE:]

    def held(self, loops: Sequence[Loop]) -> tuple[Death, ...]:
        """Those that are not logged so far. The program may yet take a task's error."""
        counts: Counter[object] = Counter()
        described: dict[object, Death] = {}
        lines: dict[object, object] = {}
        errors = [("task", *one) for one in untaken.held(loops)]
        if main_error := _main_threads_error():
            errors.append(("main thread", main_error, False))
        for kind, error, is_gathered in errors:
            path = tuple((frame.f_code, line) for frame, line in walk_tb(error.__traceback__))
            if path not in lines:  # which is slow to work out
                lines[path] = failure.line_of(error)
            key = type(error), lines[path], is_gathered
            counts[key] += 1
            if key not in described and len(described) < _MOST_IN_STATE:
                described[key] = self._held.get(key) or _held_death(kind, error, is_gathered)
        self._held = described
        replace = msgspec.structs.replace
        return tuple(replace(death, count=counts[key]) for key, death in described.items())

    def take_events(self) -> list[Event]:
        """For those that have died since the last call."""
        if not self._logging.acquire(timeout=_GATHERING):  # a signal may have stopped its holder
            return []
        try:
            counts = Counter(self._unlogged.popleft() for _ in range(len(self._unlogged)))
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
            later = {"count": before.count + count, "time_ns": wall_ns()}
            self._logged[key] = msgspec.structs.replace(before, **later)
            return _core.own_event(name, fields, Context())
        event = _core.own_event(name, fields, Context())
        self._logged[key] = death_of(fields["kind"], event.data, count)
        self._on_first(self._logged[key])
        return event


def _main_threads_error() -> BaseException | None:
    """If that has ended it, while Python waits for other threads."""
    error = exit_code.uncaught_error() if threads.is_exiting() else None
    return error if isinstance(error, Exception) and not threads.is_host_single() else None


def _held_death(kind: str, raised: BaseException, is_gathered: bool) -> Death:
    error = first_failure(raised)
    fields = {"error": failure.text_of(error), **failure.place_of(failure.line_of(error))}
    death = death_of(kind, _core.own_event(TASK_FAILED, fields, Context()).data)
    return msgspec.structs.replace(death, is_held=True, is_gathered=is_gathered)


def death_of(kind: Any, fields: dict[str, Any], count: int = 1) -> Death:
    """From an event's fields."""
    error = cut_to(str(fields.get("error")), _LONGEST_ERROR)
    place: dict[str, Any] = {name: fields.get(name) for name in ("file", "line", "function")}
    return Death(kind, error, **place, count=count, time_ns=wall_ns())
