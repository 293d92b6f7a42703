"""What a guard finds, and how a failure shows it."""

from typing import NamedTuple

from asyncmon._text.values import counted

BLOCK = "block"
RUNNING_TASK = "a task is still running"
_SHOWN = 10  # places


class Fault(NamedTuple):
    """All that went wrong in one way at one line."""

    kind: str  # `BLOCK`, or a leak in words, such as `RUNNING_TASK`
    file: str | None
    line: int | None
    text: str  # the whole story, with its stack
    seconds: float = 0.0  # of the longest block
    function: str = ""  # the one of a block's line, as `asyncmon_allow_blocking` takes it
    callee: str = ""  # the innermost one under that, if any


def describe_faults(faults: list[Fault]) -> str:
    paragraphs = [fault.text for fault in faults[:_SHOWN]]
    if len(faults) > _SHOWN:
        paragraphs.append(
            f"The guard found faults at {counted(len(faults) - _SHOWN, 'more line')}."
        )
    return "\n\n".join(paragraphs)
