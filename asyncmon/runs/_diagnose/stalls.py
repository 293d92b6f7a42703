"""A stall or a blocked loop, in words."""

from asyncmon._text.values import counted, duration, file_and_line
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._read.incidents import Stall


def stall_finding(stall: Stall) -> Finding:
    rank = stall.latest["rank"]
    times = "once" if stall.count == 1 else counted(stall.count, "time")
    evidence = f"{times}, {_length(stall)},{_place(stall)}.{_fate(stall)}"
    if stall.timer is None:
        message = (
            f"The event loop was blocked {evidence} No task runs meanwhile: move that call to a "
            "thread, as with asyncio.to_thread."
        )
        return Finding("loop_blocked", message, None, rank, stall.file, stall.line)
    message = (
        f"{stall.timer} stalled {evidence} See in the stall's stack what it waited for, and give "
        "that a time-out."
    )
    return Finding("stall", message, stall.timer, rank, stall.file, stall.line)


def _length(stall: Stall) -> str:
    longest = duration(stall.longest)
    if stall.unended:
        return f"for over {longest}"
    if stall.count > 1:
        return f"for up to {longest}"
    return f"for {longest}"


def _place(stall: Stall) -> str:
    rank = stall.latest["rank"]
    step = stall.latest["step"]
    place = ""
    if stall.file:
        place += f" at {file_and_line(stall.file, stall.line)}"
    if rank is not None:
        place += f" on rank {rank}"
    if step is not None:
        when = "the last time after" if stall.count > 1 else "after"
        place += f", {when} step {step:,}"
    return place or " somewhere"


def _fate(stall: Stall) -> str:
    if not stall.unended:
        return ""
    if stall.count == 1:
        return " It never ended."
    return f" {stall.unended:,} never ended."
