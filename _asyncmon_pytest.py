"""asyncmon's pytest plugin.

It stands outside the package, and has no hook that runs for each test. So a suite that does not use
asyncmon pays for neither its import nor its hooks.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncmon.testing import Capture, ManualClock
    from asyncmon.testing._pytest.bench import BenchFixture

_IS_SUPPORTED = hasattr(pytest, "StashKey")  # pytest 7 and later
_WATCHING_FIXTURES = {"asyncmon_clock", "asyncmon_events"}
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
    _read_ini(config)  # to refuse a bad value at once


def _read_ini(config: pytest.Config) -> dict[str, Any]:
    """The suite's options, as `guard` takes them."""
    with _explained("asyncmon_no_leaks", "use true or false"):
        no_leaks = config.getini("asyncmon_no_leaks")
    with _explained("asyncmon_max_blocking", "use seconds from 0.001 up, or 0 for no limit"):
        seconds = float(config.getini("asyncmon_max_blocking") or 0)
        if seconds and not 0.001 <= seconds < float("inf"):
            raise ValueError(f"{seconds} is out of range")
    return {"max_blocking": seconds or None, "no_leaks": no_leaks}


@contextlib.contextmanager
def _explained(option: str, advice: str) -> Iterator[None]:
    """Turn the error for a bad value into one that names the option."""
    try:
        yield
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{option}: {error}; {advice}") from None


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    defaults = _read_ini(config)
    watches_all = any(defaults.values())

    def wants_watching(item: pytest.Item) -> bool:
        return (
            watches_all
            or item.get_closest_marker("asyncmon") is not None
            or not _WATCHING_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
        )

    if any(map(wants_watching, session.items)):
        _hooks(config).add_guards(config, defaults, wants_watching)
    elif "asyncmon" in sys.modules:
        _hooks(config)


def _hooks(config: pytest.Config) -> Any:
    """The module of the hooks that run for each test. The first call registers it."""
    from asyncmon.testing._pytest import hooks

    if not config.pluginmanager.is_registered(hooks):
        config.pluginmanager.register(hooks, "asyncmon-hooks")
    return hooks


@pytest.fixture
def _asyncmon_isolation(request: pytest.FixtureRequest) -> Iterator[None]:
    from asyncmon._bus import default_bus
    from asyncmon.testing._pytest.isolation import Isolation

    key = _hooks(request.config).ISOLATION
    isolation = Isolation(default_bus)
    request.node.stash[key] = isolation
    yield
    del request.node.stash[key]
    isolation.end()


@pytest.fixture
def asyncmon_events(request: pytest.FixtureRequest, _asyncmon_isolation: None) -> Iterator[Capture]:
    """What this test and its fixtures log and record on asyncmon's default bus."""
    from asyncmon.testing import capture

    key = _hooks(request.config).EVENTS
    with capture() as events:
        request.node.stash[key] = events
        yield events
    del request.node.stash[key]


@pytest.fixture
def asyncmon_clock(_asyncmon_isolation: None) -> Iterator[ManualClock]:
    """asyncmon's time, stopped. Move it with `advance(seconds)`."""
    from asyncmon.testing import manual_clock

    with manual_clock() as clock:
        yield clock


@pytest.fixture
def asyncmon_bench(request: pytest.FixtureRequest, _asyncmon_isolation: None) -> BenchFixture:
    """`asyncmon_bench(model, *args, **options)` benchmarks a callable and returns its stats."""
    from asyncmon.testing._pytest.bench import BenchFixture

    # A property, since those travel from pytest-xdist's workers with the report.
    return BenchFixture(lambda line: request.node.user_properties.append((_BENCH, line)))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    lines = sorted(_bench_lines(terminalreporter.stats))
    if lines:
        terminalreporter.section("asyncmon benchmarks")
        for line in lines:
            terminalreporter.line(line)


def _bench_lines(reports_by_outcome: dict[str, list[Any]]) -> Iterator[str]:
    for reports in reports_by_outcome.values():
        for report in reports:
            if getattr(report, "when", None) != "call":
                continue
            for key, line in getattr(report, "user_properties", ()):
                if key == _BENCH:
                    yield f"{report.nodeid}  {line}"
