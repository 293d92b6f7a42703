"""Single instructions of a code object, by their offsets. `dis` is too slow for a large one."""

import dis
import sys
from types import CodeType

_OPERATORS = ("BINARY_", "COMPARE_OP", "CONTAINS_OP", "STORE_SUBSCR", "STORE_SLICE", "UNARY_")
_ENDS = ("JUMP_BACKWARD", "JUMP_FORWARD", "RAISE_VARARGS", "RERAISE", "RETURN_")
_UNCHECKED_JUMP = "JUMP_BACKWARD_NO_INTERRUPT"
_parse_exception_table = vars(dis)["_parse_exception_table"]  # `Bytecode` would read all lines too
_CACHE = dis.opmap["CACHE"]
_FORWARD_JUMPS = {number for number in dis.hasjrel if "BACKWARD" not in dis.opname[number]}


def line_at(code: CodeType, offset: int) -> int:
    numbers = (number for start, end, number in code.co_lines() if start <= offset < end)
    return next(numbers, None) or code.co_firstlineno


def start_of(code: CodeType, offset: int) -> int:
    """A frame that calls may point into the cache behind its instruction."""
    while 0 < offset < len(code.co_code) and code.co_code[offset] == _CACHE:
        offset -= 2
    return max(offset, 0)


def instruction_at(code: CodeType, offset: int) -> str:
    """Its name. Cython's frames have none."""
    start = start_of(code, offset)
    return dis.opname[code.co_code[start]] if start < len(code.co_code) else ""


def argument_at(code: CodeType, offset: int) -> int:
    is_extended = offset > 0 and code.co_code[offset - 2] == dis.EXTENDED_ARG
    high = argument_at(code, offset - 2) if is_extended else 0
    return high << 8 | code.co_code[offset + 1]


def attribute_at(code: CodeType, offset: int) -> str:
    """The name that a LOAD_ATTR loads."""
    return code.co_names[argument_at(code, offset) >> (sys.version_info >= (3, 12))]


def offsets_between(code: CodeType, start: int, end: int) -> list[int]:
    bytecode = code.co_code
    offsets = range(max(start, 0), min(end, len(bytecode)), 2)
    return [offset for offset in offsets if bytecode[offset] != _CACHE]


def goes_on(instruction: str) -> bool:
    """Whether the next one may run after it."""
    return not instruction.startswith(_ENDS)


def reach_of(code: CodeType, offset: int) -> int | None:
    """For a forward jump, how far beyond the next instruction it leads."""
    return 2 * argument_at(code, offset) if code.co_code[offset] in _FORWARD_JUMPS else None


def successors_of(code: CodeType, offset: int) -> list[int]:
    """The instructions that may run next, unless it raises."""
    following = offset + 2
    while following < len(code.co_code) and code.co_code[following] == _CACHE:
        following += 2
    instruction = instruction_at(code, offset)
    successors = [following] if goes_on(instruction) else []
    if (reach := reach_of(code, offset)) is not None:
        successors.append(following + reach)
    if instruction == _UNCHECKED_JUMP:
        successors.append(following - 2 * argument_at(code, offset))
    return successors


def guarded_ranges(code: CodeType) -> list[tuple[int, int, int]]:
    """The start and the end of each range whose exceptions are handled, and its handler's start."""
    return [entry[:3] for entry in _parse_exception_table(code)]


def is_call(instruction: str) -> bool:
    return "CALL" in instruction and "INTRINSIC" not in instruction


def is_operator(instruction: str) -> bool:
    return instruction.startswith(_OPERATORS)


def is_check(instruction: str) -> bool:
    """Whether Python looks for signals there, and hands over the GIL, with no call to wait for."""
    return instruction == "RESUME" or ("BACKWARD" in instruction and instruction != _UNCHECKED_JUMP)
