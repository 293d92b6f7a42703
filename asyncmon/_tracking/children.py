"""A child process in its parent's run.

A child waits, with no thread and no file, until it first records, logs, joins a process group or
fails. Most never do, and so run just as they would without us. From then on it writes a log of
its own. Its bus, its handlers and its parent's stay as they are.
"""

import contextlib
import functools
import multiprocessing
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from _asyncmon_hook.imports import after_import
from asyncmon._bus import core_of, default_bus
from asyncmon._events.event import Event
from asyncmon._events.handle import EventHandlerHandle
from asyncmon._events.secrets import known, mask_command
from asyncmon._runtime import endings, identity, native, patching
from asyncmon._runtime.endings import OK, Outcome
from asyncmon._runtime.lifecycle import Layer, after_fork, when_worker_starts
from asyncmon._runtime.warn import warn
from asyncmon._torch import distributed
from asyncmon._tracking import family, session
from asyncmon._tracking.family import Ticket
from asyncmon._tracking.folder import Attempt
from asyncmon._tracking.job import Membership, own_place
from asyncmon._tracking.link import Link
from asyncmon._tracking.log import ProcessLog
from asyncmon._tracking.session import Session
from asyncmon.remote._copies import copy_added
from asyncmon.remote._workers.protocol import PATIENCE

_core = core_of(None)


class ChildSession(Session):
    """Call `wait`. It begins by itself, and ends with the process or with the parent's block."""

    gives_way = True
    _is_child = True

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(Path(ticket.folder), ticket.name, {}, ticket.options)
        self.ticket = ticket
        self._is_commands = ticket.is_commands
        self._is_waiting = True
        self._beginning = native.RLock()
        self._first_event: EventHandlerHandle | None = None
        self._link: Link | None = None
        self._parents_step = _core.steps.latest  # the last that it was told of

    def wait(self) -> None:
        self.claim()
        self._first_event = default_bus.register_event_handler(self._on_event, match="*")
        self._log = ProcessLog(before_writing=self.begin)
        self._log.listen_as_copy()
        copy_added()
        self._start_settings()
        _core.on_next_sample(self._on_sample)
        family.hand_down(lambda: self.ticket)
        watch_process_groups()

    def begin(self) -> None:
        """Open the log, and start all that watches the program. It is safe on any thread."""
        with self._beginning:
            if not self._is_waiting:
                return
            self._stop_waiting()
            try:
                self._join()
            except (OSError, RuntimeError) as error:
                warn(f"this child process is left out of the run in {self._folder}: {error}")

    def notice_group(self) -> None:
        self.begin()
        super().notice_group()

    def leave(self, outcome: Outcome) -> None:
        if self.is_current() and outcome.status == "failed":
            self.begin()
        super().leave(outcome)

    def withdraw(self) -> None:
        self.leave(OK)

    def leave_to_parent(self) -> None:
        self._stop_waiting()
        if self._link is not None:
            self._link.close()
        super().leave_to_parent()

    def _on_event(self, event: Event) -> None:
        self.begin()

    def _on_sample(self) -> None:
        if not _core.is_muted:  # else `worker_initializer` sends its samples to the parent
            self.begin()

    def _stop_waiting(self) -> None:
        self._is_waiting = False
        _core.on_next_sample(None)
        if self._first_event is not None:
            self._first_event.__exit__()

    def _join(self) -> None:
        ticket = self.ticket
        rank, world_size = own_place()
        if rank is None:
            self._link = Link(ticket, self._follow_step, self._on_parents_end)
            if not (self._link.is_welcome or self._outlasts_parent()):
                return
            self._follow_first_step(self._link.first_step)
        mask_command(sys.argv)  # so that its secrets are known
        self.attempt = Attempt(ticket.parent["run_id"], ticket.parent["attempt"])
        who = ticket.parent | identity.as_fields()
        who |= {"rank": rank, "world_size": world_size, "parent": ticket.parent["pid"]}
        self._open(who, shares_file=rank is None)
        self._take_rank(Membership(rank, world_size))
        self._start_probes()
        if self._link is None:
            self._start_family()
        else:
            self._link.start(self._options.catch_signals)

    def _signal_patience(self) -> float | None:
        return None if self._link is None else PATIENCE / 2

    def _outlasts_parent(self) -> bool:
        """A plain fork is still inside the block. A pool's worker may go on to other work."""
        return self.ticket.is_commands or not identity.is_worker()

    def _follow_first_step(self, step: int | None) -> None:
        if _core.steps.latest == self._parents_step:
            self._parents_step = step
            _core.steps.move_to(step)

    def _follow_step(self, step: int) -> None:
        """End a step with the parent, unless this process has steps of its own."""
        if _core.steps.latest == self._parents_step and not _core.steps.is_programs:
            self._parents_step = step
            _core.end_step(step)

    def _on_parents_end(self) -> None:
        if not self.is_current() or self.is_leaving or endings.is_sudden():
            return
        if self._outlasts_parent():
            self._log_all_so_far()
        else:
            self.finish(OK)

    def _log_all_so_far(self) -> None:
        """Write an end event, so that no report waits for more. A later one replaces it."""
        assert self._log is not None
        self._publish_end(self._log.end_event(OK, self._thread_id), in_background=True)
        default_bus.flush()
        self._log.has_ended = False

    def _note_end(self) -> None:
        with self._beginning:
            self._stop_waiting()
        super()._note_end()

    def _publish_end(self, end: Event, in_background: bool) -> None:
        """Only to its log. Other handlers may be copies of the parent's, which has not ended."""
        assert self._log is not None
        if in_background:
            _core.close_windows(in_background=True)
            default_bus.flush(PATIENCE / 2)
        self._log.add(end)

    def _release(self) -> None:
        if self._link is not None:
            self._link.close()
        super()._release()


def adopt(ticket: Ticket) -> None:
    """Make this process a child in that run, unless it is one already or tracks its own."""
    present = session.current()
    is_in_other_run = isinstance(present, ChildSession) and present.ticket.token != ticket.token
    if present is not None and not is_in_other_run:
        return
    for secret in ticket.secrets:
        known.remember(secret, lasting=True)
    if ticket.redacted and not _core.redacted:
        default_bus.configure(redact=ticket.redacted)
    ChildSession(ticket).wait()


@functools.cache
def watch_process_groups() -> None:
    """From now on, have the session know at once when this process joins a group."""

    def set_group(original: patching.Function, group: object) -> None:
        original(group)
        present = session.current()
        if group is not None and present is not None:
            present.notice_group()

    def watch(module: ModuleType) -> None:
        with contextlib.suppress(AttributeError):  # a session also looks now and then
            patching.wrap(module, distributed.SET_GROUP, set_group)

    after_import(distributed.MODULE, watch)


def adopt_worker() -> None:
    """In a process that `multiprocessing` has started, before its work."""
    if (ticket := family.ticket_of_worker()) is not None:
        adopt(ticket)
    if isinstance(session.current(), ChildSession):
        patching.wrap(multiprocessing.current_process(), "run", _telling_of_errors)


def _telling_of_errors(run: patching.Function) -> Any:
    """`multiprocessing` prints a worker's error, and keeps it from all that runs at exit."""
    try:
        return run()
    except BaseException as error:
        present = session.current()
        outcome = endings.outcome_of(error)
        if isinstance(present, ChildSession) and not outcome.is_ok:
            present.leave(outcome)
        raise


def _adopt_fork() -> None:
    if family.latest is not None:
        adopt(family.latest())


after_fork(Layer.CHILDREN, _adopt_fork)
when_worker_starts(adopt_worker)
