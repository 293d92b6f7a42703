"""The guards under pytest. The plugin registers these hooks only if a test asks for them.

Leaks are known only once a test's own fixtures have cleaned up. So that they fail the test itself
and not its teardown, the report of its call is held back until then. For the closing summary, what
was found travels with the teardown's report, also from pytest-xdist's workers.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import pytest
from _pytest import runner

from asyncmon._bus import default_bus
from asyncmon._runtime.checks import brief
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.allow_list import AllowList
from asyncmon.testing._guards.allowance import allow_blocking
from asyncmon.testing._guards.blocking import BlockWatch
from asyncmon.testing._guards.faults import Fault, describe_faults
from asyncmon.testing._guards.guard import check_options
from asyncmon.testing._guards.leaks import LeakWatch
from asyncmon.testing._guards.patches import Patches
from asyncmon.testing._guards.waiting import WaitWatch
from asyncmon.testing._pytest.summary import Verdict

Hook = Generator[None, Any, None]


class Settings(NamedTuple):
    """What the command line and the ini file ask for."""

    defaults: dict[str, Any]  # the options of a test with no marker, as `guard` takes them
    allowed: list[str]  # globs
    mode: str  # "fail", "warn" or "off"


class GuardHooks:
    """Watches each test that `wants` picks."""

    def __init__(self, settings: Settings, wants: Callable[[pytest.Item], bool]) -> None:
        self._defaults = settings.defaults
        self._mode = settings.mode
        self._allow_list = AllowList(settings.allowed) if settings.allowed else None
        self._wants = wants
        self._checked_defaults = check_options(**settings.defaults)
        self.test: WatchedTest | None = None  # the one that is running
        self._patches = Patches(self._install)
        self._patches.acquire()

    def pytest_unconfigure(self) -> None:
        self._patches.release()
        Patches.keep(False)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Hook:
        test = None
        if self._wants(item):
            test = WatchedTest(item, self._allow_list, only_warns=self._mode == "warn")
        self.test = test
        Patches.keep(test is not None)
        yield
        self.test = None
        if test is not None:
            test.end()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.test is not None and self._mode != "off":
            self.test.begin(*self._options_of(item))

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Hook:
        test = self.test
        if test is not None:
            test.follow_leaks()
            test.follow_turns()
        yield
        if test is not None:
            test.check_turns()

    def _install(self) -> Iterator[Undo]:
        yield replace(runner, "call_and_report", self._around_phase)

    def _around_phase(self, call_and_report: Function) -> Function:
        def run_phase(item: pytest.Item, *args: Any, **options: Any) -> Any:
            if self.test is None or item is not self.test.item:
                return call_and_report(item, *args, **options)
            return self.test.run_phase(call_and_report, *args, **options)

        return run_phase

    def _options_of(self, item: pytest.Item) -> tuple[int | None, bool]:
        """A test's checked options. The nearest marker that gives an option decides it."""
        markers = list(item.iter_markers("asyncmon"))
        if not markers:
            return self._checked_defaults
        options = dict(self._defaults)
        for marker in reversed(markers):
            unknown = marker.kwargs.keys() - options.keys()
            if wrong := [*marker.args, *unknown]:
                advice = "it takes the keywords max_blocking and no_leaks"
                pytest.fail(f"asyncmon marker: {advice}, not {brief(wrong[0])}", pytrace=False)
            options |= marker.kwargs
        try:
            return check_options(**options)
        except (TypeError, ValueError) as error:
            raise pytest.fail.Exception(f"asyncmon marker: {error}", pytrace=False) from None


class WatchedTest:
    """One test. A plugin that retries it causes `begin` to be called again."""

    def __init__(self, item: pytest.Item, allow_list: AllowList | None, only_warns: bool) -> None:
        self.item = item
        self._allow_list = allow_list
        self._only_warns = only_warns
        self.waits = WaitWatch(default_bus)
        self._limit_ns: int | None = None
        self._no_leaks = False
        self._turns: BlockWatch | None = None
        self._leaks: LeakWatch | None = None
        self._blocked: list[Fault] = []  # what `_turns` found
        self._leaked: list[Fault] = []  # what `_leaks` found
        self._was_timed = False  # whether any loop turned
        self._was_excused = False  # whether the allow list let a block pass
        self._unplaced = 0.0  # seconds, of the longest block that may have been in listed code
        self._call: pytest.CallInfo[None] | None = None
        self._block_failure: pytest.ExceptionInfo[BaseException] | None = None
        self._held: pytest.TestReport | None = None  # the call's, until the teardown is over

    def begin(self, limit_ns: int | None, no_leaks: bool) -> None:
        self._limit_ns = limit_ns
        self._no_leaks = no_leaks
        self._blocked = []
        self._leaked = []
        self._call = None

    def end(self) -> None:
        self._find_leaks()  # after Ctrl-C, there was no teardown
        self.waits.stop()

    def follow_turns(self) -> None:
        if self._limit_ns is not None:
            self._turns = BlockWatch(self._limit_ns, self._allow_list)

    def check_turns(self) -> None:
        turns = self._turns
        self._turns = None
        if turns is not None:
            self._blocked = turns.stop()
            self._was_timed = turns.has_timed
            self._was_excused = turns.was_excused
            self._unplaced = turns.longest_unplaced / 1e9

    def follow_leaks(self) -> None:
        """Begin to follow what the test starts, unless that has begun."""
        if self._no_leaks and self._leaks is None:
            # Finalizers run last to first, so this one follows those of the test's fixtures.
            self.item.addfinalizer(self._check_leaks)
            self._leaks = LeakWatch(default_bus, only_looks=self._only_warns)

    def wider_fixture(self) -> contextlib.AbstractContextManager[None]:
        """For the set-up of a fixture that outlives the test: what it starts is no leak."""
        return self._leaks.suspended() if self._leaks else contextlib.nullcontext()

    def any_fixture(self) -> contextlib.AbstractContextManager[None]:
        """For a fixture's set-up: it is no block, even if the test's function asks for it."""
        return allow_blocking() if self._turns else contextlib.nullcontext()

    def fail_if_blocked(self, call: pytest.CallInfo[None]) -> None:
        """Turn a blocked loop into the call's failure. Call it before the report is made."""
        if self._held is not None:  # so this is the failure that `_release` makes of a leak
            return
        self._call = call
        self._block_failure = None
        if self._blocked and call.excinfo is None and not self._only_warns:
            self._block_failure = _failed_call(self._blocked).excinfo
            call.excinfo = self._block_failure

    def annotate(self, report: pytest.TestReport) -> None:
        """Add what was found to a phase's report, unless that is its failure already."""
        call = self._call
        if call is None:
            return
        if report.when == "call" and self._blocked:
            if call.excinfo is None or call.excinfo is not self._block_failure:
                report.sections.append(("Captured asyncmon blocks", describe_faults(self._blocked)))
        elif report.when == "teardown" and self._was_guarded(call):
            verdict = Verdict(
                faults=self._blocked + self._leaked,
                saw_no_loop=self._limit_ns is not None and not self._was_timed,
                was_excused=self._was_excused,
                unplaced=self._unplaced,
            )
            verdict.attach_to(report)

    def _was_guarded(self, call: pytest.CallInfo[None]) -> bool:
        if call.excinfo is not None and call.excinfo.errisinstance(pytest.skip.Exception):
            return False
        return self._no_leaks or self._limit_ns is not None

    def run_phase(
        self, call_and_report: Function, when: str, log: bool = True, **options: Any
    ) -> Any:
        """What pytest's `call_and_report` does, but that a call's report may wait for teardown."""
        if when == "setup" or self._only_warns or not self._no_leaks:
            return call_and_report(self.item, when, log, **options)
        if when == "call":
            self._held = call_and_report(self.item, when, False, **options)
            return self._held
        ihook = self.item.ihook
        try:
            report = call_and_report(self.item, when, False, **options)
        finally:
            self._release(ihook, log)
        if log:
            ihook.pytest_runtest_logreport(report=report)
        return report

    def _check_leaks(self) -> None:
        self._find_leaks()
        if self._only_warns:
            return
        if self._leaked and self._held is None and self._has_passed():
            # A plugin runs the phases in its own way, so the call's report has gone already.
            pytest.fail(describe_faults(self._leaked), pytrace=False)

    def _has_passed(self) -> bool:
        return self._call is not None and self._call.excinfo is None

    def _find_leaks(self) -> None:
        leaks = self._leaks
        self._leaks = None
        if leaks is not None:
            self._leaked = leaks.stop()

    def _release(self, ihook: Any, log: bool) -> None:
        """Give the call's report what leaked, and pass it on."""
        report = self._held
        self._held = None
        if report is None:
            return
        if self._leaked and self._has_passed():
            # Made anew, so that xfail and other plugins have their say.
            failure = ihook.pytest_runtest_makereport(
                item=self.item, call=_failed_call(self._leaked)
            )
            report.outcome = failure.outcome
            report.longrepr = failure.longrepr
            if hasattr(failure, "wasxfail"):
                report.wasxfail = failure.wasxfail
        elif self._leaked and report.failed:
            report.sections.append(("Captured asyncmon leaks", describe_faults(self._leaked)))
        if log:
            ihook.pytest_runtest_logreport(report=report)


def _failed_call(faults: list[Fault]) -> pytest.CallInfo[None]:
    text = describe_faults(faults)
    return pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), "call")
