"""One thread that calls back at given moments: for windows, the watchdog, polls and time-outs.

Invariant: an alarm is called by whoever removes it from `_alarms`, so at most once. A callback
must be quick, and leaves the host's code to a `JobQueue`.
"""

import sys
from collections.abc import Callable

from asyncmon._runtime import clock, native, suspensions
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import start_thread

_NEVER = 2**100
_LONGEST_CALLS = 0.5  # seconds


class Alarm:
    __slots__ = ("callback", "is_real", "moment")

    def __init__(self, moment: int, callback: Callable[[], object], is_real: bool) -> None:
        self.moment = moment
        self.callback = callback
        self.is_real = is_real  # whether `moment` is by `clock.real_ns`, and not `clock.now_ns`

    def is_set(self) -> bool:
        return self in _alarms

    def cancel(self) -> None:
        _alarms.pop(self, None)


class _Timekeeper:
    """The scheduler's thread.

    Any number may be started at once, or none if Ctrl-C lands. The one with the lock serves.
    """

    def __init__(self) -> None:
        self._serving = native.Lock()
        self._calling = native.Lock()
        self._doorbell = native.Doorbell()
        self._sleeps_until = 0  # 0 while it has yet to look at the alarms, and so needs no ring
        self.id: int | None = None

    def wake_by(self, moment: int) -> None:
        if not self._serving.locked():
            start_thread("asyncmon-scheduler", self._serve)  # if it fails, the next alarm tries
        elif moment < self._sleeps_until:
            self._doorbell.ring()

    def await_calls_under_way(self) -> None:
        if not is_current_thread() and self._calling.acquire(timeout=_LONGEST_CALLS):
            self._calling.release()

    def _serve(self) -> None:
        if not self._serving.acquire(blocking=False):
            return
        self.id = native.get_ident()
        while True:
            with self._calling:
                self._make_due_calls()
            self._sleep_until_next_alarm()

    def _make_due_calls(self) -> None:
        for alarm in _due(clock.real_ns(), _on_real_time()):
            try:
                _call(alarm)
            except Exception:
                sys.excepthook(*sys.exc_info())  # a fault of ours must not stop all windows

    def _sleep_until_next_alarm(self) -> None:
        self._sleeps_until = _NEVER  # before the look, which may miss an alarm that is being set
        moment = min([alarm.moment for alarm in _on_real_time()], default=_NEVER)
        self._sleeps_until = moment
        seconds = max((moment - clock.real_ns()) / 1e9, 0)
        sleep = suspensions.Sleep(moment)
        self._doorbell.wait(min(seconds, clock.LONGEST_WAIT))
        sleep.remember()
        self._sleeps_until = 0


_alarms: dict[Alarm, bool] = {}
_timekeeper = _Timekeeper()
_is_stopped = False


def call_at(moment: int, callback: Callable[[], object]) -> Alarm:
    """Call back once `clock.now_ns()` reaches `moment`. After a clock's switch, ask again."""
    return _set(Alarm(moment, callback, is_real=False))


def call_later(seconds: float, callback: Callable[[], object]) -> Alarm:
    """Call back after this much real time, whatever a manual clock says."""
    return _set(Alarm(clock.real_ns() + round(seconds * 1e9), callback, is_real=True))


def is_current_thread() -> bool:
    return native.get_ident() == _timekeeper.id


def keeps_time() -> bool:
    """Whether its thread makes the calls of `call_at`. Those of `call_later` it always makes."""
    return not (_is_stopped or clock.is_manual())


def stop_keeping_time() -> None:
    """Make no more calls for `call_at`, so that no gauge's window closes behind the last flush."""
    global _is_stopped
    _is_stopped = True
    _timekeeper.await_calls_under_way()


def run_due() -> None:
    """Make the calls whose moment has come, on this thread. A manual clock does this."""
    while due := _due(clock.now_ns(), _on_the_clock()):
        for alarm in due:
            _call(alarm)


def _set(alarm: Alarm) -> Alarm:
    _alarms[alarm] = True
    if alarm.is_real or not clock.is_manual():
        _timekeeper.wake_by(alarm.moment)
    return alarm


def _on_real_time() -> list[Alarm]:
    """The alarms that the scheduler's thread rings."""
    alarms = list(_alarms)
    if keeps_time():
        return alarms
    return [alarm for alarm in alarms if alarm.is_real]


def _on_the_clock() -> list[Alarm]:
    """The alarms of `call_at`."""
    return [alarm for alarm in list(_alarms) if not alarm.is_real]


def _due(now: int, alarms: list[Alarm]) -> list[Alarm]:
    due = [alarm for alarm in alarms if alarm.moment <= now]
    return sorted(due, key=lambda alarm: alarm.moment)


def _call(alarm: Alarm) -> None:
    if _alarms.pop(alarm, False):
        alarm.callback()


def _drop_old_clocks_alarms(jump: int) -> None:
    for alarm in _on_the_clock():
        alarm.cancel()


def _reset_in_child() -> None:
    global _timekeeper, _is_stopped
    _alarms.clear()
    _timekeeper = _Timekeeper()
    _is_stopped = False


clock.on_jump.append(_drop_old_clocks_alarms)
after_fork(Layer.RUNTIME, _reset_in_child)
