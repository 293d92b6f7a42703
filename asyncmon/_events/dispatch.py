"""Handing an event to its targets, in order, also when their handlers log more."""

import threading
from collections import deque
from typing import TYPE_CHECKING

from asyncmon._events.event import Event

if TYPE_CHECKING:
    from asyncmon._events.target import Target

Route = tuple["Target", ...]

MAX_CHAIN_DEPTH = 100  # events that each came from handling the one before
MAX_CHAIN_EVENTS = 100_000  # all that follow from one event on one thread
CHAIN_TOO_LONG = "handlers keep logging events in answer to their own; narrow their `match`"


class Turn:
    """One thread's dispatch, and the events logged on that thread while it lasts."""

    __slots__ = ("backlog", "busy", "depth", "followers")

    def __init__(self) -> None:
        self.backlog: deque[tuple[Route, Event, int]] = deque()
        self.busy = False
        self.depth = 0
        self.followers = 0

    def postpone(self, route: Route, event: Event) -> None:
        if self.depth >= MAX_CHAIN_DEPTH or self.followers >= MAX_CHAIN_EVENTS:
            for target in route:
                next(target.ledger.accepted)
                target.ledger.drop(1, CHAIN_TOO_LONG)
            return
        self.followers += 1
        self.backlog.append((route, event, self.depth + 1))

    def catch_up(self) -> None:
        # The outer loop is for a signal handler that logs just as the inner one ends.
        while self.backlog:
            try:
                self.busy = True
                while self.backlog:
                    route, event, self.depth = self.backlog.popleft()
                    for target in route:
                        target.accept(event)
            finally:
                self.busy = False
                self.depth = self.followers = 0


class _FirstTurn:
    """Makes a thread's turn. With `_Local.__init__`, a finalizer could look before it is set."""

    def __get__(self, local: "_Local", owner: type) -> Turn:
        turn: Turn = vars(local).setdefault("turn", Turn())
        return turn


class _Local(threading.local):
    turn = _FirstTurn()


local = _Local()


def dispatch(route: Route, event: Event) -> None:
    turn = local.turn
    if turn.busy:
        turn.postpone(route, event)
    else:
        turn.backlog.append((route, event, 0))
        turn.catch_up()
