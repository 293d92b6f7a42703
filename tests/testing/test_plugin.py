"""The plugin, in pytest runs of their own."""

import pytest

# What each runner's tests do. The second test proves that the first left nothing behind.
SCENARIO = """
import anyio, pytest, asyncmon as mon
from asyncmon.testing import capture, manual_clock

STAT = mon.Stat("module", [mon.SUM], 5)

async def scenario(events, clock):
    async def task():
        mon.emit("task")
    handled = anyio.Event()
    async def handler(event):
        handled.set()
    async with mon.running(), mon.register_event_handler(handler):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(task)
            tasks.start_soon(anyio.to_thread.run_sync, mon.emit, "thread")
            await events.wait_for("thread", timeout=60)
        await handled.wait()
        STAT.add(1)
        clock.advance(5)
    events.assert_logged("task")
    events.assert_logged("module", **{"module.sum": 1})
"""

WITH_FIXTURES = """
{fixture}
async def service():
    async with mon.running():
        mon.emit("fixture")
        yield

{mark}
@pytest.mark.parametrize("again", range(2))
async def test_it(service, asyncmon_events, asyncmon_clock, again):
    await scenario(asyncmon_events, asyncmon_clock)
    asyncmon_events.assert_order("fixture", "task")
    STAT.add(100)
"""


@pytest.fixture
def run(pytester):
    def run(source, *args):
        pytester.makepyfile(source)
        quick = ["-p", "no:hypothesispytest", "-p", "no:cacheprovider"]
        return pytester.runpytest_subprocess(*quick, *args, timeout=100)

    return run


def test_it_works_with_pytest_asyncio_in_strict_mode_in_every_loop_scope(run):
    source = SCENARIO + "import pytest_asyncio\n"
    for scope in ("function", "class", "module", "package", "session"):
        tests = WITH_FIXTURES.format(
            fixture=f"@pytest_asyncio.fixture(loop_scope='{scope}')",
            mark=f"@pytest.mark.asyncio(loop_scope='{scope}')",
        )
        source += tests.replace("service", f"service_{scope}").replace("test_it", f"test_{scope}")
    run(source, "--asyncio-mode=strict").assert_outcomes(passed=10)


def test_it_works_with_pytest_asyncio_in_auto_mode(run):
    source = SCENARIO + WITH_FIXTURES.format(fixture="@pytest.fixture", mark="")
    run(source, "--asyncio-mode=auto", "-p", "no:anyio").assert_outcomes(passed=2)


def test_it_works_with_anyio_on_asyncio_and_trio(run):
    source = SCENARIO + WITH_FIXTURES.format(fixture="@pytest.fixture", mark="@pytest.mark.anyio")
    run(source).assert_outcomes(passed=4)


def test_a_handler_whose_loop_is_idle_is_flushed_on_the_tests_loop(run):
    result = run("""
        import pytest, pytest_asyncio, asyncmon as mon
        handled = []

        @pytest_asyncio.fixture(scope="module", loop_scope="module")
        async def app():
            async def handler(event):
                handled.append(event.data["n"])
            async with mon.running(), mon.register_event_handler(handler):
                yield

        @pytest.mark.asyncio
        @pytest.mark.asyncmon(no_leaks=True)
        @pytest.mark.parametrize("n", [1, 2])
        async def test_it(app, n):
            mon.emit("e", n=n)
            assert await mon.aflush(60)
            assert handled == [1, 2][:n]
    """)
    result.assert_outcomes(passed=2)


def test_the_context_managers_work_with_unittest(run):
    source = f"""{SCENARIO}
import unittest
class Test(unittest.IsolatedAsyncioTestCase):
    def setUp(self):
        self.events, self.clock = self.enterContext(capture()), self.enterContext(manual_clock())
    async def test_it(self):
        await scenario(self.events, self.clock)
"""
    run(source).assert_outcomes(passed=1)


def test_nothing_of_one_test_reaches_the_next(run):
    result = run("""
        import pytest, asyncmon as mon
        STAT, NAMED = mon.Stat("module", [mon.SUM], "step"), mon.get_stat("named")
        STAT.add(100)
        heard, heard_by_module, abandoned = [], [], []

        @pytest.fixture(scope="module", autouse=True)
        def module_wide():
            mon.get_stat("declared", window_size=3)
            with mon.register_event_handler(heard_by_module.append, match="e"):
                yield

        @pytest.fixture
        def registers():
            mon.register_event_handler(heard.append, match="e", threaded=True)

        @pytest.mark.parametrize("n", [1, 2, 3])
        def test_it(registers, asyncmon_clock, asyncmon_events, n):
            while abandoned:
                abandoned.pop().__exit__(None, None, None)
            assert (STAT.count, STAT.get(), NAMED.count) == (0, {mon.SUM: 0}, 0)
            assert {series.name for series in mon.collect()} == {"module", "named", "declared"}
            assert not any(series.summary.count or series.in_flight for series in mon.collect())
            mon.emit("e")
            assert mon.flush(60)
            assert (len(heard), len(heard_by_module), asyncmon_events[0].step) == (n, n, None)

            mon.record("default", 1)
            mon.record("declared", 1)
            asyncmon_clock.advance(3)
            assert [event.stat for event in asyncmon_events[1:]] == ["declared"]
            mon.configure(window_size=1)
            assert mon.get_stat("named", window_size=n) is NAMED
            mon.get_stat("new", window_size=n)
            abandoned.append(NAMED.time().__enter__())
            mon.record("named", 1, labels={"n": n})
            STAT.add(n)
            mon.step(n)
            STAT.add(n)
            NAMED.add(n)
            assert asyncmon_events.summary("module").sum == 2 * n
    """)
    result.assert_outcomes(passed=3)


def test_a_raising_handler_fails_the_test_and_a_failure_shows_its_events(run):
    result = run("""
        import pytest, asyncmon as mon

        @pytest.mark.parametrize("threaded", [False, True])
        def test_handler(asyncmon_clock, threaded):
            mon.register_event_handler(lambda event: {}["missing"], threaded=threaded)
            mon.emit("e")

        def test_assertion(asyncmon_events):
            mon.emit("order.paid", id=7)
            mon.record("latency", 2)
            asyncmon_events.assert_logged("order.paid", id=8)

        def test_quiet(asyncmon_events):
            mon.emit("not.shown")
    """)
    result.assert_outcomes(failed=3, passed=1)
    result.stdout.fnmatch_lines(
        [
            "E*KeyError: 'missing'",
            "*asyncmon handler test_handler.<locals>.<lambda> raised KeyError('missing')",
            "E*id is 7, expected 8",
            "*Captured asyncmon events call*",
            "[[]0[]] 'order.paid' id=7",
            "stat 'latency': Summary(count=1, mean=2, min=2, max=2)",
        ]
    )
    result.stdout.no_fnmatch_line("*not.shown*")


def test_benchmarks_reach_the_summary_also_from_xdist_workers(run):
    result = run(
        SCENARIO
        + WITH_FIXTURES.format(fixture="@pytest.fixture", mark="@pytest.mark.anyio")
        + """
def test_sync(asyncmon_bench, asyncmon_clock):
    stats = asyncmon_bench(sorted, [3, 1, 2], num_iters=50)
    assert stats.latency.count == 50 and stats.latency.sum > 0

def test_async_model(asyncmon_bench):
    assert asyncmon_bench(anyio.sleep, 0).num_iters == 100

@pytest.mark.asyncio
async def test_on_this_loop(asyncmon_bench):
    import asyncio
    loops = set()
    async def model():
        loops.add(asyncio.get_running_loop())
    await asyncmon_bench.abenchmark(model, num_iters=7)
    assert loops == {asyncio.get_running_loop()}
""",
        "-n",
        "2",
    )
    result.assert_outcomes(passed=7)
    result.stdout.fnmatch_lines(
        [
            "*= asyncmon benchmarks =*",
            "*::test_async_model  sleep: * calls/s, p50 * *s, p99 * *s, 100 calls",
            "*::test_on_this_loop  model: *, 7 calls",
            "*::test_sync  sorted: *, 50 calls",
        ]
    )


def test_a_suite_that_uses_no_fixture_runs_no_hook_for_a_test_and_does_not_import_the_package(run):
    result = run("""
        import sys
        def test_it(request, tmp_path):
            assert request.config.pluginmanager.has_plugin("asyncmon")
            assert not {"asyncmon", "numpy", "structlog"} & sys.modules.keys()
            assert not [name for name in request.fixturenames if "asyncmon" in name]
            manager = request.config.pluginmanager
            hooks = manager.get_hookcallers(manager.get_plugin("asyncmon"))
            assert not [hook for hook in hooks if "runtest" in hook.name or "fixture" in hook.name]
    """)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*asyncmon benchmarks*")
