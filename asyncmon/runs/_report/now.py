"""Where each process of a running job is, with alike ones together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncmon._sites.places import Place
from asyncmon._sites.waits import For, is_in_loader
from asyncmon._state import words
from asyncmon._state.format import BEAT
from asyncmon._state.presence import Presence
from asyncmon._state.waiters import Waiter, foremost_in, last_place_in, waiters_in
from asyncmon._text.sections import Marked, TableCell, TextTable
from asyncmon._text.values import NOTHING, counted, duration, format_value
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._report.rows import Plain

_MOST_SHOWN = 10
_MOST_ROWS = 100
_STILL = 2 * BEAT  # seconds; less is not worth a word
_TROUBLES = {
    "silent": "frozen, or holding the GIL",
    "suspended": "suspended",
    "gone": "gone",
    "ended": "ended",
}


class _Where(NamedTuple):
    """All that alike ones share."""

    owner: str  # "rank", "process", "loader" or "child"
    actor: str
    state: str
    place: Place | None
    callee: str | None


class _Seen(NamedTuple):
    presence: Presence
    rank: int | None
    number: int
    seconds: float


def document(run: RunFacts) -> list[Plain]:
    """Empty unless it is running. What stands out comes first."""
    if run.status != "running":
        return []
    groups: dict[_Where, list[_Seen]] = {}
    for process in (*run.last_attempt, *run.helpers):
        presence = process.presence
        if presence is None or (process.is_helper and not presence.is_alive):
            continue
        for where, number, seconds in _whereabouts(presence):
            seen = _Seen(presence, run.rank_of(process), number, seconds)
            groups.setdefault(where, []).append(seen)
    ordered = sorted(groups.items(), key=_oddest_first)
    return [_row(where, seen) for where, seen in ordered[:_MOST_ROWS]]


def table(report: Plain, title: str) -> TextTable:
    rows = list(map(_cells, report["now"]))
    columns = ["state", "at", "for", "step", "memory"]
    drawn = TextTable(title, columns, rows, ["state", "at"], ["memory"], most_rows=_MOST_SHOWN)
    unused = [
        name for name in columns if all(row[1 + columns.index(name)] == NOTHING for row in rows)
    ]
    return drawn.without(unused)


def _whereabouts(presence: Presence) -> Iterator[tuple[_Where, int, float]]:
    state = presence.state
    waiters = [one for one in waiters_in(state) if one.site.is_users or not one.is_ticker]
    owner = "process" if state.rank is None else "rank"
    if state.is_helper:
        foremost = foremost_in(state)
        owner = "loader" if foremost and is_in_loader(foremost.stack) else "child"
    if state.status == "ok":
        yield _Where(owner, "", "done", None, None), 1, 0
    elif presence.sign != "running":
        where = _Where(owner, "", _TROUBLES[presence.sign], last_place_in(state), None)
        yield where, 1, presence.silence if presence.is_alive else 0
    elif not waiters:
        is_seen = bool(state.positions)
        is_idle = is_seen and state.quiet > 0
        yield _Where(owner, "", "idle" if is_idle else "running", last_place_in(state), None), 1, 0
    else:
        for waiter in _worth_showing(waiters):
            yield _of_waiter(owner, waiter, presence)


def _worth_showing(waiters: list[Waiter]) -> list[Waiter]:
    return [waiter for waiter in waiters if waiter.site.is_users] or waiters[:1]


def _of_waiter(owner: str, waiter: Waiter, presence: Presence) -> tuple[_Where, int, float]:
    stack = waiter.stack
    actor = "task" if waiter.is_task else "thread"
    if stack.actor == "main thread":
        actor = ""
    callee = waiter.site.callee if waiter.site.is_users else None
    seconds = 0 if waiter.what is For.LOADER else waiter.still  # that wait polls
    collective = presence.state.collective
    if collective and (waiter.what is For.RANKS or not actor):
        callee = f"{collective.name or callee or 'a collective'}, number {collective.number:,}"
        seconds = collective.seconds
    return _Where(owner, actor, stack.state, waiter.site.place, callee), waiter.number, seconds


def _oddest_first(group: tuple[_Where, list[_Seen]]) -> tuple[Any, ...]:
    where, seen = group
    is_still = min(one.seconds for one in seen) >= _STILL
    processes = len({id(one.presence) for one in seen})
    return (
        where.state not in _TROUBLES.values(),
        where.owner in ("loader", "child"),
        bool(where.actor),
        not is_still,
        processes if is_still else -processes,
        -sum(one.number for one in seen),
    )


def _row(where: _Where, seen: list[_Seen]) -> Plain:
    states = list({id(one.presence): one.presence.state for one in seen}.values())
    steps = [state.step for state in states if state.step is not None]
    ranks = sorted({one.rank for one in seen if one.rank is not None})
    count = sum(one.number for one in seen)
    place = where.place._asdict() if where.place else dict.fromkeys(Place._fields)
    return {
        "who": _who(where, ranks, [state.pid for state in states], count),
        "ranks": ranks,
        "count": count,
        "state": where.state,
        **place,
        "callee": where.callee,
        "seconds": min(one.seconds for one in seen),
        "first_step": min(steps, default=None),
        "last_step": max(steps, default=None),
        "memory": max((state.memory.used for state in states if state.memory), default=None),
    }


def _who(where: _Where, ranks: list[int], pids: list[int], count: int) -> str:
    owners = {
        "rank": words.of_ranks(ranks),
        "process": f"process {pids[0]}" if len(pids) == 1 else counted(len(pids), "process"),
        "loader": counted(len(pids), "loader worker"),
        "child": counted(len(pids), "child process"),
    }
    who = owners[where.owner]
    if ranks and where.owner != "rank":
        who += f" of {words.of_ranks(ranks)}"
    return f"{counted(count, where.actor)} of {who}" if where.actor else who


def _cells(row: Plain) -> list[TableCell]:
    place = NOTHING
    if row["file"]:
        place = str(Place(row["file"], row["line"], row["function"]))
        place += f" ({row['callee']})" if row["callee"] else ""
    is_trouble = row["state"] in _TROUBLES.values()
    steps = sorted({row["first_step"], row["last_step"]} - {None})
    return [
        row["who"],
        Marked(row["state"], "bad") if is_trouble else row["state"],
        f"last seen at {place}" if is_trouble and row["file"] else place,
        duration(row["seconds"]) if row["seconds"] >= _STILL else NOTHING,
        " to ".join(f"{step:,}" for step in steps) or NOTHING,
        format_value(row["memory"], "By"),
    ]
