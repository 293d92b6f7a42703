"""When a training's start-up ended. Its windows cannot say, as they open by the clock."""

from typing import Any

from asyncmon._metrics.series.samples import TimedBlock
from asyncmon._metrics.series.stat_names import is_training_step

_LONGEST_NS = 2**63  # a timer also takes any number by hand


class StartUp:
    """It ends as the first timed block begins. Times are readings of `clock.now_ns`."""

    def __init__(self, can_tell: bool = True) -> None:
        self._can_tell = can_tell
        self._first_block_ns: int | None = None
        self._is_training = False

    def note_block(self, timer: str, part: Any, window_start_ns: int, now_ns: int) -> None:
        """Of the first sample in one of a timer's windows."""
        seconds = part.seconds if type(part) is TimedBlock else part
        began_ns = window_start_ns  # for a sample that is on a device, or for many
        if type(seconds) is float and 0 <= seconds * 1e9 < _LONGEST_NS:
            began_ns = now_ns - round(seconds * 1e9)
        if self._first_block_ns is None or began_ns < self._first_block_ns:
            self._first_block_ns = began_ns
        self._is_training = self._is_training or is_training_step(timer)

    def seconds_from(self, start_ns: int) -> float | None:
        """None until a training's step has been timed, or if it cannot tell."""
        if self._first_block_ns is None or not (self._is_training and self._can_tell):
            return None
        return max(self._first_block_ns - start_ns, 0) / 1e9
