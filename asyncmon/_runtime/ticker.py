"""One thread that tells objects when a moment they asked for has come."""

import threading
from typing import Protocol

from asyncmon._runtime import clock
from asyncmon._runtime.beacon import Beacon
from asyncmon._runtime.complaints import complain
from asyncmon._runtime.gate import Gate
from asyncmon._runtime.lifecycle import Roster


class Sleeper(Protocol):
    def _tick(self, by_caller: bool) -> None:
        """Called inside the gate, perhaps early or twice. It must be quick."""


class Ticker:
    """Sleepers are held weakly and grouped by moment; aligned windows share theirs."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.reset()

    def reset(self) -> None:
        """Forget every sleeper and the thread, in a forked child."""
        self._due: dict[int, Roster[Sleeper]] = {}
        self._changed = Beacon()
        self._started = False

    def wake_at(self, moment: int, sleeper: Sleeper) -> None:
        """Call this inside the gate."""
        if moment not in self._due:
            self._due[moment] = Roster()
            self._gate.afterwards(self._changed.notify)
        self._due[moment].add(sleeper)
        if not self._started:
            self._started = True
            self._gate.afterwards(self._start)

    def run_due(self, by_caller: bool) -> None:
        """Tick all whose moment has come. A manual clock calls this in the thread's place."""
        while (moment := self.next_moment()) is not None and moment <= clock.now_ns():
            for sleeper in self._gate.read(lambda: list(self._due.pop(moment, ()))):
                self._gate.run(sleeper._tick, by_caller)

    def next_moment(self) -> int | None:
        return min(list(self._due), default=None)

    def clock_changed(self) -> None:
        """Drop moments that belong to the previous clock. Their sleepers must ask again."""
        self._gate.run(self._due.clear)
        self._changed.notify()

    def _start(self) -> None:
        try:
            threading.Thread(target=self._serve, name="asyncmon-ticker", daemon=True).start()
        except RuntimeError:  # at exit, or out of threads; the next sleeper tries again
            self._started = False

    def _real_moment(self) -> int | None:
        return self.next_moment() if clock.now_ns is clock.real_ns else None

    def _serve(self) -> None:
        while True:
            try:
                self._sleep_and_tick()
            except Exception as error:
                complain("closing a window failed", error)

    def _sleep_and_tick(self) -> None:
        moment = self._real_moment()
        timeout = None if moment is None else (moment - clock.real_ns()) / 1e9
        if not self._changed.wait(lambda: self._real_moment() != moment, timeout):
            self.run_due(by_caller=False)
