"""asyncmon's pytest plugin.

It stands outside the package, and has no hook that runs for each test. So a suite that does not use
asyncmon pays for neither its import nor its hooks.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from asyncmon.testing import Capture, ManualClock
    from asyncmon.testing._pytest.bench import BenchFixture

_IS_SUPPORTED = hasattr(pytest, "StashKey")  # pytest 7 and later
_WATCHING_FIXTURES = {"asyncmon_clock", "asyncmon_events"}
_FILE = re.compile(r"[/\\]|\.py(:|$)")
_BENCH = "asyncmon_bench"
_MAX_BLOCKING = 0.05  # seconds, under --asyncmon-guards


def pytest_addoption(parser: pytest.Parser) -> None:
    if not _IS_SUPPORTED:
        return
    parser.getgroup("asyncmon").addoption(
        "--asyncmon-guards",
        choices=("fail", "warn", "off"),
        help="guard every test against blocked event loops and leaks. fail: a test with either "
        "fails. warn: they are only listed at the end. off: guard no test, even a marked one",
    )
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
        default=None,
    )
    parser.addini(
        "asyncmon_allow_blocking",
        "globs of the modules and functions that may block the event loop, such as shop.legacy.*",
        type="args",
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
    # To refuse a bad value at once.
    _read_defaults(config)
    _read_allowed(config)


def _read_defaults(config: pytest.Config) -> dict[str, Any]:
    """The suite's options, as `guard` takes them. The flag turns on those that are not set."""
    mode = config.getoption("asyncmon_guards")
    is_on = mode in ("fail", "warn")
    with _explained("asyncmon_no_leaks", "use true or false"):
        no_leaks = config.getini("asyncmon_no_leaks")
        if not isinstance(no_leaks, bool):
            no_leaks = is_on
    with _explained("asyncmon_max_blocking", "use seconds from 0.001 up, or 0 for no limit"):
        given = config.getini("asyncmon_max_blocking")
        if given == "" and is_on:
            given = _MAX_BLOCKING
        seconds = float(given or 0)
        if seconds and not 0.001 <= seconds < float("inf"):
            raise ValueError(f"{seconds} is out of range")
    if mode == "off":
        return {"max_blocking": None, "no_leaks": False}
    return {"max_blocking": seconds or None, "no_leaks": no_leaks}


def _read_allowed(config: pytest.Config) -> list[str]:
    advice = "name a module or a function, such as shop.config or shop.config.load_*"
    with _explained("asyncmon_allow_blocking", advice):
        entries = config.getini("asyncmon_allow_blocking")
        globs = " ".join(entries).replace(",", " ").split()
        for glob in globs:
            if _FILE.search(glob):
                raise ValueError(f"{glob!r} is a file")
    return globs


@contextlib.contextmanager
def _explained(option: str, advice: str) -> Iterator[None]:
    """Turn the error for a bad value into one that names the option."""
    try:
        yield
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{option}: {error}; {advice}") from None


def pytest_report_header(config: pytest.Config) -> str | None:
    mode = config.getoption("asyncmon_guards")
    if mode is None:
        return None
    options = [f"{name}={value}" for name, value in _read_defaults(config).items()]
    return f"asyncmon guards: {mode}, {', '.join(options)}"


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    defaults = _read_defaults(config)
    watches_all = any(defaults.values())

    def wants_watching(item: pytest.Item) -> bool:
        return (
            watches_all
            or item.get_closest_marker("asyncmon") is not None
            or not _WATCHING_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
        )

    if any(map(wants_watching, session.items)):
        mode = config.getoption("asyncmon_guards") or "fail"
        allowed = _read_allowed(config)
        hooks = _hooks(config)
        hooks.add_guards(config, wants_watching, defaults=defaults, allowed=allowed, mode=mode)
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


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """From the reports alone, as pytest-xdist runs the tests in other processes."""
    reports = list(itertools.chain.from_iterable(terminalreporter.stats.values()))
    _write_section(terminalreporter, "asyncmon benchmarks", sorted(_bench_lines(reports)))
    if any(hasattr(report, "asyncmon_verdict") for report in reports):
        from asyncmon.testing._pytest.summary import summarize

        only_warns = config.getoption("asyncmon_guards") == "warn"
        is_whole = config.getoption("verbose") >= 2
        _write_section(
            terminalreporter, "asyncmon guards", summarize(reports, only_warns, is_whole)
        )


def _write_section(terminalreporter: Any, title: str, lines: list[str]) -> None:
    if lines:
        terminalreporter.section(title)
        for line in lines:
            terminalreporter.line(line)


def _bench_lines(reports: list[Any]) -> Iterator[str]:
    for report in reports:
        if getattr(report, "when", None) != "call":
            continue
        for key, line in getattr(report, "user_properties", ()):
            if key == _BENCH:
                yield f"{report.nodeid}  {line}"
