"""`track`: its arguments, and its `with` and `async with` blocks."""

import functools
import os
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from asyncmon._bus import core_of, default_bus
from asyncmon._metrics.series.info import WindowSize, check_window
from asyncmon._runtime.checks import Duration, StrPath, check_duration, check_name
from asyncmon._runtime.endings import CANCELLED, outcome_of
from asyncmon._runtime.loops import current_loop
from asyncmon._runtime.wakeup import in_thread
from asyncmon._tracking import children as children  # from now on, a fork joins the run
from asyncmon._tracking.config import plain_config
from asyncmon._tracking.options import Options, check_sample_interval
from asyncmon._tracking.session import Session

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
    sample_interval: Duration | None = 0.02,
    nest_timers: bool = True,
    catch_sigterm: bool = True,
) -> "Tracking":
    """Log a run to `folder`, for `asyncmon report`. Use `with` or `async with`, in each process.

    It logs every event and stat, who ran with which `config` (a dict, a dataclass or an argparse
    namespace), and how the block ended. A folder that holds a run resumes it, as a new attempt.
    `name` defaults to the folder's. `window_size` is `configure`'s, for the block's duration.
    `async with` also does what `running()` does. Children that are forked, or started by
    `multiprocessing`, inside the block belong to the run.

    None turns off each of these: `stall_after` and `blocked_after` of `watchdog`, the intervals of
    `watch_resources` and of `sample_stacks` (as does 0), and `rank_timeout`, which is the `timeout`
    of `merge_ranks`. `nest_timers` has each timer note the one that it runs inside. With
    `catch_sigterm`, the log is completed before the process dies of SIGTERM or SIGHUP, unless the
    program has a handler of its own.

    Entering raises `OSError` if the folder cannot be written, and `RuntimeError` inside another
    `track`.
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder must be a path such as 'runs/a', not {folder!r}")
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    options = Options(
        window_size=None if window_size is None else check_window(window_size),
        stall_after=_nanoseconds(stall_after, "stall_after"),
        blocked_after=_nanoseconds(blocked_after, "blocked_after"),
        resource_interval=_nanoseconds(resource_interval, "resource_interval"),
        rank_timeout=_nanoseconds(rank_timeout, "rank_timeout"),
        sample_interval=check_sample_interval(sample_interval, "sample_interval"),
        nest_timers=bool(nest_timers),
        catch_signals=bool(catch_sigterm),
    )
    name = path.name if name is None else check_name(name)
    return Tracking(Session(path, name, plain_config(config, _core.is_secret), options))


def _nanoseconds(duration: Duration | None, what: str) -> int | None:
    return None if duration is None else check_duration(duration, what, ", or None")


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
