"""`track`: its arguments, and its `with` and `async with` blocks."""

import functools
import os
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from asyncmon._bus import core_of, default_bus
from asyncmon._metrics.series.info import Length, WindowSize, check_window
from asyncmon._probes.resources.watch import watch_resources
from asyncmon._probes.watchdog import watchdog
from asyncmon._runtime.checks import Duration, StrPath, check_duration, check_name
from asyncmon._runtime.endings import CANCELLED, outcome_of
from asyncmon._runtime.loops import current_loop
from asyncmon._runtime.wakeup import in_thread
from asyncmon._tracking.config import plain_config
from asyncmon._tracking.merging import Merging
from asyncmon._tracking.session import Accessory, Session

F = TypeVar("F", bound=Callable[..., Any])

_core = core_of(None)


def track(
    folder: StrPath,
    *,
    name: str | None = None,
    config: object = None,
    window_size: WindowSize | None = None,
    stall_after: Duration | None = 60.0,
    blocked_after: Duration | None = 0.5,
    resource_interval: Duration | None = 1.0,
    rank_timeout: Duration | None = 30.0,
    nest_timers: bool = True,
    catch_sigterm: bool = True,
) -> "Tracking":
    """Log a run to `folder`, for `asyncmon report`. Use `with` or `async with`, in each process.

    It logs every event and stat, who ran with which `config` (a dict, a dataclass or an argparse
    namespace), and how the block ended. A folder that holds a run resumes it, as a new attempt.
    `name` defaults to the folder's. `window_size` is `configure`'s, for the block's duration.
    `async with` also does what `running()` does.

    None turns off each of these: `stall_after` and `blocked_after` of `watchdog`, the interval of
    `watch_resources`, and `rank_timeout`, which is the `timeout` of `merge_ranks`. `nest_timers`
    has each timer note the one that it runs inside. With `catch_sigterm`, the log is completed
    before the process dies of SIGTERM or SIGHUP, unless the program has a handler of its own.

    Entering raises `OSError` if the folder cannot be written, and `RuntimeError` inside another
    `track`.
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder must be a path such as 'runs/a', not {folder!r}")
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    merging = None
    if rank_timeout is not None:
        merging = Merging(check_duration(rank_timeout, "rank_timeout", ", or None"))
    accessories: list[Accessory] = []
    if window_size is not None:
        accessories.append(_DefaultWindow(check_window(window_size)))
    if nest_timers:
        accessories.append(_Nesting())
    if stall_after is not None or blocked_after is not None:
        accessories.append(watchdog(stall_after, blocked_after))
    if resource_interval is not None:
        check_duration(resource_interval, "resource_interval", ", or None")
        accessories.append(watch_resources(resource_interval))
    name = path.name if name is None else check_name(name)
    plain = plain_config(config, _core.is_secret)
    return Tracking(Session(path, name, plain, accessories, merging, catch_sigterm))


class _DefaultWindow:
    """Sets the length of windows, and puts the old one back."""

    def __init__(self, length: Length) -> None:
        self._length = length
        self._before: Length | None = None

    def __enter__(self) -> None:
        self._before = _core.window_of()
        _core.set_default_window(self._length)

    def __exit__(self, *exc_info: object) -> None:
        if self._before is not None:
            _core.close_windows()  # or their samples would move to the old length
            _core.set_default_window(self._before)


class _Nesting:
    """Has each timer note the one that it runs inside."""

    def __enter__(self) -> None:
        _core.watch_blocks(self, "nesting")

    def __exit__(self, *exc_info: object) -> None:
        _core.unwatch_blocks(self)


class _WatchedExit:
    """An exit method that shows whether its block is over, even if it never got to run.

    Ctrl-C can land before the first line of any function. But a `with` statement binds the exit
    method just before it enters, and is the only one to hold that until it is done.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, tracking: "Tracking | None", kind: type) -> Callable[..., Any]:
        if tracking is None:
            return self._method
        bound = types.MethodType(self._method, tracking)
        _bound_exits[tracking] = weakref.ref(bound)
        return bound


_bound_exits: weakref.WeakKeyDictionary["Tracking", weakref.ref[Any]] = weakref.WeakKeyDictionary()


def _watched(method: F) -> F:
    return cast(F, _WatchedExit(method))


class Tracking:
    """What `track` returns. `run_id`, `attempt` and `rank` are there once it is entered."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_used = False

    @property
    def folder(self) -> Path:
        return self._session.folder

    @property
    def name(self) -> str:
        return self._session.name

    @property
    def run_id(self) -> str:
        return self._session.attempt.run_id

    @property
    def attempt(self) -> int:
        """From 1."""
        return self._session.attempt.number

    @property
    def rank(self) -> int | None:
        """None outside a job of ranks."""
        return self._session.rank

    def __enter__(self) -> Self:
        session = self._unused_session()
        try:
            session.claim()
            session.open_log()
            session.start()
        except BaseException as error:
            session.leave(outcome_of(error))
            raise
        return self

    @_watched
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._session.leave(outcome_of(error))
        finally:
            self._session.leave(CANCELLED)  # if Ctrl-C came before that had begun

    async def __aenter__(self) -> Self:
        session = self._unused_session()
        session.is_in_task = True
        try:
            session.claim()
            await in_thread(session.open_log)
            session.start()
            self._running = default_bus.running()
            await self._running.__aenter__()
        except BaseException as error:
            session.leave(outcome_of(error))
            raise
        return self

    @_watched
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._session
        if not session.is_current():
            return
        try:
            session.is_leaving = True
            try:
                if current_loop() is not None:  # else the collector closes an abandoned coroutine
                    finish = functools.partial(session.finish, outcome_of(error))
                    await in_thread(finish, on_cancel=session.hurry)
            finally:
                await self._running.__aexit__(None, None, None)
        finally:
            session.leave(CANCELLED)

    def _unused_session(self) -> Session:
        if self._is_used:
            raise RuntimeError("this track() has been used; call it again for another attempt")
        self._is_used = True
        bound_exit = _bound_exits.get(self)
        if bound_exit is not None and bound_exit() is not None:
            self._session.is_block_over = lambda: bound_exit() is None
        return self._session
