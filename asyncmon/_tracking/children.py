"""A child process in its parent's run.

A child only samples its stacks, and opens a log of its own once they show work, which a brief or
idle one never does. It begins in full when it first records, logs, joins a process group or
fails. Its bus, its handlers and its parent's stay as they are.
"""

import contextlib
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncmon._bus import core_of, default_bus
from asyncmon._events.event import Event
from asyncmon._events.handle import EventHandlerHandle
from asyncmon._events.names import RUN_RECORDING
from asyncmon._events.secrets import known, mask_command
from asyncmon._log.unasked import watch_mkdir
from asyncmon._probes.sampling import kernel, sampler
from asyncmon._probes.sampling.window import StackWindow
from asyncmon._runtime import endings, identity, lifecycle, native, patching, signals
from asyncmon._runtime.endings import OK, Outcome
from asyncmon._runtime.lifecycle import Layer, after_fork, when_worker_starts
from asyncmon._runtime.threads import hosts_threads
from asyncmon._runtime.warn import warn
from asyncmon._tracking import family, session
from asyncmon._tracking.as_text import from_text
from asyncmon._tracking.family import Ticket
from asyncmon._tracking.folder import Attempt
from asyncmon._tracking.groups import watch_process_groups
from asyncmon._tracking.job import Membership, own_place
from asyncmon._tracking.link import Link
from asyncmon._tracking.log import ProcessLog
from asyncmon._tracking.session import Session
from asyncmon.remote._copies import copy_added
from asyncmon.remote._workers.followers import Word
from asyncmon.remote._workers.protocol import PATIENCE

_WORTH_A_LOG = 0.1  # seconds
_WAIT_FOR_BEGINNING = 0.2  # seconds; a signal may have stopped the thread that was at it

_core = core_of(None)
_ticket: Ticket | None = None  # of the parent's run, for as long as this process belongs to one
_link: Link | None = None  # from its first window of stacks on, or its first beginning
_has_recorded = False


class ChildSession(Session):
    """Call `wait`. It begins by itself, and ends with the process or with the parent's block."""

    gives_way = True
    _is_child = True

    def __init__(self, ticket: Ticket, forked_from: Session | None) -> None:
        super().__init__(Path(ticket.folder), ticket.name, {}, ticket.options)
        self.ticket = ticket
        self._was_forked_in_run = forked_from is not None
        self._is_childs_fork = isinstance(forked_from, ChildSession)
        self._who = ticket.parent  # until it has a log
        self._is_waiting = True
        self._has_tried = False  # to open its log
        self._is_watching = False
        self._beginning = native.RLock()
        self._first_event: EventHandlerHandle | None = None
        self._parents_step = _core.steps.latest  # the last that it was told of
        self._exits.may_delay = lambda: not self._is_waiting or _can_no_other_thread_run()

    def wait(self) -> None:
        self.claim()
        self._first_event = default_bus.register_event_handler(self._on_event, match="*")
        self._log = ProcessLog(before_writing=self.begin)
        self._log.listen_as_copy()
        if not self._is_childs_fork:  # an actor's outbox is not for the actor's own workers
            copy_added()
        self._start_settings()
        _core.on_next_sample(self._on_sample)
        family.hand_down(lambda: self.ticket)
        watch_process_groups()
        if not identity.only_starts_others():
            self._start_witness()
            # Just after a fork, a program may count on having one thread, as for `unshare`.
            self._start_sampling(is_lazy=self._was_forked_in_run)

    def begin(self) -> None:
        """Open the log, and start all that watches the program. It is safe on any thread."""
        global _has_recorded
        if self._is_watching:
            return
        with self._beginning:
            if not self._is_waiting:
                return
            self._stop_waiting()
            if self.has_begun():
                self.add_to_log(_core.own_event(RUN_RECORDING, {}))
            elif error := self._try_to_join():
                warn(f"this child process is left out of the run in {self._folder}: {error}")
            if self.has_begun():
                _has_recorded = True
                self._start_watching()

    def notice_group(self) -> None:
        if self.has_begun() and self._is_waiting:  # its log is no rank's
            self.leave(OK)
            adopt(self.ticket)
            if (successor := session.current()) is not None:
                successor.notice_group()
            return
        self.begin()
        super().notice_group()

    def leave(self, outcome: Outcome) -> None:
        if self.is_current() and outcome.status == "failed":
            self.begin()
        super().leave(outcome)

    def withdraw(self, is_launcher: bool = False) -> None:
        self.leave(OK)

    def leave_to_parent(self) -> None:
        self._stop_waiting()
        super().leave_to_parent()

    def is_inside_parents_block(self) -> bool:
        """A plain fork is, for good. A pool's worker goes on to whatever its parent gives it."""
        return self._was_forked_in_run and not identity.is_worker()

    def follow_step(self, step: int) -> None:
        """End a step with the parent, unless this process has steps of its own."""
        if _core.steps.latest == self._parents_step and not _core.steps.is_programs:
            self._parents_step = step
            _core.end_step(step)

    def log_all_so_far(self) -> None:
        """Write an end event, so that no report waits for more. A later one replaces it."""
        sampler.log_window()
        if self._log is not None and self.has_begun():
            self._log_interim_end(OK)
            self._log.has_ended = False

    def prepare_for_kill(self) -> None:
        """One that records catches SIGTERM, and has more than stacks to lose by SIGKILL."""
        if self._is_watching:
            sampler.log_window()
            default_bus.flush()
        else:
            self.log_all_so_far()

    def _wants_stacks(self, window: StackWindow) -> bool:
        """For those alone it only opens its log. So it takes signals as it would without us."""
        if self.has_begun():
            return True
        with self._beginning:
            if self._is_waiting and not (self.has_begun() or self._has_tried):
                if _shows_work(window):
                    self._try_to_join()
                elif _link is None and not self._outcomes and own_place().rank is None:
                    with self._linked():  # so that it hears of a kill, should it work later
                        pass
        return self.has_begun()

    def _start_witness(self) -> None:
        crashes = self.ticket.crashes
        self._witness.start_as_child(self._folder / crashes if crashes else None)

    def _try_to_join(self) -> Exception | None:
        self._has_tried = True
        try:
            self._join()
        except (OSError, RuntimeError) as error:
            return error
        return None

    def _start_watching(self) -> None:
        self._take_rank(Membership(self._who["rank"], self._who["world_size"]))
        self._start_probes()
        if not self._outcomes:
            sampler.start_looking()
        if self.rank is not None:
            self._start_family()
        self._is_watching = True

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
        rank, world_size = own_place()
        if rank is not None:
            self._open_as(rank, world_size)
            return
        with self._linked() as is_in_run:
            if is_in_run:
                self._open_as(rank, world_size)

    @contextlib.contextmanager
    def _linked(self) -> Iterator[bool]:
        """Gives whether the parent is in a run. A new link obeys it only after the block."""
        global _link
        if _link is not None:
            yield _ticket is not None
            return
        link = Link(self.ticket.address, _obey)
        _link = link
        try:
            yield self._accept(link.first)
        finally:
            link.start()

    def _accept(self, word: Word | None) -> bool:
        """Take the run that the parent is in now. Return whether there is one."""
        global _ticket
        if word is None or word.kind == "exiting":
            return True
        if word.kind == "run":
            present = from_text(word.ticket, Ticket)
            if present.token == self.ticket.token or not self.is_inside_parents_block():
                _learn_secrets(present)
                _ticket = present
                self.ticket = present
                self.name = present.name
                self._folder = Path(present.folder)
                watch_mkdir(self._folder)
                self._start_witness()
            return True
        if not self.is_inside_parents_block():
            _ticket = None
        return _ticket is not None

    def _open_as(self, rank: int | None, world_size: int | None) -> None:
        parent = self.ticket.parent
        if rank is None and _core.steps.latest == self._parents_step:
            self._parents_step = self.ticket.step
            _core.steps.move_to(self.ticket.step)
        mask_command(sys.argv)  # so that its secrets are known
        self.attempt = Attempt(parent["run_id"], parent["attempt"])
        who = parent | identity.as_fields()
        who |= {"rank": rank, "world_size": world_size, "parent": parent["pid"]}
        if self._is_waiting:
            who["only_stacks"] = True
        self._open(who, shares_file=rank is None)
        self._witness.start()
        self._exits.start()  # a plain fork ends with `os._exit`

    def _catch_signals(self) -> None:
        def catch() -> None:
            if self.rank is not None:
                signals.catch(self)
            elif _link is not None:
                signals.catch(self, PATIENCE / 2)
                _link.tell_of_sigterm()

        signals.on_main_thread(catch)

    def _note_end(self) -> None:
        self._stop_sampling()  # which may make it begin
        self._log_deaths()  # and so may that
        if self._beginning.acquire(timeout=_WAIT_FOR_BEGINNING):
            self._beginning.release()
        self._stop_waiting()
        super()._note_end()

    def _log_deaths(self) -> None:
        if events := self._witness.last_events():
            self.begin()
            _core.publish_later(events)

    def _publish_end(self, end: Event, in_background: bool) -> None:
        """Only to its log. Other handlers may be copies of the parent's, which has not ended."""
        assert self._log is not None
        if in_background:
            _core.close_windows(in_background=True)
            default_bus.flush(PATIENCE / 2)
        self._log.add(end)


def adopt(ticket: Ticket, forked_from: Session | None = None) -> None:
    """Make this process a child in that run: now or, if it tracks its own, after that."""
    global _ticket
    _ticket = ticket
    _learn_secrets(ticket)
    present = session.current()
    is_in_other_run = isinstance(present, ChildSession) and present.ticket.token != ticket.token
    if present is None or is_in_other_run:
        ChildSession(ticket, forked_from).wait()


def _shows_work(window: StackWindow) -> bool:
    """Whether it has computed, or been in the user's code, for a while. Imports do not count."""
    seconds = 0.0
    for sample in window.samples:
        is_users = any(window.frames[index].source is not None for index in sample.frames)
        if sample.end != "import" and (is_users or sample.state == "running"):
            seconds += sample.seconds
    return seconds >= _WORTH_A_LOG


def _can_no_other_thread_run() -> bool:
    """Then a moment's delay lets none of them do work that a sudden exit would have cut short."""
    others = hosts_threads().copy()
    others.pop(native.get_ident(), None)
    return all(kernel.waits_for_own_threads(thread.native_id) for thread in others.values())


def _learn_secrets(ticket: Ticket) -> None:
    for secret in ticket.secrets:
        known.remember(secret, lasting=True)
    if ticket.redacted and not _core.redacted:
        default_bus.configure(redact=ticket.redacted)


def _obey(word: Word) -> None:
    """On the link's thread."""
    if word.kind == "step":  # it calls the program's handlers, so it must hold no lock of ours
        _act_on(word)
        return
    with session.switching():
        _act_on(word)


def _act_on(word: Word) -> None:
    global _ticket
    present = session.current()
    child = present if isinstance(present, ChildSession) else None
    if endings.is_sudden() or lifecycle.exited or (child is not None and child.is_leaving):
        return
    stays = child is not None and child.is_inside_parents_block()
    if word.kind == "step":
        if child is not None:
            child.follow_step(int(word.step))
    elif word.kind == "killing":
        if child is not None:
            child.prepare_for_kill()
    elif word.kind == "run":
        if not stays:
            _go_on_in(from_text(word.ticket, Ticket))
    elif stays or word.kind == "exiting":
        if child is not None:
            child.log_all_so_far()
    else:
        _ticket = None
        if child is not None:
            child.leave(OK)


def _go_on_in(ticket: Ticket, has_tracked: bool = False) -> None:
    """One that has recorded before begins at once, as its windows may be open."""
    present = session.current()
    if present is None or (present.gives_way and not present.has_begun()):
        _core.close_windows()  # those samples are of no run
    adopt(ticket)
    child = session.current()
    if isinstance(child, ChildSession) and (_has_recorded or has_tracked):
        child.begin()


def _return_to_parents_run(left: Session) -> None:
    """A pool's worker may track a trial of its own, and then do other work."""
    is_free = identity.is_worker() and left.rank is None and identity.place().rank is None
    if not left.gives_way and _ticket is not None and is_free:
        _go_on_in(_ticket, has_tracked=True)


def adopt_worker() -> None:
    """In a process that `multiprocessing` has started, before its work."""
    if (ticket := family.ticket_of_worker()) is not None:
        adopt(ticket)
    if isinstance(session.current(), ChildSession):
        sampler.start_looking()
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
    global _has_recorded, _link, _ticket
    _has_recorded = False
    if _link is not None:
        _link.close()
    _link = None
    _ticket = None
    if family.latest is not None:
        adopt(family.latest(), session.parents())


after_fork(Layer.CHILDREN, _adopt_fork)
session.after_leaving.append(_return_to_parents_run)
when_worker_starts(adopt_worker)
