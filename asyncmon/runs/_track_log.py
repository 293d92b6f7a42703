"""One process's log in a run's folder. It opens with the start event, and closes with the end."""

import asyncio
import importlib.metadata
import os
import platform
import socket
import sys
import sysconfig
import threading
import traceback
import uuid
from pathlib import Path
from typing import Any

from asyncmon._bus import default_bus
from asyncmon._events.batch import takes_batches
from asyncmon._events.event import Event
from asyncmon._metrics.registry import registry_of
from asyncmon._runtime import clock
from asyncmon.runs._contents import END_EVENT, START_EVENT
from asyncmon.runs._track_attempt import Attempt
from asyncmon.runs._track_job import Job
from asyncmon.sinks._jsonl import JsonlSink

_PACKAGES = ("asyncmon", "numpy", "torch", "transformers", "lightning")
_LONGEST_TEXT = 20_000  # characters of an error or a traceback
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep, "<")


class ProcessLog(JsonlSink):
    """Raises `OSError` if it cannot be written. A forked child's events go to the same file."""

    def __init__(
        self, folder: Path, name: str, config: dict[str, Any], attempt: Attempt, job: Job
    ) -> None:
        who = f"pid{os.getpid()}" if job.rank is None else f"rank{job.rank}"
        self.path = folder / f"attempt{attempt.number}-{who}-{uuid.uuid4().hex[:6]}.jsonl"
        super().__init__(self.path)
        self._router, self._began = registry_of(None).router, clock.now_ns()
        self._has_ended = False
        self._who = {"run_id": attempt.run_id, "attempt": attempt.number}
        self._who |= {"host": socket.gethostname(), "pid": os.getpid(), "rank": job.rank}
        about = {"name": name, **self._who, "world_size": job.world_size}
        start = self._event(START_EVENT, about | {"config": config, "versions": _versions()})
        self.handle_batch([start])  # on this thread, so that a failure reaches the caller
        self._router.publish(start)
        self.handle = default_bus.register_event_handler(self)

    def end_event(self, ending: dict[str, Any]) -> Event:
        duration = (clock.now_ns() - self._began) / 1e9
        return self._event(END_EVENT, self._who | {"duration": duration} | ending)

    @takes_batches
    def handle_batch(self, events: list[Event]) -> None:
        if self._has_ended:  # other threads go on while the process ends
            return
        for index, event in enumerate(events):
            if type(event) is Event and event.name == END_EVENT:
                self._has_ended, events = True, events[: index + 1]
                break
        super().handle_batch(events)

    def _event(self, name: str, data: dict[str, Any]) -> Event:
        event = self._router.own_event(name, data)
        event.data["run_id"] = self._who["run_id"]  # a redacted id would make all runs one
        return event


def ending_of(error: BaseException | None) -> dict[str, Any]:
    """The end event's fields, for a block that `error` left."""
    if error is None or isinstance(error, GeneratorExit):
        return {"status": "ok"}
    if type(error).__name__ == "SIGTERMException":  # Lightning's, a SystemExit without a code
        return {"status": "terminated", "signal": "SIGTERM"}
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return {"status": "ok"}
    if _is_cancellation(error):
        return {"status": "cancelled"}
    ending: dict[str, Any] = {"status": "failed"}
    ending["traceback"] = "".join(traceback.format_exception(error))[-_LONGEST_TEXT:]
    while isinstance(error, BaseExceptionGroup):
        error = next(each for each in error.exceptions if not _is_cancellation(each))
    ending["error"] = f"{type(error).__qualname__}: {_message(error)}".removesuffix(": ")
    places = [
        (each.f_code.co_filename, line) for each, line in traceback.walk_tb(error.__traceback__)
    ]
    if places:
        ending["file"], ending["line"] = ([p for p in places if _is_users(p[0])] or places)[-1]
    return ending


def termination() -> dict[str, Any]:
    """The end event's fields on SIGTERM. The traceback says where the main thread was."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = traceback.extract_stack(frame) if frame else []
    lines = traceback.format_list([each for each in stack if "_track_sigterm" not in each.filename])
    text = "".join(lines)[-_LONGEST_TEXT:]
    return {"status": "terminated", "signal": "SIGTERM", "traceback": text}


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    trios = getattr(sys.modules.get("trio"), "Cancelled", ())
    return isinstance(error, (KeyboardInterrupt, asyncio.CancelledError, trios))


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_LONGEST_TEXT]
    except Exception:
        return ""


def _is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def _versions() -> dict[str, str]:
    """Of what is installed, as `asyncmon run` starts before the script has imported anything."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions
