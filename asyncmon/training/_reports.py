"""What a rank tells rank 0: one line of JSON for each step, and for time windows as they close."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from asyncmon._events.event import Event
from asyncmon._events.matching import STEP_EVENT, Patterns
from asyncmon._metrics.aggregation import Aggregation, Aggregations
from asyncmon._metrics.labels import label_key
from asyncmon._metrics.registry import Registry
from asyncmon._metrics.series_info import Key
from asyncmon._metrics.stat_event import StatEvent, closed_by_step
from asyncmon._metrics.summary import Summary
from asyncmon._runtime.checks import brief, check_name

_FORMAT = 1
_FALLBACK_LENGTH = 10 * 10**9  # for a "step" window that something other than `step()` closed

Lane = tuple[str, ...]  # the globs that `step()` was given
# A step's place in its lane: how often the numbers have started over, the number, and how often
# it has been repeated. So it only ever grows, and it is the same on ranks that step alike.
Position = tuple[int, int, int]


class Window(NamedTuple):
    key: Key
    unit: str | None
    aggregations: Aggregations
    span_ns: int
    length_ns: int  # of the stat's time windows
    summary: Summary


class Step(NamedTuple):
    lane: Lane
    position: Position
    time_ns: int


class Report(NamedTuple):
    """With neither a step nor windows, it only says that its rank is alive."""

    step: Step | None
    windows: list[Window]


def encode(report: Report) -> bytes:
    windows = [
        [name, dict(labels), unit, list(map(int, aggregations)), span, length, summary.to_dict()]
        for (name, labels), unit, aggregations, span, length, summary in report.windows
    ]
    fields = {"version": _FORMAT, "step": report.step, "windows": windows}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode(line: bytes) -> Report:
    """Raises `ValueError` for anything that `encode` cannot have written."""
    try:
        fields = json.loads(line)
        if fields["version"] != _FORMAT:
            raise ValueError(f"it has version {brief(fields['version'])}; run one asyncmon version")
        return Report(_step(fields["step"]), list(map(_window, fields["windows"])))
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{brief(line[:100])} is no report: {error}") from None


def _step(raw: Any) -> Step | None:
    match raw:
        case None:
            return None
        case [list(lane), [int(restarts), int(number), int(repeats)], int(time_ns)]:
            return Step(tuple(map(check_name, lane)), (restarts, number, repeats), time_ns)
    raise ValueError("its step is malformed")


def _window(raw: Any) -> Window:
    match raw:
        case [name, labels, str() | None as unit, list(chosen), int(span), int(length), summary]:
            if span >= 0 and length > 0:
                key = check_name(name), label_key(labels) if labels else ()
                aggregations = _aggregations(*chosen)
                return Window(key, unit, aggregations, span, length, Summary.from_dict(summary))
    raise ValueError("a window is malformed")


@functools.lru_cache(maxsize=256)
def _aggregations(*values: int) -> Aggregations:
    return tuple(map(Aggregation, values))


class Reporter:
    """Turns one rank's events, in the order in which they were logged, into reports."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._positions: dict[Lane, Position] = {}
        self._stepped: list[StatEvent] = []  # their step's own event has yet to come

    def reports(self, events: Iterable[Event]) -> Iterator[Report]:
        timed: list[StatEvent] = []
        for event in events:
            if isinstance(event, StatEvent):
                (self._stepped if closed_by_step(event) else timed).append(event)
            elif event.name == STEP_EVENT:
                yield self._end_step(event)
        if timed:
            windows = self._registry.windows
            lengths = {cell.info.name: windows.length_of(cell.info) for cell in windows.cells}
            yield Report(None, [_window_of(each, lengths.get(each.stat)) for each in timed])

    def _end_step(self, event: Event) -> Report:
        number, lane = event.data["step"], tuple(sorted(event.data["match"] or ["*"]))
        restarts, last, repeats = self._positions.get(lane, (0, number, -1))
        position = restarts + (number < last), number, repeats + 1 if number == last else 0
        self._positions[lane] = position
        # Two threads may end steps at once, and then their windows are interleaved.
        patterns, ours, others = Patterns(lane), [], []
        for each in self._stepped:
            if each.step == number and patterns.matches(each.stat):
                ours.append(_window_of(each, None))
            else:
                others.append(each)
        self._stepped = others
        return Report(Step(lane, position, event.time_ns), ours)


def _window_of(event: StatEvent, length: object) -> Window:
    return Window(
        (event.stat, tuple(event.labels.items())),
        event.unit,
        event.aggregations,
        max(event.end_ns - event.start_ns, 0),
        length if isinstance(length, int) else _FALLBACK_LENGTH,
        event.summary,
    )
