"""A process's windows, at the times that they would have if nobody had set the wall clock."""

from asyncmon._log.windows import WindowLine

_LATEST_NS = 2**63 - 1


class Timeline:
    """Follows one process's clock. `start_shift_ns` is the start event's `clock_shift_ns`."""

    def __init__(self, start_shift_ns: int | None = None) -> None:
        self._start_shift_ns = start_shift_ns or 0
        self.is_watched = bool(start_shift_ns)
        """Whether `steady` must also see the windows that have no `clock_shift_ns`."""
        self.was_set = False
        self._shift_ns = 0  # since the start
        self._shift_before_ns = 0  # until the clock was last set
        self._latest_ns = 0  # the steady time of the process's own latest window

    def steady(self, window: WindowLine) -> None:
        """Take the clock's shift out of the window's times."""
        self.is_watched = True
        if window.merged:
            shift = self._shift_of_merged(window)
        else:
            shift = (window.clock_shift_ns or 0) - self._start_shift_ns
            if shift != self._shift_ns:
                self._shift_before_ns = self._shift_ns
                self._shift_ns = shift
                self.was_set = True
            self._latest_ns = window.time_ns - shift
        if 0 < window.start_ns - shift <= window.time_ns - shift <= _LATEST_NS:
            window.start_ns -= shift
            window.time_ns -= shift

    def _shift_of_merged(self, window: WindowLine) -> int:
        """Guess the shift: it is logged a little late, so it may date from before the setting."""
        shifts = self._shift_ns, self._shift_before_ns
        return min(shifts, key=lambda shift: abs(window.time_ns - shift - self._latest_ns))
