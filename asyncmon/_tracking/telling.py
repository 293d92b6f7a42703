"""Telling of a stall, a hang or a death on the job's stderr: once, however many ranks find it."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.warn import warn_on_stderr
from asyncmon._state import hangs, presence, words
from asyncmon._state.format import Death, ProcessState
from asyncmon._text.values import duration, file_and_line, printable

_MOST_TOLD = 10
_PATIENCE = 1.0  # seconds, at the end
_LOOKING_SHARE = 0.2  # of the time that it has stood still, between two looks at the job
_JUDGES = (None, 0, 1)  # ranks; the second is for when the first cannot run


class Teller:
    """`who` has the fields that name this process in its start event."""

    def __init__(self, folder: Callable[[], Path], who: Callable[[], dict[str, Any]]) -> None:
        self._folder = folder
        self._who = who
        self._queue = JobQueue()
        self._told: set[object] = set()
        self._next_look = 0.0

    def of_death(self, death: Death) -> None:
        rank = self._who().get("rank")
        self._tell(death.cause, words.of_death(death, [] if rank is None else [rank]))

    def of_stall(self, fields: dict[str, Any]) -> None:
        if fields.get("is_tentative"):
            return
        timer = fields["timer"]
        message = f"{timer} has run for {duration(fields['age'])}"
        if fields["rank"] is not None:
            message += f" on rank {fields['rank']}"
        if fields["file"]:
            message += f", and is at {file_and_line(fields['file'], fields['line'])}"
        self._tell((timer, fields["file"], fields["line"]), f"{message}.")

    def look_for_hang(self, own: ProcessState) -> None:
        """Only the states of all processes together can tell. So a few of them read those."""
        still = max(own.quiet, own.collective.seconds if own.collective else 0)
        if own.is_helper or own.rank not in _JUDGES or own.stall_after is None:
            return
        if still < own.stall_after:
            self._next_look = 0.0
        elif own.seconds >= self._next_look and not self._queue.is_behind():
            self._next_look = own.seconds + (still - own.stall_after) * _LOOKING_SHARE
            self._queue.post(functools.partial(self._judge, own))

    def finish(self) -> None:
        self._queue.wait(_PATIENCE)

    def _judge(self, own: ProcessState) -> None:
        with contextlib.suppress(OSError):
            everyone = presence.of_attempt(self._folder(), own.run_id, own.attempt)
            if hang := hangs.find_hang(everyone):
                self._tell(("hang", hang.place), f"the job seems to hang. {hang.message}")

    def _tell(self, topic: object, message: str) -> None:
        if topic not in self._told and len(self._told) < _MOST_TOLD:
            self._told.add(topic)
            self._queue.post(functools.partial(self._write, topic, message))

    def _write(self, topic: object, message: str) -> None:
        who = self._who()
        digest = hashlib.sha256(ascii((who["run_id"], who["attempt"], topic)).encode())
        try:
            (self._folder() / f".told-{digest.hexdigest()[:16]}").touch(exist_ok=False)
        except FileExistsError:  # another process has
            return
        except OSError:
            pass
        warn_on_stderr(printable(message))
