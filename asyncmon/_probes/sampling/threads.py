"""A look at all the program's threads, from one of ours."""

import os
import threading
from collections.abc import Iterator
from types import FrameType

from asyncmon._probes import stacks
from asyncmon._probes.running_loops import innermost_driver, running_task
from asyncmon._probes.sampling import kernel
from asyncmon._probes.sampling.accounts import Account, Spent, Spot
from asyncmon._probes.sampling.interrupts import interrupts
from asyncmon._probes.sampling.loops import follow_loop
from asyncmon._probes.sampling.main_thread import LONGEST_TICK_NS, MainThread
from asyncmon._probes.sampling.pace import Pace
from asyncmon._probes.sampling.sightings import BUSY, Look, sighting_of
from asyncmon._probes.sampling.timers import Timers
from asyncmon._probes.sampling.traces import DEEPEST, Traces
from asyncmon._probes.tasks import context_of
from asyncmon._runtime import signals
from asyncmon._runtime.loops import Loop
from asyncmon._runtime.threads import hosts_threads, is_ours, native_id_of, others_cpu_ns

_CONTENDED = 0.3  # of a core, which other threads use
_NEARLY_ALWAYS = 0.9


class Threads:
    """Make it where sampling begins."""

    def __init__(self, pace: Pace, traces: Traces, timers: Timers) -> None:
        self.loops: dict[int, Loop] = {}
        """Those that are running, by thread."""
        self.want_looks = True
        """False while only the main thread runs, and the CPU timer samples that."""
        self._traces = traces
        self._timers = timers
        self._accounts: dict[int, Account] = {}
        self._ran = 0  # all threads together, between the last two looks
        self._cores_used = 0.0
        self._movers: list[Account] = []  # among those without a clock
        self._ended: list[Account] = []
        self._others_cpu_ns = others_cpu_ns()
        self._main_id = signals.main_thread_id()
        native_id = threading.get_native_id() if signals.is_main_thread() else os.getpid()
        for thread_id, thread in hosts_threads().copy().items():
            cpu_ns = kernel.cpu_ns_of(thread.native_id) or 0
            self._accounts[thread_id] = Account(thread.native_id, cpu_ns, is_main=False)
        main = Account(native_id, kernel.cpu_ns_of(native_id) or 0, is_main=True)
        self._accounts[self._main_id] = main
        self.main = MainThread(main, pace, traces, timers.here)

    def look(self, look: Look) -> bool:
        """Return whether any has run since the last look."""
        if not stacks.can_look_often():
            self._read_main_threads_clock(look)
            return False
        innermost = stacks.innermost_frames()
        if self._main_id not in innermost:
            self._keep_time_for_handler(look)
        for thread_id in self._accounts.keys() - innermost.keys():
            self._retire(thread_id)
        has_moved = False
        self.want_looks = False
        self._ran = 0
        unclocked = []
        for thread_id, frame in innermost.items():
            if is_ours(thread_id):
                continue
            account = self._account_of(thread_id)
            cpu_ns = kernel.cpu_ns_of(account.native_id)
            if cpu_ns is None:
                unclocked.append((account, self._spot_of(thread_id, frame)))
            elif cpu_ns == account.cpu_ns and not account.has_moved_unseen:
                account.stood_still(look.passed)
                self.want_looks |= account.is_main
            else:
                self._note(account, self._spot_of(thread_id, frame), cpu_ns, look)
                has_moved = True
        if unclocked:
            self._note_without_clocks(unclocked, look)
        self._others_cpu_ns = others_cpu_ns()
        self._cores_used = self._ran / look.passed
        return has_moved or bool(unclocked)

    def catch_up(self, passed: int) -> None:
        """Count the time since the last look, with no new look at the stacks."""
        self.sample_if_held_up(LONGEST_TICK_NS)  # the handler of a fatal signal comes before ours
        for account in self._accounts.values():
            cpu_ns = kernel.cpu_ns_of(account.native_id)
            if account.spot is None or cpu_ns is None:
                continue
            if cpu_ns == account.cpu_ns:
                account.stood_still(passed)
            else:
                account.moved(min(cpu_ns - account.cpu_ns, passed), passed)
                account.cpu_ns = cpu_ns
                account.has_moved_unseen = True

    def sample_if_held_up(self, for_ns: int = 0) -> None:
        """Take the main thread's sample, if the handler is so long overdue."""
        cpu_ns = kernel.cpu_ns_of(self.main.account.native_id) or 0
        if not self.main.is_held_up(cpu_ns - for_ns):
            return
        if (frame := stacks.innermost_frames().get(self._main_id)) is not None:
            self.main.take_for_handler(self._spot_of(self._main_id, frame), cpu_ns)

    def settle(self, ready_ns: dict[int, int]) -> Iterator[tuple[list[Spent], float]]:
        """`Account.settle` for each. `ready_ns` is by native id."""
        accounts = [*self._accounts.values(), *self._ended]
        self._ended = []
        for account in accounts:
            is_timed = account.is_main and self.main.is_timed
            yield account.settle(ready_ns.get(account.native_id or 0, 0), is_timed)

    def _keep_time_for_handler(self, look: Look) -> None:
        """The main thread has no frame while Python prints the Ctrl-C that ended a long call."""
        if self.main.is_held_up(kernel.cpu_ns_of(self.main.account.native_id) or 0):
            self._read_main_threads_clock(look)

    def _read_main_threads_clock(self, look: Look) -> None:
        """Then only the CPU timer says where it is."""
        account = self.main.account
        cpu_ns = kernel.cpu_ns_of(account.native_id) or 0
        account.spot = Spot(self._traces.of([]), None)
        account.moved(min(cpu_ns - account.cpu_ns, look.passed), look.passed)
        account.cpu_ns = cpu_ns
        self.main.keep_timed()

    def _account_of(self, thread_id: int) -> Account:
        account = self._accounts.get(thread_id)
        if account is not None and account.is_main:
            return account
        native_id = native_id_of(thread_id)
        if account is None or account.native_id != native_id:  # ids are used again
            self._retire(thread_id)
            account = Account(native_id, 0, is_main=False)
            self._accounts[thread_id] = account
        return account

    def _retire(self, thread_id: int) -> None:
        self.loops.pop(thread_id, None)
        if thread_id != self._main_id and thread_id in self._accounts:
            self._ended.append(self._accounts.pop(thread_id))

    def _spot_of(self, thread_id: int, innermost: FrameType) -> Spot:
        frames = stacks.frames_up_from(innermost, DEEPEST)
        trace = self._traces.of(frames)
        loop = follow_loop(self.loops, thread_id, trace, frames)
        if thread_id == self._main_id:
            interrupts.note_loop(loop)
        context = None
        if loop is not None and self._timers.are_used():
            task = running_task(loop, innermost_driver(frames))
            context = None if task is None else context_of(task)
        return Spot(trace, self._timers.innermost(context, thread_id))

    def _note(self, account: Account, spot: Spot, cpu_ns: int, look: Look) -> None:
        ran = min(cpu_ns - account.cpu_ns, look.passed)
        account.cpu_ns = cpu_ns
        account.spot = spot
        account.has_moved_unseen = False
        account.moved(ran, look.passed)
        self._ran += ran
        if not account.is_main or ran < _NEARLY_ALWAYS * look.passed or self.main.needs_looks:
            self.want_looks = True
        if account.is_main and self.main.way.is_being_made:  # so it waits only for this look
            return
        seen = sighting_of(account.native_id, spot.trace, ran, look)
        is_contended = self._cores_used - ran / look.passed > _CONTENDED
        account.note_waiting(spot, seen, look, is_contended)
        if not (account.is_main and self.main.note_sighting(spot, seen, look)):
            account.note_running(spot, seen, look)

    def _note_without_clocks(self, seen: list[tuple[Account, Spot]], look: Look) -> None:
        """Share the CPU time that no clock explains among those that have moved, or did last."""
        ran = max(others_cpu_ns() - self._others_cpu_ns - self._ran, 0)
        movers = [account for account, spot in seen if spot != account.spot]
        if ran > BUSY * look.passed and not movers:
            movers = [account for account, _ in seen if account in self._movers or account.is_main]
        self._movers = movers
        for account, spot in seen:
            own = ran // len(movers) if account in movers else 0
            self._note(account, spot, account.cpu_ns + own, look)
