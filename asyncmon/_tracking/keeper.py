"""Keeping this process's state in the run's folder, up to its last moment.

Invariants:
- After `open`, the files are used only by the jobs of one queue. So no hung disk holds up the
  program or its exit.
- The state is there before the log is, and goes only after the end event. So a reader that finds
  a log with neither knows that there never was one.
"""

import contextlib
import functools
import os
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
    decode,
    lost_path,
    state_path,
)
from asyncmon._state.observer import Observer, aged
from asyncmon._tracking.child_crashes import ChildCrashes
from asyncmon._tracking.clearing import wait_until_cleared
from asyncmon._tracking.deaths import Deaths, death_of
from asyncmon._tracking.telling import Teller

_FIRST_BEAT = 0.3  # seconds
_RECENT = 2  # states
_HEARING = 0.3  # seconds from a signal until we know of it, on a busy machine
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
        self._last_words: ProcessState | None = None
        self._queue = JobQueue()
        self._file: StateFile | None = None
        self._folder_status: os.stat_result | None = None  # while the file should be there
        # If the program clears the folder, its earlier children still write to an earlier one.
        self._childrens: deque[ChildCrashes] = deque(maxlen=2)
        self._has_stopped = False
        self._pause = clock.Deadline(0)
        self._next_beat_in = _FIRST_BEAT
        self._beats = Periodic(self._post_beat, self._seconds_to_beat)

    def open(self) -> None:
        """A helper waits for its first beat, which a brief one never has."""
        if not self._is_helper:
            with contextlib.suppress(OSError):  # the log tells of a folder that cannot be written
                self._write(self._observer.first)

    @property
    def loops(self) -> list[Loop]:
        return self._observer.loops

    def start(self) -> None:
        if self._file is not None and not self._is_helper:
            crashes.catch(self._file.descriptor.number)
        self._beats.start()
        self._next_beat_in = BEAT

    def stop_looking(self) -> None:
        self._has_stopped = True
        self._beats.stop()
        if self._childrens:
            self._post(self._take_childrens_crashes)
            self._queue.wait(_PATIENCE)

    def write_last_words(self, end: dict[str, Any]) -> None:
        """Where it was before it was stopped. `end` has its end event's fields."""
        state = self._state_before_stop()
        state = aged(state, round(min(_age_of(state), BEAT), 2))
        deaths = self._deaths.so_far() + tuple(one for one in self._held if one.is_gathered)
        if end["status"] == "failed":
            deaths += (death_of("process", end),)
        blocks = self._observer.open_blocks() if endings.is_sudden() else state.open_blocks
        fields = {"status": end["status"], "deaths": deaths, "open_blocks": blocks}
        self._last_words = self._observer.stamped(state, **fields)
        if self._is_worth_keeping():
            self._post(self._write_last, self._last_words)
        elif not self._is_helper:  # it may wait long for other ranks, and is not frozen meanwhile
            self._post(self._write, self._last_words)

    def pause(self, end: dict[str, Any]) -> None:
        """Leave all as if the process ended now. If it goes on, so do the beats, a little later."""
        # First, or a beat could replace the last words, or leave a new state to the coming kill.
        self._pause = clock.Deadline(BEAT)
        self.write_last_words(end)
        self.tidy_up(keeps_state=True)

    def resume(self) -> None:
        """Take the last words back at once, as that end did not come."""
        self._pause = clock.Deadline(0)
        self._post(self._beat)

    def tidy_up(self, keeps_state: bool) -> None:
        """Once the log has its end. If the process goes on, a later beat opens the file again."""
        if self._file is not None or self._queue.is_behind():
            self._post(self._close, keeps_state and self._is_worth_keeping())
            self._queue.wait(_PATIENCE)

    def close_files(self) -> None:
        """Also in a fork, whose copy of the descriptor would keep the lock."""
        if self._file is not None:
            self._file.descriptor.close()
        while self._childrens:
            self._childrens.pop().descriptor.close()

    def _state_before_stop(self) -> ProcessState:
        """The stop may have woken its threads, or unwound their stacks, before the latest look."""
        *earlier, latest = self._recent.copy()
        is_too_old = endings.is_sudden() and _age_of(latest) > _HEARING
        if is_too_old or not latest.quiet:
            return latest
        return max([latest, *earlier], key=_stillness)

    def _seconds_to_beat(self) -> float | None:
        return None if self._has_stopped else self._next_beat_in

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
        if self._has_stopped or self._pause.left:
            return
        state = self._observer.look()
        self._take_childrens_crashes()
        deaths = self._deaths.so_far() + self._find_held(state)
        state = msgspec.structs.replace(state, deaths=deaths, catches_crashes=crashes.catches_all())
        if self._has_stopped or endings.is_sudden():  # the end came meanwhile
            return
        self._recent.append(state)
        self._write(state)
        self._teller.look_for_hang(state)

    def _take_childrens_crashes(self) -> None:
        for file in list(self._childrens):
            for crash in file.take():
                self._deaths.note_crash(crash)

    def _find_held(self, state: ProcessState) -> tuple[Death, ...]:
        """The program may take them later. So they are told of only once that is overdue."""
        if state.seconds < self._held_due:
            return self._held
        if state.quiet:
            untaken.search_heap()
        self._held = self._deaths.held(self._observer.loops)
        self._held_due = state.seconds + untaken.seconds_between_looks()
        for death in self._held:
            age = (state.time_ns - death.time_ns) / 1e9
            if state.stall_after and age >= state.stall_after and not death.is_gathered:
                self._teller.of_death(death)
        return self._held

    def _write_last(self, state: ProcessState) -> None:
        """With the count of OOM kills, one of which may be why it ends."""
        self._write(msgspec.structs.replace(state, memory=self._observer.memory(is_last=True)))

    def _write(self, state: ProcessState) -> None:
        if self._file is None or not self._file.descriptor.is_in_place():
            self._open_files()
        assert self._file is not None
        self._file.write(state)

    def _open_files(self) -> None:
        is_first = self._file is None
        log = self._log()
        if self._file is not None:
            self._file.descriptor.close()
        elif self._is_helper:
            _keep_lost_state(log)
        if self._folder_status is not None and not state_path(log).exists():
            wait_until_cleared(log.parent, self._folder_status)
        self._file = StateFile(state_path(log))
        self._folder_status = log.parent.stat()
        if self._is_helper:
            return
        if not any(file.descriptor.is_in_place() for file in self._childrens):
            self._childrens.append(ChildCrashes(crashes_path(log)))
        if not is_first:
            crashes.catch(self._file.descriptor.number)

    def _close(self, keeps_state: bool) -> None:
        log = self._log()
        if self._file is not None and not keeps_state:
            state_path(log).unlink(missing_ok=True)
            self._folder_status = None
        if not self._has_stopped:
            return
        if self._file is not None and not self._is_helper:
            crashes_path(log).unlink(missing_ok=True)
        self.close_files()
        if not (keeps_state or self._is_helper):
            _remove_states_of_helpers(log.parent, self._observer.first)


def _keep_lost_state(log: Path) -> None:
    """A pool's next worker takes the slot of one that was killed, which may be why it hangs."""
    with contextlib.suppress(OSError, ValueError):
        if decode(state_path(log).read_bytes()).status in (None, "failed"):
            state_path(log).replace(lost_path(log))


def _remove_states_of_helpers(folder: Path, parent: ProcessState) -> None:
    """Those that were quiet as they were dismissed have kept theirs, in case it had hung."""
    for path in folder.glob(f".attempt{parent.attempt}-slot*.state"):
        with contextlib.suppress(OSError, ValueError):
            text = path.read_bytes()
            if not text:  # it was killed as it made the file; one that lives makes it again
                path.unlink()
                continue
            state = decode(text)
            is_own = (state.pid_space, state.parent) == (parent.pid_space, parent.pid)
            if is_own and state.status in ("ok", "terminated"):
                path.unlink()


def _age_of(state: ProcessState) -> float:
    return (clock.real_ns() - state.monotonic_ns) / 1e9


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
