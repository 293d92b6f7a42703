"""The operators that may have taken the time of a sample which has landed behind them.

Python can be interrupted only after a call into C, as it enters a function, and where a loop goes
round. So an operator that keeps the GIL is never seen at work. What is known is the stretch of code
that leads to the sample from the last such point, and the time was spent somewhere in that.
"""

import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from asyncmon._probes.sampling import bytecode, source

_NEAR = 600  # bytes of code, which are about ten lines
_UNCHECKED = {"append", "isinstance", "len", "type"}  # Python does not look for signals after these
_INSTANT = _UNCHECKED | {"abs", "monotonic", "perf_counter", "range", "thread_time", "time"}
_ADDITIONS = {0, 10, 13, 23}  # the arguments of BINARY_OP for +, -, += and -=
_SUBSCRIPT = 26  # and for [], from Python 3.14
# The likelier to take long, the lower.
_RANKS = {
    "CONTAINS_OP": 0,
    **dict.fromkeys(["BINARY_OP", "BINARY_SLICE", "BUILD_SLICE", "STORE_SLICE", "UNPACK_EX"], 1),
    **dict.fromkeys(["DICT_MERGE", "DICT_UPDATE", "LIST_EXTEND", "SET_UPDATE"], 1),
    **dict.fromkeys(["FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC", "DELETE_SUBSCR"], 2),
    **dict.fromkeys(["BINARY_SUBSCR", "COMPARE_OP", "STORE_SUBSCR"], 3),
    "FOR_ITER": 4,
}
_UNKNOWN_ENDING = 5  # of a function that is called by a variable


class Place(NamedTuple):
    code: CodeType
    offset: int
    module: str

    @property
    def instruction(self) -> str:
        return bytecode.instruction_at(self.code, self.offset)

    @property
    def line(self) -> int:
        return bytecode.line_at(self.code, self.offset)

    def at(self, offset: int) -> "Place":
        return Place(self.code, offset, self.module)


Suspect = tuple[Place, ...]
"""An operator. If it ends a function that has returned, the call of that comes first."""


def is_instant(place: Place, entered: str | None) -> bool:
    """Whether that instruction itself cannot have taken long.

    `entered` names a function that has just begun. C code may have called it, as `sorted` does.
    """
    if entered is not None:
        return entered in (_verb_at(place), "__call__", "__init__")
    return bytecode.is_check(place.instruction) or _verb_at(place) in _INSTANT


def suspects_before(place: Place) -> list[Suspect]:
    """The likeliest first: by its kind, and then the nearest."""
    suspects: list[Suspect] = []
    for earlier in _stretch_before(place):
        suspects.append((earlier,))
        for ending in _endings_of(earlier):
            suspects += [(earlier, inner) for inner in _stretch_before(ending)]
    operators = [suspect for suspect in suspects if _rank_of(suspect[-1]) is not None]
    return sorted(operators, key=lambda suspect: _rank_of(suspect[-1]) or 0)


def _stretch_before(place: Place) -> Iterator[Place]:
    """What may run on the way there with no look for signals, the nearest first.

    It includes the calls with which it may begin.
    """
    code = place.code
    end = bytecode.start_of(code, place.offset)
    leading_there = {end}
    offsets = [*bytecode.offsets_between(code, end - _NEAR, end), end]
    for following, offset in itertools.pairwise(reversed(offsets)):
        falls = following in leading_there and bytecode.goes_on(place.at(offset).instruction)
        reach = bytecode.reach_of(code, offset)
        if falls or (reach is not None and following + reach in leading_there):
            yield place.at(offset)
            if not _is_checked(place.at(offset)):
                leading_there.add(offset)


def _is_checked(place: Place) -> bool:
    if place.instruction == "PRECALL" or not bytecode.is_call(place.instruction):
        return bytecode.is_check(place.instruction)
    return _verb_at(place) not in _UNCHECKED


def _rank_of(place: Place) -> int | None:
    """None for what is no operator, or is sure to be quick."""
    name = place.instruction
    if name != "PRECALL" and _call_at(place) in (*place.code.co_varnames, *place.code.co_freevars):
        return _UNKNOWN_ENDING
    before = place.at(place.offset - 2)
    constant = _type_of_constant(before)
    kind = bytecode.argument_at(place.code, place.offset) if name == "BINARY_OP" else None
    if kind == _SUBSCRIPT:
        name = "BINARY_SLICE" if constant is slice else "BINARY_SUBSCR"
    if kind in _ADDITIONS and constant in (int, float):
        return None
    if name in ("BINARY_SUBSCR", "COMPARE_OP", "STORE_SUBSCR") and constant is not None:
        return None
    if name == "FOR_ITER" and _verb_at(_iterable_of(before)) == "range":
        return None
    return _RANKS.get(name)


def _type_of_constant(place: Place) -> type | None:
    """None unless it loads one."""
    if place.instruction == "LOAD_CONST":
        return type(place.code.co_consts[bytecode.argument_at(place.code, place.offset)])
    return int if place.instruction == "LOAD_SMALL_INT" else None


def _iterable_of(place: Place) -> Place:
    """From just before a loop's head, the instruction that gives what it goes over."""
    while place.instruction in ("EXTENDED_ARG", "GET_ITER"):
        place = place.at(bytecode.start_of(place.code, place.offset) - 2)
    return place


def _verb_at(place: Place) -> str:
    return _call_at(place).rpartition(".")[2]


def _call_at(place: Place) -> str:
    return source.call_at(place.code, place.offset) if bytecode.is_call(place.instruction) else ""


def _endings_of(call: Place) -> Iterator[Place]:
    """The returns of the function that it calls, if that is known by its name."""
    name = "" if call.instruction == "PRECALL" else _call_at(call)
    function = _function_named(name, sys.modules.get(call.module)) if name else None
    if function is None:
        return
    code = function.__code__
    size = len(code.co_code)
    for offset in bytecode.offsets_between(code, size - _NEAR, size):
        if bytecode.instruction_at(code, offset) in ("RETURN_CONST", "RETURN_VALUE"):
            yield Place(code, offset, str(function.__module__))


def _function_named(dotted: str, module: object) -> FunctionType | None:
    """It reads only the dicts of modules and classes, so that none of the program's code runs."""
    *owners, name = dotted.split(".")
    owner = module
    for part in owners:
        owner = _attributes(owner).get(part)
    # On an instance, it is taken for a method of the one class in this module that has such.
    holders = [owner] if _attributes(owner) else filter(_is_class, _attributes(module).values())
    found = {id(one): one for one in (_attributes(holder).get(name) for holder in holders)}
    functions = [one for one in found.values() if type(one) is FunctionType]
    return functions[0] if len(functions) == 1 else None


def _attributes(owner: object) -> dict[str, object]:
    return dict(vars(owner).copy()) if type(owner) is ModuleType or _is_class(owner) else {}


def _is_class(value: object) -> bool:
    return issubclass(type(value), type)
