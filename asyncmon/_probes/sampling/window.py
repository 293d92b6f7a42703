"""The fields of an `asyncmon.stacks` event. docs/reference/log-format.md gives them in words."""

import json
from typing import Literal, NamedTuple

import msgspec

State = Literal["running", "waiting", "awaiting"]
# "worker" is a pool's thread, and "idle" one that never ran in this window. Nobody awaits a
# "loose task".
Actor = Literal["main thread", "thread", "worker", "idle", "main task", "task", "loose task"]
End = Literal[
    "",
    "import",  # the frames of these two are left out
    "compile",
    "loop",  # the event loop itself, which waits if it has no work
    "earlier",  # the time was spent shortly before the innermost line, where it could not be seen
    "gil",  # a thread waits for that
    "in",  # of the code that cannot be interrupted, a test with that is the likeliest to be slow
    "operator",  # or another operator is
    "tasks",  # the rest say what a task awaits
    "executor",
    "turn",  # nothing but its turn on the loop
]


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user's code says at a line. It holds names, and no text that could be a value."""

    digest: int = 0  # of the line's text, to find it again after an edit
    call: str = ""  # such as "time.sleep", or "with lock"
    within: tuple[str, ...] = ()  # the blocks around it: "while", and such as "with lock"
    fills: bool = False  # its function seems to put something into a queue
    drains: bool = False
    rivals: tuple[int, ...] = ()  # other lines, whose operators may have taken this time


class CodeLine(NamedTuple):
    """A frame."""

    file: str
    module: str
    number: int
    qualified_name: str
    source: Source | None  # None unless it is the user's

    @property
    def function(self) -> str:
        """A comprehension goes by the function that it is in."""
        names = self.qualified_name.split(".")
        plain = [name for name in names if name == "<lambda>" or not name.startswith("<")]
        return plain[-1] if plain else "<module>"


class Frame(msgspec.Struct, frozen=True, array_like=True):
    file: int  # an index into `files`
    line: int
    function: str  # qualified
    source: Source | None = None  # for the user's code alone


class Sample(msgspec.Struct, array_like=True):
    """All the time that was spent alike."""

    state: State
    actor: Actor
    seconds: float
    frames: list[int]  # indexes into `frames`, outermost first
    end: End = ""
    is_on_loop: bool = False  # the thread runs an event loop
    timer: str | None = None  # the innermost


class TimedOut(msgspec.Struct, array_like=True):
    """The blocks of a timer that a time-out has cancelled at one line."""

    timer: str
    count: int
    file: str | None
    line: int | None
    function: str | None


class Maker(msgspec.Struct, frozen=True, array_like=True):
    """Where the tasks are made of which there are most."""

    coroutine: str
    file: str
    line: int
    function: str


class StackWindow(msgspec.Struct, omit_defaults=True):
    """It ends at its event's time and step. All times are seconds."""

    seconds: float
    files: list[tuple[str, str]]  # a path and its module
    frames: list[Frame]
    samples: list[Sample]
    step_before: int | None = None  # the last step to end before it began
    approximate: float = 0.0  # running time that was placed without the CPU timer
    # Of all the process's threads, also those that run no Python
    cpu: float = 0.0
    ready: float = 0.0  # they could have run, and had no core
    throttled: float = 0.0
    cores: float = 0.0
    tasks: int = 0  # at its end
    maker: Maker | None = None
    backlog: float = 0.0  # summed over the calls that queued for a pool of threads or processes
    timed_out: list[TimedOut] = []
    compilations: int = 0  # so far, of the function that torch has compiled most often


def as_json(record: msgspec.Struct) -> str:
    """Not by msgspec, which refuses a file's name that is no UTF-8."""
    return json.dumps(msgspec.to_builtins(record), separators=(",", ":"))
