"""The operators that may have taken the time of a sample which has landed behind them.

One that keeps the GIL is never seen at work. The time was spent somewhere in the stretch of code
that leads to the sample, and which part is likeliest to be slow can only be judged by its looks.
"""

import enum
import itertools

from asyncmon._probes.sampling import bytecode
from asyncmon._probes.sampling.stretches import Path, Place, paths_before, raising_before


class _Odds(enum.IntEnum):
    """That an instruction takes long."""

    NONE = 0
    CALL = 1  # it may end in anything, and frees its variables
    LOOP = 2  # over an iterator in C, or a call that may have raised
    LOW = 3
    FAIR = 4
    HIGH = 5  # it goes through a whole collection


_ODDS = {
    **dict.fromkeys(["BINARY_SLICE", "BUILD_SLICE", "STORE_SLICE", "CONTAINS_OP"], _Odds.HIGH),
    **dict.fromkeys(["DICT_MERGE", "DICT_UPDATE", "LIST_EXTEND", "SET_UPDATE"], _Odds.HIGH),
    **dict.fromkeys(["BINARY_OP", "DELETE_SUBSCR", "UNPACK_EX"], _Odds.FAIR),
    **dict.fromkeys(["FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC"], _Odds.LOW),
    **dict.fromkeys(["BINARY_SUBSCR", "COMPARE_OP", "STORE_SUBSCR"], _Odds.LOW),
    "FOR_ITER": _Odds.LOOP,
}
_DISPLAYS = ("BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_TUPLE")
_ADDITIONS = {0, 10, 13, 23}  # the arguments of BINARY_OP for +, -, += and -=
_SUBSCRIPT = 26  # and for [], from Python 3.14
_CLOCKS = ("monotonic", "perf_counter", "process_time", "thread_time", "time")
_INSTANT = {"range", *_CLOCKS, *(f"time.{clock}" for clock in _CLOCKS)}
_MOST_PATHS = 400


def is_instant(place: Place, entered: str | None) -> bool:
    """Whether that instruction itself cannot have taken long.

    `entered` names a function that has just begun. C code may have called it, as `sorted` does.
    """
    if entered is None:
        is_instant_call = place.is_unchecked_call or place.call in _INSTANT
        return is_instant_call or bytecode.is_check(place.instruction)
    if bytecode.is_call(place.instruction):
        return entered in (place.call.rpartition(".")[2], "__call__", "__init__")
    return place.instruction != "FOR_ITER"


def suspects_before(place: Place, failed_calls: list[Path]) -> list[Path]:
    """The likeliest first, and of equals the nearest."""
    paths = itertools.islice(paths_before(place), _MOST_PATHS)
    odds = {path: _odds_of(path[-1]) for path in paths}
    odds |= dict.fromkeys(failed_calls, _Odds.LOOP)
    return sorted(filter(odds.__getitem__, odds), key=odds.__getitem__, reverse=True)


def failed_calls_before(place: Place) -> list[Path]:
    """Those that may have taken the time and then raised, as `list.remove` does."""
    return [(call,) for call in raising_before(place) if not is_instant(call, None)]


def is_operator(suspect: Path) -> bool:
    """Or else it is a call, of which only the end is in question."""
    return not bytecode.is_call(suspect[-1].instruction)


def _odds_of(place: Place) -> _Odds:
    name = place.instruction
    if bytecode.is_call(name):
        return _Odds.NONE if is_instant(place, None) else _Odds.CALL
    if name == "FOR_ITER" and _iterable_of(place).call == "range":
        return _Odds.NONE
    operand = place.previous()
    constant = _type_of_constant(operand)
    if name == "BINARY_OP" and place.argument == _SUBSCRIPT:
        name = "BINARY_SLICE" if constant is slice else "BINARY_SUBSCR"
    if name == "BINARY_OP":
        if operand.instruction in _DISPLAYS or operand.previous().instruction in _DISPLAYS:
            return _Odds.HIGH
        if constant in (int, float):
            return _Odds.NONE if place.argument in _ADDITIONS else _Odds.LOW
    if name in ("BINARY_SUBSCR", "COMPARE_OP", "STORE_SUBSCR", "CONTAINS_OP") and constant:
        return _Odds.NONE
    return _ODDS.get(name, _Odds.NONE)


def _type_of_constant(place: Place) -> type | None:
    """None unless it loads one."""
    if place.instruction == "LOAD_CONST":
        return type(place.code.co_consts[place.argument])
    return int if place.instruction == "LOAD_SMALL_INT" else None


def _iterable_of(loop: Place) -> Place:
    """The instruction that gives what it goes over."""
    place = loop.previous()
    while place.instruction in ("EXTENDED_ARG", "GET_ITER"):
        place = place.previous()
    return place
