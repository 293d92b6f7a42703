"""Keeping this process's state in the run's folder, up to its last moment.

Invariants:
- After `open`, the files are used only by the jobs of one queue. So no hung disk holds up the
  program or its exit.
- The state is there before the log is, and goes only after the end event. So a reader that finds
  a log with neither knows that there never was one.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from asyncmon._bus import core_of
from asyncmon._probes import crashes, untaken
from asyncmon._runtime import clock, endings
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.loops import Loop
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn_once
from asyncmon._state.file import StateFile
from asyncmon._state.format import (
    BEAT,
    STOPPED_AFTER,
    Death,
    ProcessState,
    crashes_path,
    state_path,
)
from asyncmon._state.observer import Observer, aged
from asyncmon._tracking.child_crashes import ChildCrashes
from asyncmon._tracking.deaths import Deaths, death_of
from asyncmon._tracking.telling import Teller

_FIRST_BEAT = 0.3  # seconds
_RECENT = 2  # states
_PATIENCE = 1.0  # seconds, at the end

_core = core_of(None)


class Keeper:
    """`log` gives where the process's log is now."""

    def __init__(
        self,
        log: Callable[[], Path],
        who: dict[str, Any],
        stall_after_ns: int | None,
        deaths: Deaths,
        teller: Teller,
    ) -> None:
        self._log = log
        self._deaths = deaths
        self._teller = teller
        self._observer = Observer(_core, who, stall_after_ns)
        self._is_helper = self._observer.first.is_helper
        self._recent = deque([self._observer.first], maxlen=_RECENT)
        self._held: tuple[Death, ...] = ()
        self._held_due = 0.0
        self._held_since: dict[object, float] = {}
        self._last_words: ProcessState | None = None
        self._queue = JobQueue()
        self._file: StateFile | None = None
        self._childrens: ChildCrashes | None = None
        self._next_beat_in: float | None = _FIRST_BEAT
        self._beats = Periodic(self._post_beat, lambda: self._next_beat_in)

    def open(self) -> None:
        """A helper waits for its first beat, which a brief one never has."""
        if not self._is_helper:
            with contextlib.suppress(OSError):  # the log tells of a folder that cannot be written
                self._write(self._observer.first)

    def start(self) -> None:
        if self._file is not None and not self._is_helper:
            crashes.catch(self._file.descriptor.number)
        if self._next_beat_in is not None:
            self._beats.start()
            self._next_beat_in = BEAT

    @property
    def loops(self) -> list[Loop]:
        return self._observer.loops

    def stop_looking(self) -> None:
        if self._next_beat_in is None:
            return
        self._next_beat_in = None
        self._beats.stop()
        if self._childrens is not None:
            self._post(self._take_childrens_crashes)
            self._queue.wait(_PATIENCE)

    def write_last_words(self, end: dict[str, Any]) -> None:
        """Where it was before it was stopped. `end` has its end event's fields."""
        # The stop may have woken its threads, or unwound their stacks, before the latest look.
        recent = self._recent.copy()
        alike = [earlier for earlier in reversed(recent) if earlier.step == recent[-1].step]
        state = max(alike, key=_stillness)
        state = aged(state, round(min((clock.real_ns() - state.monotonic_ns) / 1e9, BEAT), 2))
        deaths = self._deaths.so_far()
        if end["status"] == "failed":
            deaths += (death_of("process", end),)
        blocks = self._observer.open_blocks() if endings.is_sudden() else state.open_blocks
        state = self._observer.stamped(
            state, status=end["status"], deaths=deaths, open_blocks=blocks
        )
        self._last_words = state
        if self._is_worth_keeping():
            self._post(self._write_last, state)

    def tidy_up(self, keeps_state: bool) -> None:
        """Once the log has its end. A beat that comes after this opens the file again."""
        if self._file is not None or self._queue.is_behind():
            self._post(self._close, keeps_state and self._is_worth_keeping())
            self._queue.wait(_PATIENCE)

    def close_files(self) -> None:
        """Also in a fork, whose copy of the descriptor would keep the lock."""
        if self._file is not None:
            self._file.descriptor.close()
        if self._childrens is not None:
            self._childrens.descriptor.close()

    def _is_worth_keeping(self) -> bool:
        """A helper ends well whatever it was stuck in, as its parent dismisses it."""
        state = self._last_words
        if state is None:
            return False
        if not self._is_helper:
            return state.status != "ok"
        return state.status == "failed" or state.quiet >= STOPPED_AFTER

    def _post(self, job: Callable[..., None], *arguments: object) -> None:
        self._queue.post(functools.partial(_guarded, job, *arguments))

    def _post_beat(self) -> None:
        if not self._queue.is_behind():
            self._post(self._beat)

    def _beat(self) -> None:
        if self._next_beat_in is None:
            return
        state = self._observer.look()
        self._take_childrens_crashes()
        deaths = self._deaths.so_far() + self._find_held(state)
        state = msgspec.structs.replace(state, deaths=deaths, catches_crashes=crashes.is_catching())
        if self._next_beat_in is None or endings.is_sudden():  # the end came meanwhile
            return
        self._recent.append(state)
        self._write(state)
        self._teller.look_for_hang(state)

    def _take_childrens_crashes(self) -> None:
        for crash in self._childrens.take() if self._childrens else ():
            self._deaths.note_crash(crash)

    def _find_held(self, state: ProcessState) -> tuple[Death, ...]:
        """The program may take them later. So they are told of only once that is overdue."""
        if state.seconds < self._held_due:
            return self._held
        if state.quiet:
            untaken.search_heap()
        self._held = self._deaths.held(self._observer.loops)
        self._held_due = state.seconds + untaken.seconds_between_looks()
        since: dict[object, float] = {}
        for death in self._held:
            place = death.file, death.line
            since[place] = self._held_since.get(place, state.seconds)
            if state.stall_after and state.seconds - since[place] >= state.stall_after:
                self._teller.of_death(death)
        self._held_since = since
        return self._held

    def _write_last(self, state: ProcessState) -> None:
        """With the count of OOM kills, one of which may be why it ends."""
        self._write(msgspec.structs.replace(state, memory=self._observer.memory(is_last=True)))

    def _write(self, state: ProcessState) -> None:
        if self._file is None or not self._file.is_in_place():
            self._open_files()
        assert self._file is not None
        self._file.write(state)

    def _open_files(self) -> None:
        is_first = self._file is None
        self.close_files()
        self._file = StateFile(state_path(self._log()))
        if not self._is_helper:
            self._childrens = ChildCrashes(crashes_path(self._log()))
            if not is_first:
                crashes.catch(self._file.descriptor.number)

    def _close(self, keeps_state: bool) -> None:
        if self._file is not None and not keeps_state:
            state_path(self._log()).unlink(missing_ok=True)
        if self._next_beat_in is not None:
            return
        if self._childrens is not None:
            crashes_path(self._log()).unlink(missing_ok=True)
        self.close_files()


def _stillness(state: ProcessState) -> float:
    seconds = sum(position.still * position.count for position in state.positions)
    return seconds + (state.collective.seconds if state.collective else 0)


def _guarded(job: Callable[..., None], *arguments: object) -> None:
    try:
        job(*arguments)
    except OSError:  # the log tells of a disk that is full or gone
        pass
    except Exception as error:  # it reads other threads' state while they change it
        warn_once(Keeper, f"the process's state was not taken down: {error!r}")
