"""What part a thread or a task plays, as far as its code shows."""

from collections import defaultdict

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._probes.stacks import SERVERS
from asyncmon._sites.places import site_of
from asyncmon._sites.stack import Seconds, Stack
from asyncmon._sites.waits import For, wait_of

_MOSTLY = 0.9


def is_idle(stack: Stack) -> bool:
    """A worker without work, or a library's own thread that waits."""
    is_librarys = stack.actor in ("thread", "idle") and not site_of(stack).is_users
    is_waiting = stack.state == "waiting" and not stack.is_on_loop
    return wait_of(stack).what is For.WORK or (is_librarys and is_waiting)


def is_idle_server(stack: Stack) -> bool:
    """Whether it is a server's own wait: for requests, for a signal or for its workers."""
    site = site_of(stack)
    is_servers = any(line.module.partition(".")[0] in SERVERS for line in site.below)
    return is_servers and stack.state != "running" and stack.timer is None


def only_sleeps(stack: Stack) -> bool:
    """Whether it sleeps in code that is not seen to feed, drain or wake anything."""
    is_pause = site_of(stack).verb == "sleep" and stack.state != "running"
    return is_pause and not (serves({stack: 1}, True) or serves({stack: 1}, False))


def role_of(stack: Stack) -> object:
    """The user's function that a thread or a task began in. A task that runs has its loop's too."""
    users = [line for line in stack.lines if line.source is not None]
    if stack.is_on_loop and stack.end != "loop":
        runners = [index for index, line in enumerate(users) if _starts_loop(line)]
        users = users[runners[-1] + 1 :] if runners else users
    first = next(iter(users or stack.lines), None)
    return first and (first.file, first.qualified_name)


def _starts_loop(line: CodeLine) -> bool:
    calls = (
        "asyncio.run",
        "uvloop.run",
        "trio.run",
        "anyio.run",
        "run_until_complete",
        "run_forever",
    )
    return line.source is not None and line.source.call.endswith(calls)


def tickers_among(times: Seconds) -> set[object]:
    """The roles that do little but sleep in a `while` loop, as a heartbeat does."""
    asleep: dict[object, float] = defaultdict(float)
    whole: dict[object, float] = defaultdict(float)
    for stack, seconds in times.items():
        line = site_of(stack).line
        is_in_while = line and line.source and line.source.within[:1] == ("while",)
        whole[role_of(stack)] += seconds
        if is_in_while and only_sleeps(stack):
            asleep[role_of(stack)] += seconds
    return {role for role, seconds in asleep.items() if seconds > _MOSTLY * whole[role]}


def serves(stage: Seconds, wants_item: bool) -> bool:
    sources = [line.source for stack in stage for line in stack.lines if line.source is not None]
    waits = {wait_of(stack).what for stack in stage}
    if wants_item:
        return For.ROOM in waits or any(source.fills for source in sources)
    return For.ITEM in waits or any(source.drains for source in sources)


def entered_in(stack: Stack) -> list[str]:
    """What the `with` statements around its lines have entered, the innermost first."""
    sources = [line.source for line in reversed(stack.lines) if line.source]
    blocks = [block for source in sources for block in source.within]
    return [block.removeprefix("with ") for block in blocks if block != "while"]


def holds(stack: Stack, name: str) -> bool:
    """Whether it is inside a `with` of something that has this last name."""
    return any(expression.rpartition(".")[2] == name for expression in entered_in(stack))


def is_past(stack: Stack, gate: CodeLine) -> bool:
    """Whether it is in that line's function, at the line or further on."""
    function = gate.file, gate.qualified_name
    numbers = [line.number for line in stack.lines if (line.file, line.qualified_name) == function]
    return any(number >= gate.number for number in numbers)
