"""The guards under pytest. The plugin registers these hooks only if a test asks for them.

Leaks are known only once a test's own fixtures have cleaned up. So that they fail the test itself
and not its teardown, the report of its call is held back until then.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest
from _pytest import runner

from asyncmon._bus import default_bus
from asyncmon._runtime.checks import brief
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.allowance import allow_blocking
from asyncmon.testing._guards.blocking import BlockWatch
from asyncmon.testing._guards.guard import check_options
from asyncmon.testing._guards.leaks import LeakWatch
from asyncmon.testing._guards.patches import Patches
from asyncmon.testing._guards.waiting import WaitWatch

Hook = Generator[None, Any, None]


class GuardHooks:
    """Watches each test that `wants` picks. `defaults` are the suite's options."""

    def __init__(self, defaults: dict[str, Any], wants: Callable[[pytest.Item], bool]) -> None:
        self._defaults = defaults
        self._wants = wants
        self._checked_defaults = check_options(**defaults)
        self.test: WatchedTest | None = None  # the one that is running
        self._patches = Patches(self._install)
        self._patches.acquire()

    def pytest_unconfigure(self) -> None:
        self._patches.release()
        Patches.keep(False)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Hook:
        test = WatchedTest(item) if self._wants(item) else None
        self.test = test
        Patches.keep(test is not None)
        yield
        self.test = None
        if test is not None:
            test.end()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.test is not None:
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

    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.waits = WaitWatch(default_bus)
        self._limit_ns: int | None = None
        self._no_leaks = False
        self._turns: BlockWatch | None = None
        self._leaks: LeakWatch | None = None
        self._blocked: list[str] = []  # what `_turns` found
        self._leaked: list[str] = []  # what `_leaks` found
        self._call: pytest.CallInfo[None] | None = None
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
            self._turns = BlockWatch(self._limit_ns)

    def check_turns(self) -> None:
        turns = self._turns
        self._turns = None
        if turns is not None:
            self._blocked = turns.stop()

    def follow_leaks(self) -> None:
        """Begin to follow what the test starts, unless that has begun."""
        if self._no_leaks and self._leaks is None:
            # Finalizers run last to first, so this one follows those of the test's fixtures.
            self.item.addfinalizer(self._check_leaks)
            self._leaks = LeakWatch(default_bus)

    def wider_fixture(self) -> contextlib.AbstractContextManager[None]:
        """For the set-up of a fixture that outlives the test: what it starts is no leak."""
        return self._leaks.suspended() if self._leaks else contextlib.nullcontext()

    def any_fixture(self) -> contextlib.AbstractContextManager[None]:
        """For a fixture's set-up: it is no block, even if the test's function asks for it."""
        return allow_blocking() if self._turns else contextlib.nullcontext()

    def fail_if_blocked(self, call: pytest.CallInfo[None]) -> None:
        """Turn a blocked loop into the call's failure. Call it before the report is made."""
        self._call = call
        if self._blocked and call.excinfo is None:
            call.excinfo = _failed_call(self._blocked).excinfo
        elif self._blocked:
            self.item.add_report_section("call", "asyncmon blocks", "\n\n".join(self._blocked))
        self._blocked = []

    def run_phase(
        self, call_and_report: Function, when: str, log: bool = True, **options: Any
    ) -> Any:
        """What pytest's `call_and_report` does, but that a call's report may wait for teardown."""
        if when == "setup" or not self._no_leaks:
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
        if self._leaked and self._held is None and self._has_passed():
            # A plugin runs the phases in its own way, so the call's report has gone already.
            pytest.fail("\n\n".join(self._leaked), pytrace=False)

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
            report.sections.append(("Captured asyncmon leaks", "\n\n".join(self._leaked)))
        if log:
            ihook.pytest_runtest_logreport(report=report)


def _failed_call(faults: list[str]) -> pytest.CallInfo[None]:
    return pytest.CallInfo.from_call(
        lambda: pytest.fail("\n\n".join(faults), pytrace=False), "call"
    )
