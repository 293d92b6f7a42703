"""The hooks that run for each test of a suite that uses asyncmon: fixtures' order, and reports."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import pytest

from asyncmon.testing._capture import Capture
from asyncmon.testing._guards.waiting import describe_waiting
from asyncmon.testing._pytest.guards import GuardHooks, Hook, Settings, WatchedTest
from asyncmon.testing._pytest.isolation import Isolation

ISOLATION: pytest.StashKey[Isolation] = pytest.StashKey()
EVENTS: pytest.StashKey[Capture] = pytest.StashKey()
_AT_TIME_OUT: pytest.StashKey[str] = pytest.StashKey()
_GUARDS: pytest.StashKey[GuardHooks] = pytest.StashKey()

_FIXTURES = ("_asyncmon_isolation", "asyncmon_clock", "asyncmon_events")


def add_guards(
    config: pytest.Config, wants: Callable[[pytest.Item], bool], **settings: Any
) -> None:
    if _GUARDS not in config.stash:
        config.stash[_GUARDS] = GuardHooks(Settings(**settings), wants)
        config.pluginmanager.register(config.stash[_GUARDS], "asyncmon-guards")


def _watched_test(config: pytest.Config) -> WatchedTest | None:
    if _GUARDS not in config.stash:
        return None
    return config.stash[_GUARDS].test


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Hook:
    """Start ours before the test's other fixtures, whatever the order of its arguments."""
    if fixturedef.scope == "function" and fixturedef.argname not in _FIXTURES:
        for name in _FIXTURES:
            if name in request.fixturenames:
                request.getfixturevalue(name)
    test = _watched_test(request.config)
    if test is None:
        yield
    elif fixturedef.scope != "function":
        with test.any_fixture(), test.wider_fixture():
            yield
    else:
        if fixturedef.argname not in _FIXTURES:
            test.follow_leaks()
        with test.any_fixture():
            yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Hook:
    """Fail a test in which a handler raised or the loop was blocked, and explain any failure."""
    __tracebackhide__ = True
    test = _watched_test(item.config)
    if call.when == "call":
        if ISOLATION in item.stash:
            try:
                item.stash[ISOLATION].check_handlers()
            except AssertionError:
                if call.excinfo is None:
                    call.excinfo = pytest.ExceptionInfo.from_current()
        if test is not None:
            test.fail_if_blocked(call)
    outcome = yield
    report = outcome.get_result()
    if test is not None:
        test.annotate(report)
    if not report.failed:
        return
    if EVENTS in item.stash:
        report.sections.append((f"Captured asyncmon events {call.when}", str(item.stash[EVENTS])))
    waiting = item.stash.get(_AT_TIME_OUT, "") or _describe_waiting(item.config)
    if waiting:
        report.sections.append((f"Captured asyncmon waits {call.when}", waiting))
    item.stash[_AT_TIME_OUT] = ""


def _describe_waiting(config: pytest.Config) -> str:
    try:
        test = _watched_test(config)
        if test is not None:
            return test.waits.describe()
        return describe_waiting()
    except Exception as error:  # the test's mocks may be in force, and its failure matters more
        return f"The tasks could not be read: {error!r}"


@pytest.hookimpl(hookwrapper=True, optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item) -> Hook:
    """Look at a test just before pytest-timeout unwinds its stack, or ends the process."""
    yield
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and thread.name == f"pytest_timeout {item.nodeid}":
            thread.function = _looking_first(item, thread.function)
            return
    if not hasattr(signal, "SIGALRM"):
        return
    handler = signal.getsignal(signal.SIGALRM)
    if callable(handler) and getattr(handler, "__module__", None) == "pytest_timeout":
        signal.signal(signal.SIGALRM, _looking_first(item, handler))


def _looking_first(item: pytest.Item, time_out: Callable[..., object]) -> Callable[..., None]:
    def look_and_time_out(*args: object) -> None:
        __tracebackhide__ = True
        waiting = _describe_waiting(item.config)
        item.stash[_AT_TIME_OUT] = waiting
        if waiting:  # no report follows if the process ends, or the test goes on hanging
            _print_uncaptured(item.config, f"\n{item.nodeid} timed out.\n{waiting}")
        time_out(*args)

    return look_and_time_out


def _print_uncaptured(config: pytest.Config, text: str) -> None:
    capture = config.pluginmanager.get_plugin("capturemanager")
    uncaptured = capture.global_and_fixture_disabled() if capture else contextlib.nullcontext()
    with uncaptured:
        print(text, file=sys.stderr, flush=True)
