"""A tracked process as a parent: the ticket that it hands to its children, and their last samples.

A fork finds the ticket in `latest`. `multiprocessing` carries it to other children as text, among
the settings that each `Process` copies from its parent. Under `asyncmon run` it is in the
environment too. None of these has a child import anything. A ticket may outlast its run, so
a child asks its parent for the present one before it uses it.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

import _asyncmon_hook
from asyncmon._bus import core_of
from asyncmon._events.secrets import known
from asyncmon._runtime import identity, patching
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.periodic import Periodic
from asyncmon._state.format import crashes_path
from asyncmon._tracking import command
from asyncmon._tracking.as_text import from_text, to_text
from asyncmon._tracking.kills import watch_kills
from asyncmon._tracking.options import Options
from asyncmon._tracking.tallies import Tallies, mailbox_at
from asyncmon.remote._workers import followers, parent, protocol
from asyncmon.remote._workers.followers import Word

_STEP_EVERY = 1.0  # seconds

_core = core_of(None)
_with_ticket: weakref.WeakSet[Any] = weakref.WeakSet()

latest: Callable[[], "Ticket"] | None = None
"""Gives the ticket for a child that is started now."""


class Ticket(msgspec.Struct):
    """All that a child needs to join its parent's run."""

    folder: str
    name: str
    parent: dict[str, Any]  # the fields that name it in its start event
    options: Options
    address: protocol.ParentAddress | None  # None if the parent cannot listen
    token: bytes  # names the parent's part in this attempt
    step: int | None  # the last that the parent has ended
    redacted: list[str] = []  # the parent's globs of keys to mask
    secrets: list[str] = []
    crashes: str | None = None  # the name of the file that takes the children's


class _AsText:
    """It turns into the ticket's text when it is pickled, as a child is spawned."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("" if latest is None else _with_secrets(latest()),)


def _with_secrets(ticket: Ticket) -> str:
    """For a pipe or a socket, and never for the environment."""
    return to_text(
        msgspec.structs.replace(ticket, redacted=_core.redacted, secrets=known.lasting())
    )


def hand_down(ticket: Callable[[], Ticket] | None) -> None:
    """Have this process's next children get that ticket, or none."""
    global latest
    latest = ticket
    identity.worker_settings()[identity.TICKET] = _AsText()


def ticket_of_worker() -> Ticket | None:
    """In a process that `multiprocessing` has spawned: the one that its parent sent."""
    text = identity.workers_ticket()
    return None if text is None else from_text(text, Ticket)


class Family:
    """The children of one tracked process, from `start` until `stop`."""

    def __init__(self) -> None:
        self._token = os.urandom(16)
        self._is_open = False
        self._patches = patching.Patches()
        self._tallies: Tallies | None = None
        self._earlier: weakref.WeakSet[Any] = weakref.WeakSet()  # the children from before
        self._strangers: set[int] = set()  # the pids of those that never got a ticket
        self._told_step: int | None = None
        self._steps = Periodic(self._tell_step, lambda: _STEP_EVERY if self._is_open else None)

    def start(
        self, log: Callable[[], Path], name: str, who: dict[str, Any], options: Options
    ) -> None:
        address = None
        with contextlib.suppress(OSError, RuntimeError):  # out of descriptors, or of threads
            address = parent.listening_address()

        crashes = crashes_path(log()).name

        def folder() -> Path:
            return log().parent

        def ticket() -> Ticket:
            step = _core.steps.latest
            return Ticket(
                str(folder()), name, who, options, address, self._token, step, crashes=crashes
            )

        self._earlier.update(identity.workers())
        self._strangers = {child.pid for child in self._earlier if child not in _with_ticket}
        self._is_open = True
        hand_down(ticket)
        if command.current() is not None:
            _asyncmon_hook.hand_down(to_text(ticket()))
        if options.sample_interval is not None:
            watch_kills(self._patches)
            if command.current() is not None and address is not None and sys.platform == "linux":
                self._take_tallies(address, folder, name, who)
        followers.announce(
            lambda: Word("run", _with_secrets(ticket())), Deadline(protocol.PATIENCE)
        )
        self._steps.start()

    def stop(self, patience: float, children_go_on: bool) -> None:
        """Have the children that are still there complete their logs, and wait for that."""
        if self._is_open:
            self._steps.stop()
            self.stop_watching()
            if self._tallies is not None:
                self._tallies.close()
            _with_ticket.update(set(identity.workers()) - set(self._earlier))
            word = Word("exiting" if children_go_on else "left")
            deadline = Deadline(patience)
            followers.announce(lambda: word, deadline)
            parent.fetch(_core, deadline)  # from those that have a `worker_initializer`
            self._is_open = False

    def flush(self) -> None:
        if self._tallies is not None:
            self._tallies.flush()

    def stop_watching(self) -> None:
        self._patches.undo()

    def count_strangers(self) -> int:
        """How many `multiprocessing` children it has that can give the run nothing."""
        return len(self._strangers.difference(parent.senders))

    def _take_tallies(
        self,
        address: protocol.ParentAddress,
        folder: Callable[[], Path],
        name: str,
        who: dict[str, Any],
    ) -> None:
        self._tallies = Tallies(folder, name, who)
        parent.tally_takers.append(self._tallies.take_in)
        self._patches.on_undo(parent.tally_takers.clear)
        os.environ[_asyncmon_hook.MAILBOX] = mailbox_at(address)

    def _tell_step(self) -> None:
        step = _core.steps.latest
        if step is not None and step != self._told_step:
            self._told_step = step
            followers.tell_step(step)
