"""What a line of the user's code calls and lies within, which no frame tells of a call into C.

It goes by indentation and not by a parser, which would hold the GIL for a large file.
"""

import itertools
import linecache
import re
import zlib
from collections.abc import Iterator
from types import CodeType

from asyncmon._probes.sampling.bytecode import instruction_at, is_call
from asyncmon._probes.sampling.window import Maker, Source

_WITH = re.compile(r"\s*(?:async\s+)?with\s+([\w.]+)\s*(?:[:,]|as\b)")
_WHILE = re.compile(r"\s*while\b")
_READS_INPUT = re.compile(r"\s*for\s.+\sin\s+sys\.stdin\b")
_HEADER = re.compile(r"\s*(async|def|class|if|elif|else|for|while|with|try|except|finally|case)\b")
_DEF = re.compile(r"\s*(?:async\s+)?def\s+(\w+)")
_MAKES_TASK = r"\b(?:create_task|ensure_future|start_soon)\(\s*(?:[\w.]+\.)?{}\b"
_LAST_NAME = re.compile(r"[A-Za-z_][\w.]*$")
_FILLING = {"put", "put_nowait", "send", "send_nowait", "set", "set_result", "notify", "notify_all"}
_DRAINING = {"get", "get_nowait", "receive", "receive_nowait", "task_done", "__anext__"}
_LONGEST_NAME = 80
_FARTHEST = 300  # lines that are searched for the blocks around one
_LONGEST_CALL = 2000  # characters


def source_at(code: CodeType, offset: int, number: int) -> Source:
    """Of the instruction at that offset, which is on that line."""
    lines = linecache.getlines(code.co_filename)
    fills = not _FILLING.isdisjoint(code.co_names)
    drains = not _DRAINING.isdisjoint(code.co_names)
    if not 0 < number <= len(lines):
        return Source(fills=fills, drains=drains)
    text = lines[number - 1]
    within = ["while"] if _WHILE.match(text) else []
    for header in _headers(lines, number, code.co_firstlineno, _margin_of(code, lines)):
        if name := _block_name(header, code):
            within.append(name)
    call = call_at(code, offset)
    if not call and _WITH.match(text):
        call = _block_name(text, code)
    if not call and _READS_INPUT.match(text):
        call = "sys.stdin"
    digest = zlib.crc32(text.strip().encode(errors="replace")) % 2**16
    return Source(digest, call, tuple(within), fills, drains)


def maker_of(file: str, coroutine: str) -> Maker | None:
    """The one line of a coroutine's own file that makes a task of it, if there is just one."""
    lines = linecache.getlines(file)
    pattern = re.compile(_MAKES_TASK.format(re.escape(coroutine)))
    numbers = [number for number, text in enumerate(lines, 1) if pattern.search(text)]
    if len(numbers) != 1:
        return None
    definitions = filter(None, map(_DEF.match, _headers(lines, numbers[0], 1, -1)))
    function = next((definition[1] for definition in definitions), "<module>")
    return Maker(coroutine, file, numbers[0], function)


def _headers(lines: list[str], number: int, first: int, margin: int) -> Iterator[str]:
    """The lines that open the blocks around one, innermost first."""
    depth = _indentation(lines[number - 1])
    for text in reversed(lines[max(first - 1, number - _FARTHEST, 0) : number - 1]):
        if _HEADER.match(text) and margin < _indentation(text) < depth:
            depth = _indentation(text)
            yield text


def _margin_of(code: CodeType, lines: list[str]) -> int:
    """Within a function, a line that is indented no further than it lies in a string."""
    if code.co_name == "<module>" or code.co_firstlineno > len(lines):
        return -1
    return _indentation(lines[code.co_firstlineno - 1])


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())


def _block_name(header: str, code: CodeType) -> str:
    if (entered := _WITH.match(header)) and _is_name_in(code, entered[1]):
        return f"with {entered[1][:_LONGEST_NAME]}"
    return "while" if _WHILE.match(header) else ""


def call_at(code: CodeType, offset: int) -> str:
    """What that instruction calls or awaits, as its line spells it, such as "time.sleep"."""
    lines = linecache.getlines(code.co_filename)
    if not 0 <= offset < len(code.co_code):
        return ""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    if first is None or last is None or end is None or last > len(lines):
        return ""
    is_await = lines[first - 1].encode(errors="replace")[start:].startswith(b"await ")
    if not (is_await or is_call(instruction_at(code, offset))):
        return ""
    ending = lines[last - 1].encode(errors="replace")[:end].decode(errors="replace")
    text = "".join(lines[first - 1 : last - 1]) + ending
    found = _LAST_NAME.search(_without_arguments(text[-_LONGEST_CALL:])[-_LONGEST_NAME:])
    if found is None:
        return ""
    return found[0] if _is_name_in(code, found[0]) else ""


def _is_name_in(code: CodeType, dotted: str) -> bool:
    """A string's text can look like code, and must not be quoted."""
    known = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    return known.issuperset(dotted.split("."))


def _without_arguments(call: str) -> str:
    depth = 0
    for index in reversed(range(len(call))):
        depth += (call[index] == ")") - (call[index] == "(")
        if depth <= 0:
            return call[:index] if call[index] == "(" else ""
    return ""
