"""The line that a stack is put down to, and what that line was in."""

import weakref
from typing import NamedTuple

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._sites.stack import Stack
from asyncmon._text.values import file_and_line, listed

_ENDS = {
    "import": "import",
    "compile": "torch.compile",
    "earlier": "code just before this line",
    "gil": "waiting for the GIL",
    "turn": "waiting for the loop",
}
OPERATORS = {"in": "a test with `in`", "operator": "an operator"}
_TELLING = ("__aexit__", "__exit__", "__next__")


class Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{file_and_line(self.file, self.line)} in {self.function}"


class Site(NamedTuple):
    """A stack, as seen from the user's innermost line."""

    line: CodeLine | None
    """The user's or, without one, a library's."""
    is_users: bool
    below: tuple[CodeLine, ...]
    """The frames of libraries that it called."""
    callee: str | None

    @property
    def place(self) -> Place | None:
        line = self.line
        return None if line is None else Place(line.file, line.number, line.function)

    @property
    def call(self) -> str:
        """As the user's line spells it, such as "time.sleep" or "with lock"."""
        source = self.line and self.line.source
        return source.call if source else ""

    @property
    def verb(self) -> str:
        """The last name of `call`."""
        return self.call.rpartition(".")[2]


_sites: weakref.WeakKeyDictionary[Stack, Site] = weakref.WeakKeyDictionary()


def site_of(stack: Stack) -> Site:
    if stack not in _sites:
        _sites[stack] = _find_site(stack)
    return _sites[stack]


def name_of(line: CodeLine) -> str:
    """Such as "Semaphore.acquire" or "asyncio.sleep"."""
    name = line.qualified_name.replace("<locals>.", "")
    if "." in line.qualified_name:
        return name
    return f"{line.module.partition('.')[0]}.{name}"


def rivals_of(site: Site) -> str:
    """The other lines that may have taken its time, such as "lines 4 and 7"."""
    source = site.line and site.line.source
    if not (source and source.rivals):
        return ""
    return f"{'line' if len(source.rivals) == 1 else 'lines'} {listed(source.rivals)}"


def _find_site(stack: Stack) -> Site:
    lines = stack.lines
    users = [index for index, line in enumerate(lines) if line.source is not None]
    if not users:
        return Site(lines[-1] if lines else None, False, lines, _ENDS.get(stack.end))
    site = Site(lines[users[-1]], True, lines[users[-1] + 1 :], None)
    if stack.end in OPERATORS:
        rivals = rivals_of(site)
        callee = OPERATORS[stack.end]
        return site._replace(callee=f"{callee}, or {rivals}" if rivals else callee)
    callee = _ENDS.get(stack.end) or _callee_among(site.below) or site.call
    if not callee and site.below:
        callee = name_of(site.below[0])
    return site._replace(callee=callee or None)


def _callee_among(below: tuple[CodeLine, ...]) -> str | None:
    """The first with a public name, in the library that was called."""
    if not below:
        return None
    package = below[0].module.partition(".")[0]
    for line in below:
        if line.module.partition(".")[0] != package:
            break
        is_hidden = line.function.startswith(("_", "<")) or "<locals>" in line.qualified_name
        if line.function in _TELLING or not is_hidden:
            return name_of(line)
    return None
