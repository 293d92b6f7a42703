"""asyncmon's pytest plugin.

It stands outside the package, and imports it only for a fixture or a guard, so that a suite which
uses neither pays for no import.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncmon.testing import Capture, ManualClock
    from asyncmon.testing._bench import BenchFixture
    from asyncmon.testing._isolation import Isolation
    from asyncmon.testing._pytest_guards import GuardHooks, WatchedTest

_IS_SUPPORTED = hasattr(pytest, "StashKey")  # pytest 7 and later
if _IS_SUPPORTED:
    _ISOLATION: pytest.StashKey[Isolation] = pytest.StashKey()
    _EVENTS: pytest.StashKey[Capture] = pytest.StashKey()
    _AT_TIME_OUT: pytest.StashKey[str] = pytest.StashKey()
    _DEFAULTS: pytest.StashKey[dict[str, Any]] = pytest.StashKey()
    _GUARDS: pytest.StashKey[GuardHooks] = pytest.StashKey()

_FIXTURES = ("_asyncmon_isolation", "asyncmon_clock", "asyncmon_events")
_BENCH = "asyncmon_bench"


def pytest_addoption(parser: pytest.Parser) -> None:
    if not _IS_SUPPORTED:
        return
    seconds: Any = "float" if pytest.version_tuple >= (8, 4) else "string"
    parser.addini(
        "asyncmon_max_blocking",
        "fail a test in which one turn of the event loop takes more than this many seconds",
        type=seconds,
        default="",
    )
    parser.addini(
        "asyncmon_no_leaks",
        "fail a test that leaves behind a task, a thread, a timed block or an unseen exception",
        type="bool",
        default=False,
    )


def pytest_configure(config: pytest.Config) -> None:
    if not _IS_SUPPORTED:
        config.pluginmanager.unregister(sys.modules[__name__])
        return
    config.addinivalue_line(
        "markers",
        "asyncmon(max_blocking=None, no_leaks=False): fail the test if one turn of its event loop "
        "takes more than max_blocking seconds, or if it leaves a task or a thread behind",
    )
    config.stash[_DEFAULTS] = _read_ini(config)


def _read_ini(config: pytest.Config) -> dict[str, Any]:
    name, advice = "asyncmon_no_leaks", "use true or false"
    try:
        no_leaks = config.getini(name)
        name, advice = "asyncmon_max_blocking", "use seconds from 0.001 up, or 0 for no limit"
        seconds = float(config.getini(name) or 0)
        if seconds and not 0.001 <= seconds < float("inf"):
            raise ValueError(f"{seconds} is out of range")
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{name}: {error}; {advice}") from None
    return {"max_blocking": seconds or None, "no_leaks": no_leaks}


def pytest_collection_finish(session: pytest.Session) -> None:
    config, defaults = session.config, session.config.stash[_DEFAULTS]

    def wants_watching(item: pytest.Item) -> bool:
        return (
            any(defaults.values())
            or item.get_closest_marker("asyncmon") is not None
            or not {"asyncmon_clock", "asyncmon_events"}.isdisjoint(
                getattr(item, "fixturenames", ())
            )
        )

    if _GUARDS not in config.stash and any(map(wants_watching, session.items)):
        from asyncmon.testing._pytest_guards import GuardHooks

        hooks = config.stash[_GUARDS] = GuardHooks(defaults, wants_watching)
        config.pluginmanager.register(hooks, "asyncmon-guards")


def _watched_test(config: pytest.Config) -> WatchedTest | None:
    hooks = config.stash.get(_GUARDS, None)
    return hooks.test if hooks else None


@pytest.fixture
def _asyncmon_isolation(request: pytest.FixtureRequest) -> Iterator[None]:
    from asyncmon._bus import default_bus
    from asyncmon.testing._isolation import Isolation

    isolation = request.node.stash[_ISOLATION] = Isolation(default_bus)
    yield
    del request.node.stash[_ISOLATION]
    isolation.end()


@pytest.fixture
def asyncmon_events(request: pytest.FixtureRequest, _asyncmon_isolation: None) -> Iterator[Capture]:
    """What this test and its fixtures log and record on asyncmon's default bus."""
    from asyncmon.testing import capture

    with capture() as events:
        request.node.stash[_EVENTS] = events
        yield events
    del request.node.stash[_EVENTS]


@pytest.fixture
def asyncmon_clock(_asyncmon_isolation: None) -> Iterator[ManualClock]:
    """asyncmon's time, stopped. Move it with `advance(seconds)`."""
    from asyncmon.testing import manual_clock

    with manual_clock() as clock:
        yield clock


@pytest.fixture
def asyncmon_bench(request: pytest.FixtureRequest, _asyncmon_isolation: None) -> BenchFixture:
    """`asyncmon_bench(model, *args, **options)` benchmarks a callable and returns its stats."""
    from asyncmon.testing._bench import BenchFixture

    # A property, since those travel from pytest-xdist's workers with the report.
    return BenchFixture(lambda line: request.node.user_properties.append((_BENCH, line)))


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, Any, None]:
    """Start ours before the test's other fixtures, whatever the order of its arguments."""
    if fixturedef.scope == "function" and fixturedef.argname not in _FIXTURES:
        for name in _FIXTURES:
            if name in request.fixturenames:
                request.getfixturevalue(name)
    test = _watched_test(request.config)
    if test is not None and fixturedef.scope != "function":
        with test.wider_fixture():
            yield
        return
    if test is not None and fixturedef.argname not in _FIXTURES:
        test.follow_leaks()
    yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    """Fail a test in which a handler raised or the loop was blocked, and explain any failure."""
    __tracebackhide__ = True
    isolation = item.stash.get(_ISOLATION, None)
    if isolation is not None and call.when == "call":
        try:
            isolation.check_handlers()
        except AssertionError:
            if call.excinfo is None:
                call.excinfo = pytest.ExceptionInfo.from_current()
    if call.when == "call" and (test := _watched_test(item.config)) is not None:
        test.fail_if_blocked(call)
    report = (yield).get_result()
    if not report.failed:
        return
    if (events := item.stash.get(_EVENTS, None)) is not None:
        report.sections.append((f"Captured asyncmon events {call.when}", str(events)))
    if waiting := item.stash.get(_AT_TIME_OUT, "") or _describe_waiting(item.config):
        report.sections.append((f"Captured asyncmon waits {call.when}", waiting))
    item.stash[_AT_TIME_OUT] = ""


def _describe_waiting(config: pytest.Config) -> str:
    if "asyncmon" not in sys.modules:
        return ""
    try:
        if (test := _watched_test(config)) is not None:
            return test.waits.describe()
        from asyncmon.testing._waiting import describe_waiting

        return describe_waiting()
    except Exception as error:  # the test's mocks may be in force, and its failure matters more
        return f"The tasks could not be read: {error!r}"


@pytest.hookimpl(hookwrapper=True, optionalhook=True)
def pytest_timeout_set_timer(item: pytest.Item) -> Generator[None, Any, None]:
    """Look at a test just before pytest-timeout unwinds its stack, or ends the process."""
    yield
    if "asyncmon" not in sys.modules:
        return
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and thread.name == f"pytest_timeout {item.nodeid}":
            thread.function = _looking_first(item, thread.function)
            return
    handler = signal.getsignal(signal.SIGALRM) if hasattr(signal, "SIGALRM") else None
    if callable(handler) and getattr(handler, "__module__", None) == "pytest_timeout":
        signal.signal(signal.SIGALRM, _looking_first(item, handler))


def _looking_first(item: pytest.Item, time_out: Callable[..., object]) -> Callable[..., None]:
    def look_and_time_out(*args: object) -> None:
        __tracebackhide__ = True
        item.stash[_AT_TIME_OUT] = waiting = _describe_waiting(item.config)
        if waiting:  # no report follows if the process ends, or the test goes on hanging
            capture = item.config.pluginmanager.get_plugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                print(f"\n{item.nodeid} timed out.\n{waiting}", file=sys.stderr, flush=True)
        time_out(*args)

    return look_and_time_out


def pytest_terminal_summary(terminalreporter: Any) -> None:
    lines = sorted(
        f"{report.nodeid}  {line}"
        for reports in terminalreporter.stats.values()
        for report in reports
        if getattr(report, "when", None) == "call"
        for key, line in getattr(report, "user_properties", ())
        if key == _BENCH
    )
    if lines:
        terminalreporter.section("asyncmon benchmarks")
        for line in lines:
            terminalreporter.line(line)
