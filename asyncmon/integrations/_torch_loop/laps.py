"""The training thread's time, cut into laps that follow each other with no gap.

What a lap belongs to is often known only later, so none is recorded as it ends. A timer runs
beside each all the same, for the watchdog to watch and for the script's own timers to nest in.
"""

import contextvars
import functools
import math

import msgspec
import torch

from asyncmon._bus import core_of, default_bus
from asyncmon._events.names import TRAINING_STALLED
from asyncmon._metrics.series.samples import MAX_LOOSE, OnDevice, Part, Path, TimedBlock, fold
from asyncmon._metrics.series.unread import Readout, Unread
from asyncmon._metrics.timers.timer import Timer
from asyncmon._probes.alerts import Alert
from asyncmon._runtime import clock
from asyncmon._runtime.structs import with_plain_stores
from asyncmon._torch.samples import HeldInterval, HeldSum, Intervals
from asyncmon._torch.streams import Mark, is_timeable, try_mark
from asyncmon._tracking import session
from asyncmon.integrations._step_log import FORWARD, STEP, StepLog, add_sizes
from asyncmon.integrations._torch_loop.nesting import Nesting

_BRIEF = 0.001  # seconds; after so short a call of a module, the next gets no timer
_RENEW_AFTER_NS = 10**9  # the timer around such calls, or it would be taken for a stall
_MOST_ON_DEVICE = 2000  # laps between two updates; each holds an event, so more are the host's

_core = core_of(None)


@with_plain_stores
class Time(msgspec.Struct, gc=False):
    """The sum of some laps."""

    seconds: float = 0.0  # of those that were timed on the host
    intervals: list[HeldInterval] = []  # of the others
    in_scripts_timers: float = 0.0

    def add(self, other: "Time") -> None:
        self.seconds += other.seconds
        self.intervals += other.intervals
        self.in_scripts_timers += other.in_scripts_timers


@with_plain_stores
class Lap(Time):
    path: Path | None = None
    error: str | None = None
    around: Path | None = None


NO_TIME = Time()  # never added to


def sample_of(own: Time, parts: Time, path: Path | None, error: str | None = None) -> Part:
    """One timed block, whose self time is `own`, less the script's timers in that."""
    if own.intervals or parts.intervals:
        on_device = Unread(HeldSum(own.intervals + parts.intervals))
        return OnDevice(on_device, functools.partial(_once_read, own, parts, path, error))
    self_time = own.seconds
    if own.in_scripts_timers:
        self_time = max(self_time - own.in_scripts_timers, 0.0)
    return TimedBlock(own.seconds + parts.seconds, path, self_time, error)


def _once_read(own: Time, parts: Time, path: Path | None, error: str | None, read: Readout) -> Part:
    if not (isinstance(read, float) and math.isfinite(read)):  # the device has failed
        return TimedBlock(math.nan, error=error)
    own_seconds = own.seconds + sum(interval.read() for interval in own.intervals)
    self_time = max(own_seconds - own.in_scripts_timers, 0.0)
    return TimedBlock(read + own.seconds + parts.seconds, path, self_time, error)


@with_plain_stores
class Stretch(msgspec.Struct, eq=False, gc=False):
    """Laps that belong together, with the batches and the objectives that came in them."""

    between_calls: Time = msgspec.field(default_factory=Time)
    in_calls: Time = msgspec.field(default_factory=Time)
    calls: dict[str, list[Part]] = {}  # a sample for each, by phase
    sizes: dict[str, int] = {}  # what its batches add to each counter
    objectives: list[float | torch.Tensor] = []
    dataset: int | None = None  # the id of its first batch's
    around: Path | None = None  # the script's timers around the step, at its latest call
    is_empty: bool = True
    _fold_at: int = MAX_LOOSE

    def add(self, lap: Lap, phase: str | None = None) -> None:
        self.is_empty = False
        if phase is None:
            self.between_calls.add(lap)
            return
        self.in_calls.add(lap)
        self.around = lap.around
        self._add_samples(phase, [sample_of(lap, NO_TIME, lap.path, lap.error)])

    def absorb(self, later: "Stretch") -> None:
        """It takes over what `later` holds, so drop that."""
        self.is_empty &= later.is_empty
        self.between_calls.add(later.between_calls)
        self.in_calls.add(later.in_calls)
        for phase, samples in later.calls.items():
            self._add_samples(phase, samples)
        add_sizes(self.sizes, later.sizes)
        self.objectives += later.objectives
        self.dataset = self.dataset or later.dataset
        if later.around is not None:
            self.around = later.around

    def leave_step(self) -> None:
        """Its calls came before the script's own timer of the step began."""
        for samples in self.calls.values():
            for sample in samples:
                if isinstance(sample, TimedBlock) and sample.path is not None:
                    sample.path = tuple(name for name in sample.path if name != STEP)

    def _add_samples(self, phase: str, samples: list[Part]) -> None:
        held = self.calls.setdefault(phase, samples)
        if held is samples:
            return
        held += samples
        if len(held) >= self._fold_at:
            held[:] = fold(held)
            self._fold_at = len(held) + MAX_LOOSE  # those that are on a device stay


def path_for(name: str, around: Path | None) -> Path | None:
    """That of a step or a pause. None unless timers nest."""
    return None if around is None else (*around, name)


class Stopwatch:
    """From its first `switch` on, one lap is always running."""

    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._began_ns: int | None = None
        self._mark: Mark | None = None  # of that moment, on the device
        self._timer: Timer | None = None
        self._timer_ends_ns = 0  # until when the running timer may go on through brief calls
        self._nests = False  # the running timer
        self._brief_path: Path | None = None  # that of a module's last call, if that was brief
        self._is_in_brief_call = False
        self._has_met_scripts_timer = False
        self._on_device = 0  # laps since the last update
        self.name: str | None = None
        """That of the running lap's timer. None if the script has a timer of that name."""
        self.nesting = Nesting()
        self.around: Path | None = None
        """The script's timers that lie around the step just now. None unless timers nest."""
        self.device: torch.device | None = None
        self.stalls: list[int] = []
        """The ids of the watchdog's reports on the laps between calls, since the last update."""

    def use_device(self, device: torch.device) -> None:
        """Time the work on this device, unless that would wait for it, as on MPS."""
        self.device = device if is_timeable(device) else None

    def note_update(self) -> None:
        self._on_device = 0
        if self.stalls:
            self.confirm_stalls()
        self.nesting.note_update()

    def confirm_stalls(self) -> None:
        """Those laps have turned out to lie in a step, and not before the loop or after it."""
        if self.stalls and (present := session.current()) is not None:
            present.add_to_log(_core.own_event(TRAINING_STALLED, {"ids": self.stalls}))
        self.stalls = []

    def age(self) -> float:
        """The running lap's seconds so far, on the host."""
        return 0.0 if self._began_ns is None else (clock.now_ns() - self._began_ns) / 1e9

    def switch(self, name: str, nests: bool = True, error: BaseException | None = None) -> Lap:
        """End the running lap and begin one. The script's timers lie inside it if it `nests`."""
        if name == FORWARD and self._can_do_without_timer():
            self._is_in_brief_call = True
            return self._take_lap()
        if self._is_in_brief_call and (name, nests, error) == (STEP, self._nests, None):
            self._is_in_brief_call = False
            lap = self._take_lap()
            lap.path = self._brief_path
            if lap.seconds >= _BRIEF:
                self._brief_path = None
            return lap
        lap = self.stop(error)
        if name in self._log.programs_names:
            return lap
        self.name = name
        self._log.declare(name)
        timer = default_bus.timer(name)
        self._timer = timer
        self._nests = nests
        if name == STEP:
            _core.steps.open_ended = timer
            self._timer_ends_ns = clock.now_ns() + _RENEW_AFTER_NS
        if nests:
            timer.__enter__()
        else:
            contextvars.Context().run(timer.__enter__)
        block = timer._block
        if block is not None and block.path is not None:
            if STEP in self._log.programs_names:
                self.around = block.path[:-1]
            else:
                self.around = self.nesting.place(block, name, nests)
        return lap

    def stop(self, error: BaseException | None = None) -> Lap:
        """End the running lap. The next counts from here."""
        lap = self._take_lap()
        timer = self._timer
        if timer is None:
            return lap
        if self.name == STEP and (stall := Alert.id_of(timer)) is not None:
            self.stalls.append(stall)
        was_forward = self.name == FORWARD
        self._timer = None
        self.name = None
        timed = timer._end_unrecorded(error)
        if timed is not None:
            lap.path = timed.path
            lap.error = timed.error
            if timed.path is not None and timed.self_time < timed.seconds:
                lap.in_scripts_timers = timed.seconds - timed.self_time
                self._has_met_scripts_timer = True
            if was_forward:
                self._brief_path = timed.path if timed.seconds < _BRIEF else None
        if self._is_in_brief_call:
            self._is_in_brief_call = False
            lap.path = self._brief_path
        return lap

    def _can_do_without_timer(self) -> bool:
        """A rollout makes millions of tiny calls, which two timers would make much longer."""
        is_between_calls = self.name == STEP and not self._is_in_brief_call
        is_wanted = self._brief_path is None or self._has_met_scripts_timer
        return is_between_calls and not is_wanted and clock.now_ns() < self._timer_ends_ns

    def _take_lap(self) -> Lap:
        began_ns = self._began_ns
        now_ns = clock.now_ns()
        self._began_ns = now_ns
        lap = Lap()
        lap.around = self.around
        if began_ns is not None and now_ns > began_ns:
            lap.seconds = (now_ns - began_ns) / 1e9
        if self.device is not None or self._mark is not None:
            self._time_on_device(lap)
        if began_ns is None:
            self._log.begin()
        return lap

    def _time_on_device(self, lap: Lap) -> None:
        start = self._mark
        self._mark = None
        if self.device is not None and self._on_device < _MOST_ON_DEVICE:
            self._on_device += 1
            self._mark = try_mark(self.device, timed=True)
        if start is not None and self._mark is not None and start.device == self._mark.device:
            lap.seconds = 0.0
            lap.intervals = [HeldInterval(start, self._mark, Intervals())]
