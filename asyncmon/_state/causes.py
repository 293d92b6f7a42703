"""Whether one process is stuck, and on what. Who only waits for another is no cause."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from asyncmon._sites.places import Place
from asyncmon._sites.roles import entered_in
from asyncmon._sites.waits import QUEUES, For, is_in_loader
from asyncmon._state import locks, serving, words
from asyncmon._state.awaited import awaited_by, servers_of
from asyncmon._state.format import SAME_MOMENT, Children, Death, ProcessState
from asyncmon._state.presence import Presence
from asyncmon._state.waiters import Waiter, everyone_in, last_place_in, main_among, waiters_in
from asyncmon._text.values import capitalized

_FOR_CHILDREN = (For.LOADER, For.POOL, For.CHILD)
_FOR_OTHERS = (For.OTHERS, For.TURN, *_FOR_CHILDREN)  # some of these poll, and so seem to move
_INSIDE = (For.LIMIT, For.SIGNAL, *QUEUES)
_OWN_DEATHS = ("task", "thread", "main thread")
_NEARLY = 0.5  # of the limit, as the sockets are not looked at with each beat
_ON_SLEEP = "It will go on when that sleep is over, however long that is."
_ON_ANSWER = "An answer may yet come. If that call has no time-out, give it one."


class Cause(NamedTuple):
    sentence: str
    """Without a capital, as it may follow "on rank 2,"."""
    place: Place | None
    seconds: float = math.inf
    """For how long nothing has moved."""


def cause_in(state: ProcessState, helpers: Sequence[Presence], limit: float) -> Cause | None:
    """None if it has moved within `limit` seconds, if it is only idle, or if that is not known."""
    standstill = _Standstill(state, helpers, limit)
    if standstill.seconds < limit:
        return None
    cause = standstill.cause()
    return cause and cause._replace(seconds=min(cause.seconds, standstill.seconds))


def absence_of(presence: Presence, subject: str) -> Cause:
    """For one that writes no state."""
    crash = presence.crash
    sentence = f"{subject} {words.of_absence(presence)}"
    if crash is not None and crash.line is not None:
        place = Place(crash.line.file, crash.line.number, crash.line.function)
        return Cause(f"{sentence}, at {place}.", place)
    last = last_place_in(presence.state)
    if last is not None:
        sentence += f". It was last seen at {last}"
    return Cause(f"{sentence}.", last, presence.silence if presence.is_alive else math.inf)


class _Standstill:
    def __init__(self, state: ProcessState, helpers: Sequence[Presence], limit: float) -> None:
        self._state = state
        self._helpers = helpers
        self._limit = limit
        self._is_training = state.step is not None or state.rank is not None
        everyone = waiters_in(state)
        if any(waiter.stack.is_on_loop for waiter in everyone):  # its tasks cannot run
            everyone = [waiter for waiter in everyone if not waiter.is_task]
        self._everyone = everyone
        self._main = main_among(everyone)
        self._awaited = awaited_by(self._main, everyone_in(state)) if self._main else []
        self._tickers = list(filter(self._is_ticking, everyone))
        others = [waiter for waiter in everyone if waiter not in self._tickers]
        self._waiters = [waiter for waiter in others if waiter.what not in _FOR_OTHERS]
        self.seconds = min([state.quiet, *(waiter.still for waiter in self._waiters)])

    def cause(self) -> Cause | None:
        cause = self._find_cause()
        is_exiting = self._main and any(
            one.function == "_shutdown" for one in self._main.stack.lines
        )
        if cause is None or not is_exiting:
            return cause
        remark = "Python cannot exit until its threads that are no daemons have ended."
        return cause._replace(sentence=f"{cause.sentence} {remark}")

    def _is_ticking(self, waiter: Waiter) -> bool:
        """One long sleep of a rank's holds up all the others."""
        is_overdue = self._state.rank is not None and waiter is self._main
        return waiter.is_ticker and not (is_overdue and waiter.still >= self._limit)

    def _find_cause(self) -> Cause | None:
        if cycle := locks.cycle_among(self._everyone):
            return _deadlock(cycle)
        if self._is_idle():
            return None
        on_children = list(filter(self._waits_for_children, self._everyone))
        if on_children:
            return self._among_children(on_children[0])
        return self._dead_task() or self._outside() or self._nobody() or self._full_pool()

    def _waits_for_children(self, waiter: Waiter) -> bool:
        if waiter.what is not For.POOL:
            return waiter.what in _FOR_CHILDREN
        has_threads_at_work = any(other.stack.actor == "worker" for other in self._waiters)
        return self._state.ties.workers is not None and not has_threads_at_work

    def _is_idle(self) -> bool:
        """A server waits for requests, and a poller for its turn. A training does neither."""
        main = self._main
        if main is not None and main in self._tickers:
            return True
        if self._is_training:
            return False
        if main is None or serving.waits_for_work(main):
            return True
        if main.what in QUEUES and self._own_deaths() and not self._is_served(main):
            return False
        if serving.listens(self._state):
            is_serving = any(map(serving.waits_for_work, self._awaited))
            return is_serving or not any(map(self._is_own_work, self._awaited))
        outsiders = self._awaited_outsiders() or self._outsiders()
        return bool(outsiders) and all(map(serving.waits_for_work, outsiders))

    def _is_own_work(self, waiter: Waiter) -> bool:
        """Whether it waits for something that no request would bring."""
        if waiter.what in (For.SIGNAL, For.CHILD) or waiter.is_asleep:
            return False
        if self._waits_for_children(waiter) or serving.is_in_client(waiter):
            return True
        return waiter.what is For.OUTSIDE and serving.are_ports_served_aside(self._state)

    def _own_deaths(self) -> list[Death]:
        return [death for death in self._state.deaths if death.kind in _OWN_DEATHS]

    def _dead_task(self) -> Cause | None:
        deaths = self._own_deaths()
        victims = [waiter for waiter in self._waiters if waiter.what in _INSIDE]
        if not self._waiters:  # a worker with none of the user's code looks idle
            victims = [waiter for waiter in self._everyone if waiter.what is For.POOL]
        if not deaths or not victims or any(map(self._is_served, victims)):
            return None
        victim = self._main if self._main in victims else victims[0]
        if victim is None or (self._tickers and victim.what is For.SIGNAL):
            return None
        return _after(deaths[-1], victim)

    def _is_served(self, victim: Waiter) -> bool:
        return bool(servers_of(victim, self._outsiders() + self._tickers))

    def _outsiders(self) -> list[Waiter]:
        return [waiter for waiter in self._waiters if waiter.what in (For.OUTSIDE, For.RANKS)]

    def _awaited_outsiders(self) -> list[Waiter]:
        return [waiter for waiter in self._outsiders() if waiter in self._awaited]

    def _outside(self) -> Cause | None:
        outsiders = self._outsiders()
        if not outsiders or any(map(self._may_be_served, outsiders)):
            return None
        outsiders = sorted(self._awaited_outsiders() or outsiders, key=_likeliest_stuck)
        for victim in self._waiters:
            if servers := servers_of(victim, outsiders):
                return _stuck_outside(servers[0], victim)
        stuck = outsiders[0]
        is_stuck_inside = any(waiter.what in (For.LIMIT, *QUEUES) for waiter in self._awaited)
        if stuck not in self._awaited and is_stuck_inside:
            return None
        if stuck != self._main and self._tickers:
            return None
        if self._tickers and stuck.is_asleep:  # it may give those their time
            return None
        return _stuck_outside(stuck, None)

    def _may_be_served(self, waiter: Waiter) -> bool:
        """By what wakes no thread and no task: a subprocess, a protocol, or a thread in C."""
        if waiter.is_asleep or self._state.rank is not None:
            return False
        ties = self._state.ties
        if ties.silence < _NEARLY * self._limit:
            return True
        if ties.subprocesses is None:
            return False
        if serving.is_on_network(waiter):  # a local server computes, and a mere helper does not
            return ties.subprocesses.quiet < self._limit
        return ties.subprocesses.still < self._limit or ties.subprocesses.listen

    def _nobody(self) -> Cause | None:
        victims = [one for one in self._waiters if one.what in _INSIDE and not one.polls]
        if self._tickers:
            victims = [one for one in victims if one is self._main]
        if self._tickers or self._outsiders():
            victims = [
                one for one in victims if one in self._awaited and one.what is not For.SIGNAL
            ]
        if not victims or any(map(self._is_served, victims)):
            return None
        order = (For.LIMIT, For.ROOM, For.ITEM, For.SIGNAL)
        holders = [holder for one in victims for holder in locks.holders_for(one, victims)]
        victim = min(holders or victims, key=lambda one: (order.index(one.what), -one.number))
        if victim.what is For.SIGNAL and self._may_be_served(victim):
            return None
        return Cause(f"{_waits_in_vain(victim)}.", victim.site.place)

    def _full_pool(self) -> Cause | None:
        on_futures = [waiter for waiter in self._everyone if waiter.what is For.POOL]
        workers = [waiter for waiter in on_futures if waiter.stack.actor == "worker"]
        if not workers or self._waiters or self._tickers or self._may_be_served(workers[0]):
            return None
        sentence = (
            f"in a pool, {workers[0].does('wait')} at {words.of_site(workers[0].stack)} for work "
            "that no thread is doing. A pool's work must not wait for the same pool."
        )
        return Cause(sentence, workers[0].site.place, min(worker.still for worker in workers))

    def _among_children(self, victim: Waiter) -> Cause | None:
        present = [helper for helper in self._helpers if not self._is_history(helper)]
        causes = []
        for helper in present:
            waiters = waiters_in(helper.state)
            is_loaders = any(is_in_loader(waiter.stack) for waiter in waiters)
            child = "a loader's worker" if is_loaders else "a child process"
            if helper.sign in ("silent", "suspended"):
                causes.append(absence_of(helper, child))
            elif cause := cause_in(self._as_seen_by(victim, helper.state), (), self._limit):
                causes.append(cause._replace(sentence=f"in {child}, {cause.sentence}"))
            elif waiters:
                return None  # it is at work
        waits = f"{capitalized(victim.does('wait'))} for that at {victim.site.place}."
        if causes:
            cause = min(causes, key=lambda cause: cause.seconds)
            is_long = cause.seconds >= self._limit
            return cause._replace(sentence=f"{cause.sentence} {waits}") if is_long else None
        ties = self._state.ties
        awaited = ties.workers if _is_in_multiprocessing(victim) else ties.subprocesses
        if victim.what is For.CHILD and awaited is not None:
            return self._still_children(victim, awaited)
        return self._lost_child(victim)

    def _as_seen_by(self, victim: Waiter, child: ProcessState) -> ProcessState:
        """A pool's worker does not serve the ports that a fork has given it."""
        if victim.what is For.CHILD:
            return child
        ports = max(child.ties.ports - self._state.ties.ports, 0)
        return replace(child, ties=replace(child.ties, ports=ports))

    def _still_children(self, victim: Waiter, children: Children) -> Cause | None:
        """For those that keep no state, of which only the clocks tell."""
        may_serve = children.listen and not self._is_training  # a fork has a rank's ports too
        if children.still < self._limit or may_serve:
            return None
        waits = f"{victim.does('wait')} at {words.of_site(victim.stack)}"
        remark = "What that waits for cannot be seen, and it may yet go on."
        if _is_in_multiprocessing(victim) and victim.site.verb == "join":
            remark = "If it has put much into a queue, it cannot exit until that is read."
        sentence = f"{waits} for a child process that has not moved either. {remark}"
        return Cause(sentence, victim.site.place, children.still)

    def _is_history(self, helper: Presence) -> bool:
        """Whether it ended before this process's state. Both are by one host's clock."""
        is_earlier = helper.state.time_ns < self._state.time_ns - SAME_MOMENT * 1e9
        return not helper.is_alive and (is_earlier or helper.state.status == "failed")

    def _lost_child(self, victim: Waiter) -> Cause | None:
        """A child with no state may be at work. But a pool never redoes a dead worker's task."""
        began_ns = self._state.time_ns - (victim.still + SAME_MOMENT) * 1e9
        past = [helper for helper in self._helpers if self._is_history(helper)]
        deaths = [death for death in self._state.deaths if death.kind == "child"]
        deaths += [death for helper in past for death in helper.state.deaths]
        deaths = [death for death in deaths if death.time_ns > began_ns]
        if placed := [death for death in deaths if death.file]:
            return _after(placed[-1], victim)
        for helper in past:
            if helper.sign == "gone" and helper.state.time_ns > began_ns:
                cause = absence_of(helper, "a child process")
                return cause._replace(sentence=f"{cause.sentence} {_since_then(victim)}")
        if deaths:
            return _after(deaths[-1], victim)
        ties = self._state.ties
        if victim.what is not For.CHILD or ties.workers or ties.subprocesses:
            return None
        sentence = f"{victim.does('wait')} at {words.of_site(victim.stack)}, and has no child left."
        return Cause(sentence, victim.site.place)


def _likeliest_stuck(waiter: Waiter) -> tuple[bool, bool, float]:
    return serving.waits_for_work(waiter), not waiter.site.is_users, waiter.still


def _is_in_multiprocessing(waiter: Waiter) -> bool:
    return any("multiprocessing" in line.module for line in waiter.site.below)


def _deadlock(cycle: list[Waiter]) -> Cause:
    parts = []
    for waiter in cycle:
        held = entered_in(waiter.stack)[0]
        wanted = locks.wanted_by(waiter)
        holds = waiter.does("hold") if waiter.number == 1 else f"{waiter.crowd} each hold"
        waits = "waits" if waiter.number == 1 else "wait"
        parts.append(f"{holds} {held} and {waits} for {wanted}, at {waiter.site.place}")
    advice = "Take them in one order everywhere."
    if len(cycle) == 1 and locks.wanted_by(cycle[0]) in entered_in(cycle[0].stack):
        advice = "Do not take it again while it is held."
    return Cause(f"it is a deadlock: {'; '.join(parts[:4])}. {advice}", cycle[0].site.place)


def _after(death: Death, victim: Waiter) -> Cause:
    place = words.place_of(death) or victim.site.place
    return Cause(f"{words.of_death(death)} {_since_then(victim)}", place)


def _since_then(victim: Waiter) -> str:
    return f"{capitalized(victim.does('wait'))} at {words.of_site(victim.stack)}."


def _stuck_outside(stuck: Waiter, victim: Waiter | None) -> Cause:
    verb = "sleep" if stuck.is_asleep else "wait"
    sentences = [f"{stuck.does(verb)} at {words.of_site(stuck.stack)}."]
    if victim is not None:
        thing = locks.wanted_by(victim) or "its queue"
        waits = capitalized(victim.does("wait"))
        sentences.append(f"{waits} behind it for {thing}, at {victim.site.place}.")
    sentences.append(_ON_SLEEP if stuck.is_asleep else _ON_ANSWER)
    return Cause(" ".join(sentences), stuck.site.place)


def _waits_in_vain(victim: Waiter) -> str:
    lock = locks.wanted_by(victim) or locks.kind_of(victim)
    things = {
        For.LIMIT: f"{lock}, which nothing is seen to release",
        For.ITEM: "a queue that nobody fills",
        For.ROOM: "a queue that nobody drains",
        For.SIGNAL: "an event or a future",
    }
    return f"{victim.does('wait')} at {words.of_site(victim.stack)} for {things[victim.what]}"
