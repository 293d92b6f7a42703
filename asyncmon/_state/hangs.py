"""Whether a job hangs, from the states of all its processes."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncmon._sites.places import Place
from asyncmon._sites.waits import For
from asyncmon._state import words
from asyncmon._state.causes import Cause, absence_of, cause_in
from asyncmon._state.format import STOPPED_AFTER
from asyncmon._state.presence import Presence
from asyncmon._state.waiters import foremost_in, waiters_in
from asyncmon._text.values import capitalized, counted, duration

_MOST_GROUPS = 3


class Hang(NamedTuple):
    message: str
    place: Place | None
    """Of its cause."""
    rank: int | None


class _Collective(NamedTuple):
    """Ranks that wait alike have equal ones."""

    name: str
    number: int | None
    place: Place | None

    def __str__(self) -> str:
        text = self.name or "a collective"
        if self.number is not None:
            text += f" (number {self.number:,})"
        return f"{text}, at {self.place}" if self.place else text


def find_hang(everyone: Sequence[Presence], has_timed_out: bool = False) -> Hang | None:
    """Of one attempt. With `has_timed_out`, ranks have given up on one that may still be busy."""
    job = _Job(everyone)
    if job.limit is None:
        return None
    waiting = {}
    for index, presence in enumerate(job.mains):
        if job.is_present(presence) and (wait := _collective_of(presence, job.limit)):
            waiting[index] = wait
    if waiting:
        return _among_ranks(job, waiting, has_timed_out)
    causes = [(presence, job.cause_of(presence)) for presence in job.mains if job.counts(presence)]
    if not causes or any(cause is None for _, cause in causes):
        return None
    return _standstill([(presence, cause) for presence, cause in causes if cause is not None])


class _Job:
    def __init__(self, everyone: Sequence[Presence]) -> None:
        self._helpers: dict[tuple[str, int | None], list[Presence]] = {}
        mains = []
        for presence in everyone:
            state = presence.state
            if state.is_helper:
                self._helpers.setdefault((state.pid_space, state.parent), []).append(presence)
            else:
                mains.append(presence)
        ranks = [presence for presence in mains if presence.state.rank is not None]
        self.mains = sorted(ranks or mains, key=lambda presence: presence.state.rank or 0)
        """The ranks or, without any, the processes that were started by none of the others."""
        self._is_running = any(presence.is_alive for presence in self.mains)
        self._is_all_gone = all(presence.sign == "gone" for presence in self.mains)
        ends = [presence.state.time_ns for presence in self.mains if presence.sign == "ended"]
        self._latest_end_ns = max(ends, default=0)
        self.limit: float | None = STOPPED_AFTER
        if self._is_running:
            self.limit = self.mains[0].state.stall_after

    def is_present(self, presence: Presence) -> bool:
        """Whether its state is of the moment in question: now, or when the job was stopped."""
        if self._is_running:
            return presence.sign == "running"
        if presence.sign == "ended" or self._is_all_gone:
            return True
        return presence.state.time_ns > self._latest_end_ns - STOPPED_AFTER * 1e9

    def counts(self, presence: Presence) -> bool:
        """Without a collective, nothing says that anyone waits for one that has left."""
        return presence.is_alive or self.is_present(presence)

    def cause_of(self, presence: Presence) -> Cause | None:
        assert self.limit is not None
        state = presence.state
        if self.is_present(presence):
            helpers = self._helpers.get((state.pid_space, state.pid), ())
            return cause_in(state, helpers, self.limit)
        if presence.is_alive and presence.silence < self.limit:
            return None
        return absence_of(presence, "the process")


def _collective_of(presence: Presence, limit: float) -> tuple[_Collective, float] | None:
    """The one that it has waited in for long enough, and for how many seconds."""
    state = presence.state
    if state.rank is None:
        return None
    calls = [waiter for waiter in waiters_in(state) if waiter.what is For.RANKS]
    recorded = state.collective
    seconds = max([recorded.seconds if recorded else 0, *(call.still for call in calls)])
    if seconds < limit:
        return None
    waiter = calls[0] if calls else foremost_in(state)
    name = recorded.name if recorded else ""
    if not name and calls:
        name = (calls[0].site.callee or "").rpartition(".")[2]
    place = None if waiter is None else waiter.site.place
    return _Collective(name, recorded.number if recorded else None, place), seconds


def _among_ranks(
    job: _Job, waiting: dict[int, tuple[_Collective, float]], has_timed_out: bool
) -> Hang | None:
    groups: dict[_Collective, list[int]] = {}
    for index, (collective, _) in waiting.items():
        groups.setdefault(collective, []).append(job.mains[index].state.rank or 0)
    (usual, majority), *unusual = sorted(groups.items(), key=lambda group: -len(group[1]))
    seconds = min(seconds for _, seconds in waiting.values())
    verb = "have" if len(majority) > 1 else "has"
    subject = capitalized(words.of_ranks(majority))
    sentences = [f"{subject} {verb} waited {duration(seconds)} in {usual}."]
    odd = []
    for index, presence in enumerate(job.mains):
        if index not in waiting:
            cause = job.cause_of(presence) or (_busy(presence) if has_timed_out else None)
            if cause is None:
                return None  # it may be evaluating, or saving a checkpoint
            odd.append((presence, cause))
    if odd:
        ranks, cause = _alike(odd)[0]
        subject = capitalized(words.of_ranks(ranks))
        sentences.append(f"{subject} never entered it: {cause.sentence}")
        return Hang(" ".join([*sentences, *_the_rest(odd, ranks)]), cause.place, ranks[0])
    if unusual:
        for collective, ranks in unusual[::-1][:_MOST_GROUPS]:
            subject = capitalized(words.of_ranks(ranks))
            sentences.append(f"{subject} {'are' if len(ranks) > 1 else 'is'} in {collective}.")
        sentences.append("All ranks must call the same collectives, in the same order.")
        collective, ranks = unusual[-1]
        return Hang(" ".join(sentences), collective.place, ranks[0])
    world_size = max(presence.state.world_size or 0 for presence in job.mains)
    missing = sorted(set(range(min(world_size, 2**20))) - set(majority))
    if not missing:
        sentences.append("All ranks are in it, so check their tensors' sizes and the network.")
        return Hang(" ".join(sentences), usual.place, majority[0])
    sentences.append(
        f"There is no state of {words.of_ranks(missing)}, which may have ended, as with fewer "
        "batches, or be tracked elsewhere."
    )
    return Hang(" ".join(sentences), usual.place, missing[0])


def _busy(presence: Presence) -> Cause:
    foremost = foremost_in(presence.state)
    if foremost is None:
        return Cause("it was busy.", None)
    return Cause(f"it was busy, last at {words.of_site(foremost.stack)}.", foremost.site.place)


def _alike(causes: list[tuple[Presence, Cause]]) -> list[tuple[list[int], Cause]]:
    """By place, each with its ranks. The odd ones come first."""
    groups: dict[Place | None, tuple[list[int], Cause]] = {}
    for presence, cause in causes:
        ranks, _ = groups.setdefault(cause.place, ([], cause))
        ranks.append(presence.state.rank or 0)
    return sorted(groups.values(), key=lambda group: len(group[0]))


def _the_rest(causes: list[tuple[Presence, Cause]], named: list[int]) -> list[str]:
    others = len(causes) - len(named)
    return [f"Besides, {counted(others, 'other rank')} stood still elsewhere."] if others else []


def _standstill(causes: list[tuple[Presence, Cause]]) -> Hang:
    seconds = min(cause.seconds for _, cause in causes)
    opening = f"Nothing has moved for {duration(seconds)}."
    ranks, cause = _alike(causes)[0]
    if causes[0][0].state.rank is None:
        return Hang(f"{opening} {capitalized(cause.sentence)}", cause.place, None)
    sentences = [opening, f"On {words.of_ranks(ranks)}, {cause.sentence}"]
    return Hang(" ".join(sentences + _the_rest(causes, ranks)), cause.place, ranks[0])
