"""Which points to write for a series, so that TensorBoard shows all of its samples.

When TensorBoard reads a point, it drops that curve's points at the same step and at later ones.
So a point is written with all that its step has had, and then the later points are written again.
"""

from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.stat_event import StatEvent, WindowSource

Point = tuple[int, StatEvent]  # a step, and the window that is drawn there

_REMEMBERED = 32  # steps by which a window may be late


class Points:
    """The recent points of one series."""

    def __init__(self) -> None:
        self._recent: dict[int, StatEvent] = {}  # by step, rising
        self._before_steps: StatEvent | None = None  # all windows so far, while none has a step
        self._is_stepped = False  # whether a window has had a step
        self._next = 0  # where a window without a step goes

    def add(self, window: StatEvent) -> list[Point]:
        """The points to write, in order."""
        step = self._next if window.step is None else window.step
        if window.step is None and not self._is_stepped:
            self._before_steps = _merged(self._before_steps, window)
            self._next = step + 1
            return [(step, window)]
        points = []
        if self._before_steps is not None and step < self._next:  # it would hide some of them
            points.append((min(step, 0) - 1, self._before_steps))
        self._before_steps = None
        self._is_stepped = True
        points += self._insert(step, window)
        last_step, _ = points[-1]
        self._next = last_step + 1
        return points

    def _insert(self, step: int, window: StatEvent) -> list[Point]:
        """Remember the window. Returns its step's point, and the later ones."""
        recent = self._recent
        later: dict[int, StatEvent] = {}
        while recent and next(reversed(recent)) > step:
            later_step, later_window = recent.popitem()
            later[later_step] = later_window
        is_repeat = window._source.by_step and step in recent
        if later and (is_repeat or len(later) == _REMEMBERED):
            # The run has gone back to a checkpoint, and abandoned those steps.
            later.clear()
            recent.pop(step, None)
        whole_step = _merged(recent.get(step), window)
        points = [(step, whole_step), *reversed(later.items())]
        recent.update(points)
        if len(recent) > _REMEMBERED:
            del recent[next(iter(recent))]
        return points


def _merged(earlier: StatEvent | None, window: StatEvent) -> StatEvent:
    if earlier is None:
        return window
    info = SeriesInfo(
        window.stat,
        tuple(window.labels.items()),
        window.kind,
        window.unit,
        tuple(dict.fromkeys(earlier.aggregations + window.aggregations)),
        scalar=window._source.is_scalar,
    )
    source = WindowSource(info, [earlier._source.aggregate(), window._source.aggregate()])
    start_ns = min(earlier.start_ns, window.start_ns)
    end_ns = max(earlier.end_ns, window.end_ns)
    both = StatEvent._of_window(source, start_ns, end_ns, window.step)
    both.rank = window.rank
    both.merged = window.merged
    return both
