"""All the windows that close together."""

from collections.abc import Sequence
from contextvars import Context
from typing import Self

import msgspec
from msgspec.structs import replace

from asyncmon._events.matching import Topic
from asyncmon._events.names import STAT_EVENT
from asyncmon._metrics.series.cell import Window
from asyncmon._metrics.series.stat_event import StatEvent, WindowSource


class WindowBatch(msgspec.Struct, frozen=True, eq=False):
    """Once it is published its windows never change. Events are made only on request."""

    windows: list[Window]
    wall_offset: int  # add it to a window's edge to get nanoseconds since the Unix epoch
    clock_shift_ns: int  # how much of that comes from setting the wall clock
    step: int | None
    lane: tuple[str, ...] | None  # the globs given to the `step()` that closed it, if one did
    rank: int | None
    origin: Context
    made: dict[int, StatEvent] = {}  # by index; handlers share them, and may have changed them

    def __len__(self) -> int:
        return len(self.windows)

    def topics(self) -> list[Topic]:
        return [(STAT_EVENT, window.info.name) for window in self.windows]

    def event(self, index: int) -> StatEvent:
        if (event := self.made.get(index)) is not None:
            return event
        window = self.windows[index]
        start_ns = min(window.start, window.end) + self.wall_offset
        end_ns = window.end + self.wall_offset
        by_step = self.lane is not None
        source = WindowSource(window.info, window.parts, by_step, window.steps, self.clock_shift_ns)
        event = StatEvent._of_window(source, start_ns, end_ns, self.step, self.origin)
        event.rank = self.rank
        return self.made.setdefault(index, event)

    def select(self, indexes: Sequence[int]) -> Self:
        return replace(self, windows=[self.windows[index] for index in indexes], made={})
