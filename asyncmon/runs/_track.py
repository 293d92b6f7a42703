"""`track`: the whole set-up of a run, and the order in which it is taken down.

Invariant: a process tracks one run at a time. Its block, SIGTERM and exit may each end it, on
different threads. The first of them decides the status, and the log takes one end event only.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import anyio
import anyio.to_thread

from asyncmon._bus import default_bus
from asyncmon._events.event import Event
from asyncmon._metrics.registry import registry_of
from asyncmon._metrics.series_info import Length, WindowSize, check_window
from asyncmon._resources.watch import watch_resources
from asyncmon._runtime.checks import Duration, check_duration, check_name
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Phase, at_exit, at_fork, shut_down
from asyncmon._runtime.loops import current_loop
from asyncmon._watchdog.watchdog import watchdog
from asyncmon.runs._config import plain_config
from asyncmon.runs._track_attempt import find_attempt, remove_if_unused
from asyncmon.runs._track_job import Merging, find_job
from asyncmon.runs._track_log import ProcessLog, ending_of, termination
from asyncmon.runs._track_sigterm import SigtermWatch, can_catch
from asyncmon.sinks._checks import StrPath

# For `asyncmon run`, whose script may call `track` itself.
before_entering: list[Callable[["Tracking"], None]] = []
before_leaving: list[Callable[[bool], None]] = []  # told whether the run is cut short

_registry = registry_of(None)
_current: "Tracking | None" = None
_inherited: list["Tracking"] = []  # kept, as freeing a store's server would wait for its thread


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
    before the process dies of that signal, unless the program has a handler of its own.

    Entering raises `OSError` if the folder cannot be written, and `RuntimeError` inside another
    `track`.
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder must be a path such as 'runs/a', not {folder!r}")
    path = Path(os.path.abspath(os.path.expanduser(folder)))
    for what, value in (("resource_interval", resource_interval), ("rank_timeout", rank_timeout)):
        if value is not None:
            check_duration(value, what, ", or None")
    parts: list[contextlib.AbstractContextManager[object]] = []
    if window_size is not None:
        parts.append(_default_window(check_window(window_size)))
    if nest_timers:
        parts.append(_nesting())
    if stall_after is not None or blocked_after is not None:
        parts.append(watchdog(stall_after, blocked_after))
    if resource_interval is not None:
        parts.append(watch_resources(resource_interval))
    return Tracking(
        path,
        path.name if name is None else check_name(name),
        plain_config(config, _registry.router.is_secret),
        parts,
        rank_timeout,
        catch_sigterm,
    )


@contextlib.contextmanager
def _default_window(length: Length) -> Iterator[None]:
    before = _registry.windows.default_length
    _registry.windows.set_default_length(length)
    yield
    _registry.router.close_windows()  # or their samples would move to windows of the old length
    _registry.windows.set_default_length(before)


@contextlib.contextmanager
def _nesting() -> Iterator[None]:
    _registry.blocks.watch(watcher := object(), "nesting")
    yield
    _registry.blocks.unwatch(watcher)


class Tracking:
    """What `track` returns. The attributes after `name` are there once it is entered."""

    folder: Path
    name: str
    run_id: str
    attempt: int
    """From 1."""
    rank: int | None
    """None outside a job of ranks."""

    def __init__(
        self,
        folder: Path,
        name: str,
        config: dict[str, Any],
        parts: list[contextlib.AbstractContextManager[object]],
        rank_timeout: Duration | None,
        catch_sigterm: bool,
    ) -> None:
        self.folder, self.name, self._config = folder, name, config
        self._parts, self._rank_timeout, self._catch_sigterm = parts, rank_timeout, catch_sigterm
        self._entered = contextlib.ExitStack()
        self.rank, self._is_used = None, False
        self._log: ProcessLog | None = None
        self._merging: Merging | None = None
        self._sigterm: SigtermWatch | None = None
        self._ends: list[Event] = []  # the first counts

    def __enter__(self) -> Self:
        self._claim()
        with self._undone_on_error():
            self._open_log()
            self._start_parts()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _current is not self:  # in a forked child
            return
        try:
            self._stop_parts(error)
            self._log_end()
        finally:
            self._release()

    async def __aenter__(self) -> Self:
        self._claim()
        with self._undone_on_error():
            await _in_thread(self._open_log)
            self._start_parts()
            self._running = default_bus.running()
            await self._running.__aenter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _current is not self:
            return
        if current_loop() is None:  # the garbage collector is closing an abandoned coroutine
            self.__exit__(kind, asyncio.CancelledError(), traceback)
            await self._running.__aexit__(None, None, None)
            return
        try:
            await _in_thread(self._stop_parts, error)
            await _in_thread(self._log_end)
        finally:
            try:
                await self._running.__aexit__(None, None, None)
            finally:
                self._release()

    def end_at_exit(self) -> None:
        """The process ends inside the block, as when nothing leaves it."""
        self._note_end(ending_of(getattr(sys, "last_value", None)))
        _registry.router.close_windows(in_background=True)
        _registry.router.device_reader.wait(1)
        for end in self._ends[:1]:
            _registry.router.publish_later(end)

    def withdraw(self) -> None:
        """Leave, and take this process's log away again."""
        if _current is self and self._log is not None:
            self.__exit__(None, None, None)
            self._log.path.unlink(missing_ok=True)
            remove_if_unused(self.folder)

    def stop_merging(self) -> None:
        if self._merging is not None:
            self._merging.stop(None)

    def leave_to_parent(self) -> None:
        if self._sigterm is not None:
            self._sigterm.close_in_child()

    def stop_logging(self) -> None:
        if self._log is not None:
            self._log.handle.__exit__()

    def _claim(self) -> None:
        global _current
        for listener in before_entering:
            listener(self)
        if _current is not None:
            raise RuntimeError(f"this process tracks {_current.folder} already; leave that first")
        if self._is_used:
            raise RuntimeError("this track() has been used; call it again for another attempt")
        _current, self._is_used = self, True
        self._rank_before = _registry.windows.publisher.rank

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def _open_log(self) -> None:
        _registry.router.close_windows()  # earlier samples and steps are no part of this run
        _registry.router.step = None
        for parents in _inherited:  # only now, as those samples belong to the parent's run
            parents.stop_logging()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            job = find_job()
            self.run_id, self.attempt = attempt = find_attempt(self.folder, job)
            self._log = ProcessLog(self.folder, self.name, self._config, attempt, job)
        except OSError as error:
            reason = "it is a file" if self.folder.is_file() else error.strerror
            message = f"cannot write a run to {self.folder}: {reason}; choose another folder"
            raise type(error)(error.errno, message) from None
        self.rank = _registry.windows.publisher.rank = job.rank
        if self._rank_timeout is not None:
            self._merging = Merging(job, self._rank_timeout)

    def _start_parts(self) -> None:
        if self._catch_sigterm and can_catch():
            self._sigterm = SigtermWatch(self._terminate)
        for part in self._parts:
            self._entered.enter_context(part)

    def _terminate(self) -> None:
        for listener in before_leaving:
            listener(True)
        self._note_end(termination())
        shut_down()

    def _note_end(self, ending: dict[str, Any]) -> None:
        if self._log is not None:
            self._ends.append(self._log.end_event(ending))

    def _stop_parts(self, error: BaseException | None) -> None:
        for listener in before_leaving:
            listener(error is not None)
        self._note_end(ending_of(error))  # now, as the first rank to fail is the likely cause
        try:
            if self._merging is not None:
                self._merging.stop(None if error is None else type(error))
        finally:
            self._entered.close()

    def _log_end(self) -> None:
        _registry.router.close_windows()
        default_bus.flush()
        for end in self._ends[:1]:
            _registry.router.publish(end)
        self.stop_logging()

    def _release(self) -> None:
        global _current
        if self._sigterm is not None:
            self._sigterm.close()
        self.stop_logging()
        _registry.windows.publisher.rank, _registry.router.step = self._rank_before, None
        _current = None


async def _in_thread(function: Callable[..., None], *args: object) -> None:
    with anyio.CancelScope(shield=True):  # the host's own threads may hold every shared token
        await anyio.to_thread.run_sync(function, *args, limiter=anyio.CapacityLimiter(1))


def _at_exit(deadline: Deadline) -> None:
    if _current is not None:
        _current.end_at_exit()


def _after_fork() -> None:
    global _current
    if _current is not None:
        _inherited.append(_current)
        _current.leave_to_parent()
        _current = None


at_exit(Phase.RUNS, _at_exit)
at_fork(after_in_child=_after_fork)
