"""A tracked run in this process: how it is set up, and the order in which it is taken down.

Invariants:
- A process tracks one run at a time. Its block, a signal and exit may each end it, on different
  threads. The first of them decides the status, and the log takes one end event only.
- Ctrl-C can land anywhere. So each step of leaving is harmless where nothing was set up, and may
  be run again. A step counts as done only once it has returned.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asyncmon._bus import core_of, default_bus
from asyncmon._events.draining import DRAIN_TIMEOUT
from asyncmon._events.event import Event
from asyncmon._events.names import RUN_RECORDING
from asyncmon._log.format import EXEC_FAILED
from asyncmon._log.unasked import remove_if_empty, watch_mkdir
from asyncmon._probes.sampling import sampler
from asyncmon._probes.sampling.window import StackWindow
from asyncmon._runtime import endings, identity, native, signals
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.endings import CANCELLED, Outcome
from asyncmon._runtime.lifecycle import AFTER_CTRL_C, Layer, Phase, after_fork, at_exit
from asyncmon._runtime.warn import wait_for_warnings
from asyncmon._tracking import family
from asyncmon._tracking.attempt import Applicant
from asyncmon._tracking.exits import SuddenExits
from asyncmon._tracking.family import Family
from asyncmon._tracking.folder import Attempt
from asyncmon._tracking.job import Membership, find_job
from asyncmon._tracking.log import ProcessLog, log_name
from asyncmon._tracking.merging import Merging
from asyncmon._tracking.options import Options
from asyncmon._tracking.slots import Slot, take_slot
from asyncmon._tracking.versions import versions
from asyncmon._tracking.witness import Witness
from asyncmon.remote._workers.protocol import PATIENCE

_TRIES = 3  # for each step of leaving

# For `asyncmon run`, whose script may call `track` itself.
after_opening: list[Callable[["Session"], None]] = []
before_leaving: list[Callable[[bool], None]] = []  # told whether the run is cut short
after_leaving: list[Callable[["Session"], None]] = []

_core = core_of(None)
_current: "Session | None" = None
_switching = native.RLock()
_inherited: list["Session"] = []  # kept, as freeing a store's server would wait for its thread


class Session:
    """One `track` block. Call `claim`, `open_log` and `start`, and `leave` in any case."""

    attempt: Attempt
    gives_way = False
    """Whether a `track` of the program's takes its place."""
    _is_child = False

    def __init__(self, folder: Path, name: str, config: dict[str, Any], options: Options) -> None:
        self.name = name
        self.rank: int | None = None
        self.is_block_over: Callable[[], bool] = lambda: False
        self.is_leaving = False
        self.is_in_task = False  # it is an `async with` block
        self._folder = folder
        self._config = config
        self._options = options
        self._settings = options.settings()
        self._probes = options.probes(self._is_child)
        self._merging = None if options.rank_timeout is None else Merging(options.rank_timeout)
        self._family = Family()
        self._witness = Witness(lambda: self.folder, lambda: self._who, options.stall_after)
        self._exits = SuddenExits(self._as_if_ended)
        self._thread_id = 0  # of the block
        self._rank_before: int | None = None  # the bus's, to be put back
        self._applicant: Applicant | None = None
        self._who: dict[str, Any] = {}  # the fields that name this process
        self._slot: Slot | None = None  # if others use its log before and after it
        self._log: ProcessLog | None = None
        self._log_name = ""
        self._outcomes: list[Outcome] = []  # the first counts
        self._ends: list[Event] = []  # the first counts
        self._is_withdrawing = False
        self._is_hurried = False
        self._is_stuck = False  # a flush has been waited for in vain
        self._finishing = self._steps_of_leaving()  # those that are still to do

    @property
    def folder(self) -> Path:
        """Where the run is now."""
        path = self._log and self._log.path()
        return path.parent if path else self._folder

    def has_begun(self) -> bool:
        return self._log is not None and self._log.has_begun

    def add_to_log(self, event: Event) -> None:
        """Log it to the run alone, where none of the program's handlers sees it."""
        if self._log is not None:
            self._log.add(event)

    def is_current(self) -> bool:
        """Whether this process is inside its block. A forked child is not."""
        return _current is self

    def claim(self) -> None:
        """Become the process's one run. Raises `RuntimeError` if it has another."""
        with switching():
            self._claim()

    def _claim(self) -> None:
        global _current
        if _current is not None and _current.gives_way:
            _current.withdraw()
        if _current is not None and _current.is_abandoned():
            _current.leave(CANCELLED)
        if _current is not None:
            raise RuntimeError(f"this process tracks {_current.folder} already; leave that first")
        self._rank_before = _core.rank
        self._thread_id = native.get_ident()
        watch_mkdir(self._folder)
        _current = self

    def open_log(self) -> None:
        """Find the attempt and begin the log, on any thread. It may wait for a disk or a store."""
        _core.close_windows()  # earlier samples and steps are no part of this run
        _core.begin_start_up()
        _core.steps.move_to(None)
        folder = self._folder
        try:
            self._make_folder()
            job = self._find_job()
            applicant = self._apply(job)
            self._applicant = applicant
            self.attempt = applicant.find_attempt()
            self._log = ProcessLog()
            _core.publish(self._open(applicant.fields(self.attempt), applicant.shares_file()))
            self._log.listen()
        except OSError as error:
            reason = "it is a file" if folder.is_file() else error.strerror
            message = f"cannot write a run to {folder}: {reason}; choose another folder"
            raise type(error)(error.errno, message) from None
        self._take_rank(job)
        for listener in after_opening:
            listener(self)

    def start(self) -> None:
        """Watch for sudden ends, and start the accessories. Call it on the block's own thread."""
        self._start_settings()
        self._witness.start()
        self._start_probes()
        self._start_sampling()
        self._start_family()

    def notice_group(self) -> None:
        """This process has just joined a process group."""
        if self._merging is not None:
            self._merging.look()

    def finish(self, outcome: Outcome) -> None:
        """All of leaving that may have to wait. It runs on any thread."""
        self._outcomes.append(outcome)
        self._work_off(self._finishing)

    def leave(self, outcome: Outcome) -> None:
        with switching():
            if not self.is_current():
                return
            try:
                self.is_leaving = True
                self._finishing.append(self._release)
                self.finish(outcome)
            finally:
                self.is_leaving = False

    def hurry(self) -> None:
        """Wait less from now on. Leaving has been interrupted, so someone is tired of waiting."""
        self._is_hurried = True
        if self._merging is not None:
            self._merging.hurry()

    def is_abandoned(self) -> bool:
        """Whether Ctrl-C ended its block where we could not catch it, as before `__exit__`."""
        return not self.is_leaving and (bool(self._outcomes) or self.is_block_over())

    def withdraw(self, is_launcher: bool = False) -> None:
        """Leave, and take this process's files away again, unless it has trained.

        Only a launcher's folders above the run go too. A script may have seen them, and rely on it.
        """
        if not self.is_current():
            return
        self._is_withdrawing = True
        self.leave(endings.OK)
        if all(end.step is None for end in self._ends):
            self._remove_files()
            remove_if_empty(self.folder, with_those_above=is_launcher)

    def stop_merging(self) -> None:
        if self._merging is not None:
            self._merging.stop(endings.OK)

    def stop_logging(self) -> None:
        if self._log is not None:
            self._log.finish(AFTER_CTRL_C if self._is_stuck else self._patience())
            wait_for_warnings()

    def tidy_up(self) -> None:
        self._witness.stop(keeps_state=self.has_begun() and not self._is_withdrawing)

    def note_process_end(self) -> None:
        """Note how the run ended, as the process ends inside the block."""
        outcome = endings.of_process()
        is_left_hanging = self.is_in_task and outcome.is_ok and not endings.is_sudden()
        if is_left_hanging or self.is_abandoned():
            outcome = CANCELLED
        self._outcomes.append(outcome)
        self._note_end()

    def dismiss_children(self, patience: float = PATIENCE) -> None:
        self._family.stop(min(patience, self._patience()), children_go_on=self._children_go_on())

    def log_process_end(self) -> None:
        if self._ends and self._log is not None and not self._log.has_ended:
            self._publish_end(self._ends[0], in_background=True)

    def leave_to_parent(self) -> None:
        _inherited.append(self)
        self._family.stop_watching()
        self._exits.stop()
        self._witness.leave_to_parent()
        if self._log is not None:
            self._log.leave_to_parent()

    def _make_folder(self) -> None:
        if not self._folder.is_dir():  # or it would count as the program's own `mkdir`
            self._folder.mkdir(parents=True, exist_ok=True)

    def _find_job(self) -> Membership:
        return find_job(self._folder, may_import_torch=True)

    def _apply(self, job: Membership) -> Applicant:
        return Applicant(self._folder, job, self._config)

    def _children_go_on(self) -> bool:
        """Whether they stay in the run once this process has left it."""
        return False

    def _open(self, who: dict[str, Any], shares_file: bool) -> Event:
        """Write the start event, and return it."""
        assert self._log is not None
        self._who = who
        if shares_file:
            self._slot = take_slot(self._folder)
        name = log_name(who, self._slot and self._slot.number)
        details: dict[str, Any] = {"name": self.name}
        if not self._is_child:
            details |= {"config": self._config, "versions": versions()}
            details["inline"] = identity.is_inline()
        self._log_name = name
        self._witness.open(self._log_path)
        return self._log.begin(self._folder / name, who, details, is_slot=self._slot is not None)

    def _log_path(self) -> Path:
        return self.folder / self._log_name

    def _take_rank(self, job: Membership) -> None:
        self.rank = job.rank
        _core.rank = job.rank
        if self._merging is not None:
            self._merging.start(job)

    def _start_settings(self) -> None:
        for setting in self._settings:
            setting.__enter__()

    def _start_probes(self) -> None:
        if self._options.catch_signals:
            self._catch_signals()
        self._exits.start()
        for probe in self._probes:
            probe.__enter__()

    def _start_sampling(self, is_lazy: bool = False) -> None:
        if (interval := self._options.sample_interval) is not None:
            subscription = sampler.Subscription(_core, interval, self._wants_stacks, is_lazy)
            sampler.subscribe(self, subscription)

    def _wants_stacks(self, window: StackWindow) -> bool:
        return True

    def _stop_sampling(self) -> None:
        sampler.unsubscribe(self, in_background=True)

    def _start_family(self) -> None:
        self._family.start(self._log_path, self.name, self._who, self._options)

    def _catch_signals(self) -> None:
        signals.catch(self)

    def _publish_end(self, end: Event, in_background: bool) -> None:
        if in_background:
            _core.publish_last(end)
        else:
            _core.publish(end)

    def _steps_of_leaving(self) -> deque[Callable[[], object]]:
        """In their order. `leave` adds `_release`, which must run on the block's own thread."""
        steps: deque[Callable[[], object]] = deque()
        steps += self._note_end, self.dismiss_children, self._finish_merging
        for accessory in reversed(self._settings + self._probes):
            steps.append(functools.partial(accessory.__exit__, None, None, None))
        steps.append(self._log_end)
        steps.append(self.stop_logging)
        steps.append(self.tidy_up)
        return steps

    def _work_off(self, steps: deque[Callable[[], object]]) -> None:
        """Run each step, again if it raises, and at the end raise the last error."""
        raised = None
        tries = 0
        while steps:
            try:
                steps[0]()
                tries = 0
                steps.popleft()
            except BaseException as error:
                raised = error
                tries += 1
                if tries == _TRIES:
                    tries = 0
                    steps.popleft()
                if not isinstance(error, Exception):
                    self.hurry()
        if raised is not None:
            raise raised

    def _patience(self) -> float:
        return AFTER_CTRL_C if self._is_hurried else DRAIN_TIMEOUT

    def _note_end(self) -> None:
        """Make the end event at once, as the first rank to fail is the likely cause."""
        outcome = self._outcomes[0]
        self._stop_sampling()
        self._log_deaths()
        for listener in before_leaving:
            listener(not outcome.is_ok)
        if self._log is not None and self.has_begun():
            end = self._log.end_event(outcome, self._thread_id)
            if strangers := self._family.count_strangers():
                end.data["earlier_children"] = strangers
            self._ends.append(end)
            self._witness.write_last_words(self._ends[0].data)

    def _log_deaths(self) -> None:
        _core.publish_later(self._witness.last_events())

    def _finish_merging(self) -> None:
        if self._merging is not None:
            self._merging.stop(self._outcomes[0])

    def _log_end(self) -> None:
        if self._log is None or not self._log.has_begun:
            self._remove_files()
            return
        self._log.listen()
        _core.close_windows()
        _core.wait_for_closed_windows()
        self._is_stuck = not default_bus.flush(self._patience())
        end = self._ends[0]
        if self._is_hurried and self._outcomes[0].is_ok:
            end.data["status"] = CANCELLED.status
        if not self._log.has_ended:
            self._publish_end(end, in_background=False)

    def _remove_files(self) -> None:
        path = self._log and self._log.path()
        if path and self._slot is None:
            path.unlink(missing_ok=True)
        if self._applicant is not None and self._applicant.claim is not None:
            self._applicant.claim.unlink(missing_ok=True)

    def _release(self) -> None:
        global _current
        if self.is_current():
            signals.release(self)
            self._exits.stop()
            family.hand_down(None)
            if self._slot is not None:
                self._slot.lock.close()
            _core.rank = self._rank_before
            _core.steps.move_to(None)
            self._outcomes.clear()  # an error holds the program's frames
            _current = None
            for listener in after_leaving:
                listener(self)

    def _log_interim_end(self, outcome: Outcome) -> None:
        assert self._log is not None
        end = self._log.end_event(outcome, self._thread_id)
        _core.publish_later(self._witness.events())
        self._publish_end(end, in_background=True)
        default_bus.flush()
        self._witness.pause(end.data)

    @contextlib.contextmanager
    def _as_if_ended(self, outcome: Outcome) -> Iterator[None]:
        """Complete the log, and go on with it if the process does."""
        assert self._log is not None
        try:
            for listener in before_leaving:
                listener(True)
            sampler.log_window()
            self._family.flush()
            _core.publish_later(self._witness.events_before_exec())
            self._log_interim_end(outcome)
            yield
        finally:
            self._log.has_ended = False
            self._log.add(_core.own_event(RUN_RECORDING, {EXEC_FAILED: True}))
            self._witness.resume()


def switching() -> contextlib.AbstractContextManager[object]:
    """Hold it to change the process's run, as a child's parent can at any moment."""
    return _switching


def parents() -> Session | None:
    """In a fork: the latest one that an ancestor was in."""
    return _inherited[-1] if _inherited else None


def current() -> Session | None:
    return _current


def _note_process_end(deadline: Deadline) -> None:
    if _current is not None:
        _current.note_process_end()


def _dismiss_children(deadline: Deadline) -> None:
    if _current is not None:
        _current.dismiss_children(min(deadline.left or 0, PATIENCE / 2))


def _log_process_end(deadline: Deadline) -> None:
    if _current is not None:
        _current.log_process_end()


def _tidy_up(deadline: Deadline) -> None:
    if _current is not None:
        _current.tidy_up()


def _reset_in_child() -> None:
    global _current, _switching
    _switching = native.RLock()
    if _current is not None:
        _current.leave_to_parent()
        _current = None


at_exit(Phase.BLOCKS, _note_process_end)
at_exit(Phase.WORKERS, _dismiss_children)
at_exit(Phase.RUNS, _log_process_end)
at_exit(Phase.WARNINGS, _tidy_up)
after_fork(Layer.FEATURES, _reset_in_child)
