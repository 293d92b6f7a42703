"""The code that may have run since Python last looked for signals.

It looks only after a call into C, as it enters a function, and where a loop goes round. It does not
as it returns, so such a stretch may begin at the end of a function that is no longer on the stack.
Nor does it after a call that raises, so one may also begin in the body of a `try` or a `with`.
"""

import abc
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from asyncmon._probes.sampling import bytecode, source

_NEAR = 600  # bytes of code, which are about ten lines
_DEEPEST = 3  # returns in a row
_UNCHECKED = {"isinstance", "len", "type"}  # Python does not look after these, nor after `append`


class Place(NamedTuple):
    """An instruction."""

    code: CodeType
    offset: int
    module: str

    @property
    def instruction(self) -> str:
        return bytecode.instruction_at(self.code, self.offset)

    @property
    def argument(self) -> int:
        return bytecode.argument_at(self.code, self.offset)

    @property
    def line(self) -> int:
        return bytecode.line_at(self.code, self.offset)

    @property
    def call(self) -> str:
        """Such as "time.sleep". Empty if it is no call, or that of no name."""
        return source.call_at(self.code, self.offset) if bytecode.is_call(self.instruction) else ""

    @property
    def is_unchecked_call(self) -> bool:
        call = self.call
        return call in _UNCHECKED or call.endswith(".append")

    @property
    def looks(self) -> bool:
        """Whether Python looks for signals once it has run."""
        instruction = self.instruction
        if bytecode.is_call(instruction):
            return instruction != "PRECALL" and not self.is_unchecked_call
        return bytecode.is_check(instruction)

    @property
    def may_be_builtin_method(self) -> bool:
        owner, _, name = self.call.rpartition(".")
        return bool(owner) and any(name in vars(kind) for kind in (dict, list, set, str))

    def at(self, offset: int) -> "Place":
        return Place(self.code, offset, self.module)

    def previous(self) -> "Place":
        return self.at(bytecode.start_of(self.code, bytecode.start_of(self.code, self.offset) - 2))


Path = tuple[Place, ...]
"""An instruction, behind the calls that led to its function if that has returned."""


def paths_before(place: Place, depth: int = _DEEPEST) -> Iterator[Path]:
    """All of the stretch that ends there, the nearest first, with the calls that may begin it."""
    for earlier in _stretch_before(place):
        for ending in _endings_of(earlier) if depth else ():
            for inner in paths_before(ending, depth - 1):
                yield earlier, *inner
        yield (earlier,)


def raising_before(place: Place) -> list[Place]:
    """The calls whose exception would lead there with no look for signals, the last first."""
    code = place.code
    end = bytecode.start_of(code, place.offset)
    calls = []
    for first, last, handler in bytecode.guarded_ranges(code):
        is_near = first - _NEAR < end < last + _NEAR or abs(end - handler) < _NEAR
        if is_near and _leads_to(place.at(handler), end):
            body = map(place.at, bytecode.offsets_between(code, max(first, last - _NEAR), last))
            calls += [one for one in body if one.instruction != "PRECALL" and one.call]
    return calls[::-1]


def _leads_to(start: Place, end: int) -> bool:
    """With no look for signals on the way."""
    seen: set[int] = set()
    ahead = [start.offset]
    while ahead and len(seen) < _NEAR:
        place = start.at(ahead.pop())
        if place.offset == end:
            return True
        is_exit = place.instruction == "WITH_EXCEPT_START"  # which calls `__exit__`
        if place.offset not in seen and place.instruction and not (is_exit or place.looks):
            seen.add(place.offset)
            ahead += bytecode.successors_of(place.code, place.offset)
    return False


def _stretch_before(place: Place) -> Iterator[Place]:
    code = place.code
    end = bytecode.start_of(code, place.offset)
    leading_there = {end}
    offsets = [*bytecode.offsets_between(code, end - _NEAR, end), end]
    for following, offset in itertools.pairwise(reversed(offsets)):
        earlier = place.at(offset)
        falls = following in leading_there and bytecode.goes_on(earlier.instruction)
        reach = bytecode.reach_of(code, offset)
        if not falls and (reach is None or following + reach not in leading_there):
            continue
        makes_coroutine = place.at(following).instruction == "GET_AWAITABLE"
        if makes_coroutine or earlier.instruction == "PRECALL":
            leading_there.add(offset)
            continue
        yield earlier
        if not earlier.looks:
            leading_there.add(offset)


def _endings_of(place: Place) -> Iterator[Place]:
    """The returns of the function or the property that it calls, if that is known by its name."""
    name = place.call
    if place.instruction == "LOAD_ATTR":
        name = f"?.{bytecode.attribute_at(place.code, place.offset)}"
    found = _named(name, _module_of(place)) if name else None
    if place.instruction == "LOAD_ATTR":
        found = found.fget if type(found) is property else None
    if type(found) is not FunctionType:
        return
    code = found.__code__
    size = len(code.co_code)
    for offset in bytecode.offsets_between(code, size - _NEAR, size):
        if bytecode.instruction_at(code, offset) in ("RETURN_CONST", "RETURN_VALUE"):
            yield Place(code, offset, str(found.__module__))


def _module_of(place: Place) -> object:
    """None if this process has another of that name, as the code may be a subprocess's."""
    module = sys.modules.get(place.module)
    file = place.code.co_filename
    return module if _attributes(module).get("__file__", file) == file else None


def _named(dotted: str, module: object) -> object:
    """It reads only the dicts of modules and classes, so that none of the program's code runs."""
    *owners, name = dotted.split(".")
    owner = module
    for part in owners:
        owner = _attributes(owner).get(part)
    if _attributes(owner):
        return _attributes(owner).get(name)
    if owner is not None:  # a global's value
        return _attributes(type(owner)).get(name)
    # On any other instance, it is taken to be of the one class in this module with such a name.
    classes = filter(_is_class, _attributes(module).values())
    found = [vars(one)[name] for one in classes if name in vars(one)]
    return found[0] if len(found) == 1 else None


def _attributes(owner: object) -> dict[str, object]:
    return vars(owner).copy() if type(owner) is ModuleType or _is_class(owner) else {}


def _is_class(value: object) -> bool:
    return type(value) is type or type(value) is abc.ABCMeta
