"""Which points to write for a series, so that TensorBoard shows all of its samples.

When TensorBoard reads a point, it drops that curve's points at the same step and at later ones.
So a point is written with all that its step has had, and then the later points are written again.
"""

from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.stat_event import StatEvent, WindowSource

Point = tuple[int, StatEvent]  # a step, and the window that is drawn there

_REMEMBERED = 32  # steps by which a window may be late


class Points:
    def __init__(self) -> None:
        self._recent: dict[int, StatEvent] = {}  # by step, rising
        self._before_steps: StatEvent | None = None  # all windows so far, while none has a step
        self._is_stepped = False
        self._next = 0

    def add(self, window: StatEvent) -> list[Point]:
        """The points to write, in order."""
        step = window.step
        if step is None and not self._is_stepped:
            self._before_steps = _merged(self._before_steps, window)
            self._next += 1
            return [(self._next - 1, window)]
        step = self._next if step is None else step
        points = []
        if self._before_steps is not None and step < self._next:  # it would hide some of them
            points.append((min(step, 0) - 1, self._before_steps))
        self._before_steps, self._is_stepped = None, True
        points += self._insert(step, window)
        self._next = points[-1][0] + 1
        return points

    def _insert(self, step: int, window: StatEvent) -> list[Point]:
        recent = self._recent
        later: dict[int, StatEvent] = {}
        while recent and next(reversed(recent)) > step:
            later.update([recent.popitem()])
        is_repeat = window._source.by_step and step in recent
        if later and (is_repeat or len(later) == _REMEMBERED):
            # The run has gone back to a checkpoint, and abandoned those steps.
            later.clear()
            recent.pop(step, None)
        points = [(step, _merged(recent.get(step), window)), *reversed(later.items())]
        recent.update(points)
        if len(recent) > _REMEMBERED:
            del recent[next(iter(recent))]
        return points


def _merged(earlier: StatEvent | None, window: StatEvent) -> StatEvent:
    if earlier is None:
        return window
    labels, scalar = tuple(window.labels.items()), window._source.is_scalar
    aggregations = tuple(dict.fromkeys(earlier.aggregations + window.aggregations))
    info = SeriesInfo(window.stat, labels, window.kind, window.unit, aggregations, scalar=scalar)
    start, end = min(earlier.start_ns, window.start_ns), max(earlier.end_ns, window.end_ns)
    source = WindowSource(info, [earlier._source.aggregate(), window._source.aggregate()])
    both = StatEvent._of_window(source, start, end, window.step)
    both.rank, both.merged = window.rank, window.merged
    return both
