"""Handing events and batches to their targets, in order, also when their handlers log more.

Invariant: an event reaches all its targets before any event that their handlers log.

See `_runtime/backlog.py` for the queue, and for why its head is deleted where it is.
"""

import itertools
from collections.abc import Callable, Iterable

from asyncmon._events.delivery.batch import Batch
from asyncmon._events.delivery.queued import MailboxTarget
from asyncmon._events.delivery.routes import Route, Routes
from asyncmon._events.delivery.target import CHAIN_TOO_LONG, MAX_CHAIN_DEPTH, Target
from asyncmon._events.event import Event
from asyncmon._runtime.backlog import Delivery, Queue, local

Accept = Callable[[Event, Queue], None]

MAX_CHAIN_EVENTS = 100_000  # all that follow from one event on one thread


def dispatch(route: Route, event: Event, accepts: Iterable[Accept] | None = None) -> None:
    """Deliver an event: now or, inside a handler or a lock, once this thread is out of it.

    `accepts` has the method to call for each target, if that is not `accept`.
    """
    backlog = local.backlog
    depth = backlog.depth + 1 if backlog.busy else 0
    if depth and not _may_follow(depth, [route]):
        return
    accepts = accepts or [target.accept for target in route]
    backlog.events.extend([(accept, event, depth) for accept in accepts])
    backlog.run()


def dispatch_batch(routes: Routes, batch: Batch, queue: Queue) -> None:
    """From the backlog: replace the head of `queue` with the batch's deliveries."""
    depth = local.backlog.depth
    topics = batch.topics()
    known = routes.known
    heard_by = [known.get(topic) or routes[topic] for topic in topics]  # a route for each event
    if not heard_by:
        return
    if depth > 1 and not _may_follow(depth, heard_by):
        return
    is_uniform = heard_by.count(heard_by[0]) == len(heard_by)
    if is_uniform:
        hearing = heard_by[0]
    else:
        in_any_route = set(itertools.chain(*heard_by))
        hearing = tuple(filter(in_any_route.__contains__, routes.targets))
    entries: list[Delivery] = []
    served: set[Target] = set()
    # A mailbox takes the batch whole. One that is registered after an inline handler takes each
    # event in turn, since that handler may change an event, or log another.
    for target in hearing:
        if not isinstance(target, MailboxTarget):
            break
        served.add(target)
        theirs = batch
        if not is_uniform:
            indexes = [index for index, route in enumerate(heard_by) if target in route]
            theirs = batch.select(indexes)
        entries.append((target.accept_batch, theirs, depth))
    if len(served) < len(hearing):
        for index, route in enumerate(heard_by):
            if rest := [target for target in route if target not in served]:
                entries.append((_dispatch_one, (batch, index, rest), depth))
    entries.reverse()
    del queue[0]
    queue.extendleft(entries)


def _dispatch_one(job: tuple[Batch, int, list[Target]], queue: Queue) -> None:
    """From the backlog: replace the head of `queue` with the deliveries of one event of a batch."""
    batch, index, targets = job
    backlog = local.backlog
    event = batch.event(index)
    entries = [(target.accept, event, backlog.depth) for target in targets]
    if backlog.depth <= 1:
        backlog.followers = 0
    del queue[0]
    backlog.events.extend(entries)


def _may_follow(depth: int, routes: list[Route]) -> bool:
    """Whether a handler may log these events. If not, they are counted as dropped."""
    backlog = local.backlog
    if depth <= MAX_CHAIN_DEPTH and backlog.followers < MAX_CHAIN_EVENTS:
        backlog.followers += len(routes)
        return True
    for target in itertools.chain(*routes):
        next(target.counts.accepted)
        target.counts.drop(1, CHAIN_TOO_LONG)
    return False
