"""Which frames are the library's own."""

from types import FrameType, TracebackType


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_our_module(name: str) -> bool:
    return name.partition(".")[0] == "asyncmon"


def is_our_frame(frame: FrameType) -> bool:
    return is_our_module(module_of(frame))


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and is_our_frame(traceback.tb_frame):
        traceback = traceback.tb_next
    return traceback
