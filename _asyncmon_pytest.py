"""asyncmon's pytest plugin.

It stands outside the package, and imports it only inside fixtures, so that a suite which does not
use them pays for neither numpy nor anyio.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncmon.testing import Capture, ManualClock
    from asyncmon.testing._bench import BenchFixture
    from asyncmon.testing._isolation import Isolation

_FIXTURES = ("_asyncmon_isolation", "asyncmon_clock", "asyncmon_events")
_ISOLATION: pytest.StashKey[Isolation] = pytest.StashKey()
_EVENTS: pytest.StashKey[Capture] = pytest.StashKey()
_BENCH = "asyncmon_bench"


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
    yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    """Fail a test in which a handler raised, and show a failing test's events."""
    __tracebackhide__ = True
    isolation = item.stash.get(_ISOLATION, None)
    if isolation is not None and call.when == "call":
        try:
            isolation.check_handlers()
        except AssertionError as error:
            if call.excinfo is None:
                call.excinfo = pytest.ExceptionInfo.from_exception(error)
    report = (yield).get_result()
    if report.failed and (events := item.stash.get(_EVENTS, None)) is not None:
        report.sections.append((f"Captured asyncmon events {call.when}", str(events)))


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
