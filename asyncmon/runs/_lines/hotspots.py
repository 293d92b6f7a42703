"""Where the time goes, by line."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from asyncmon._probes.sampling.window import State
from asyncmon._sites.places import site_of
from asyncmon._sites.roles import is_idle, is_idle_server
from asyncmon._sites.stack import Stack
from asyncmon._sites.waits import For, wait_of
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.stacks import times_in


@dataclass(frozen=True)
class Hotspot:
    """The time at one line, over all threads, tasks and processes."""

    __module__ = "asyncmon.runs"

    file: str
    line: int
    function: str
    """These three are the user's innermost line or, in a stack without one, a library's."""
    callee: str | None
    """What that line was in, such as "Semaphore.acquire"."""
    state: State
    """It is "running", "waiting" (a thread is blocked) or "awaiting" (a task is suspended)."""
    timer: str | None
    """The innermost."""
    seconds: float


def hotspots_of(times: Iterable[tuple[Stack, float]]) -> list[Hotspot]:
    """Largest first."""
    found: dict[tuple[str, int, str, str | None, State, str | None], float] = defaultdict(float)
    for stack, seconds in times:
        site = site_of(stack)
        is_librarys_task = stack.state == "awaiting" and not site.is_users
        if site.place is not None and not (has_no_work(stack) or is_librarys_task):
            found[*site.place, site.callee, stack.state, stack.timer] += seconds
    hotspots = [Hotspot(*key, seconds) for key, seconds in found.items()]
    return sorted(hotspots, key=lambda hotspot: -hotspot.seconds)


def times_of(processes: Iterable[Process]) -> Iterator[tuple[Stack, float]]:
    for process in processes:
        yield from times_in(process.samples.periods).items()


def has_no_work(stack: Stack) -> bool:
    return is_idle(stack) or is_idle_server(stack) or wait_of(stack).what is For.TASKS
