"""The marker and the ini options, in pytest runs of their own."""

import pytest

# A test's name says how it must end. The fields suit the plugin that runs it.
SUITE = """
import asyncio, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import anyio, pytest, asyncmon as mon

held = []

def spawn(function):
    try:
        held.append(task := asyncio.get_running_loop().create_task(function()))
        return task.cancel
    except RuntimeError:
        scope = sys.modules["trio"].CancelScope()
        async def run():
            with scope:
                await function()
        sys.modules["trio"].lowlevel.spawn_system_task(run)
        return scope.cancel

async def idle():
    await anyio.sleep_forever()

def load_config():
    time.sleep(0.6)

{wide}
async def server({backend}):
    send, receive = anyio.create_memory_object_stream(9)
    async def serve():
        async for started in receive:
            stops.append(spawn(idle))
            with mon.timer("serve"):
                started.set()
                await idle()
    stops, done = [spawn(serve)], threading.Event()
    threading.Thread(target=done.wait).start()
    with send, receive, ThreadPoolExecutor() as pool, mon.timer("server"):
        yield send, pool
        done.set()
        for stop in stops:
            stop()

{fixture}
async def jobs():
    stops, done = [spawn(idle)], threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    with mon.timer("jobs"):
        yield stops
    done.set()
    thread.join()
    for stop in stops:
        stop()

{fixture}
async def careless():
    spawn(idle)

{mark}
async def test_passes_plainly():
    await anyio.sleep(0)

{mark}
async def test_fails_for_a_block(asyncmon_clock):
    load_config()

{mark}
async def test_fails_for_a_task():
    spawn(idle)

{mark}
async def test_fails_for_its_fixtures_task(careless):
    pass

{mark}
async def test_passes_as_its_fixture_cleans_up(jobs):
    jobs.append(spawn(idle))

{wide_mark}
async def test_passes_beside_a_wider_fixture(server):
    send, pool = server
    pool.submit(int)
    await send.send(started := anyio.Event())
    await started.wait()

{wide_mark}
async def test_fails_for_a_task_on_a_shared_loop(server):
    spawn(idle)

{wide_mark}
async def test_fails_for_a_timer(server, asyncmon_events):
    mon.timer("query").start()

{wide_mark}
async def test_passes_after_that(server):
    await anyio.sleep(0)
"""

GUARDS = ["-o", "asyncmon_max_blocking=0.3", "-o", "asyncmon_no_leaks=true"]


def assert_as_named(outcomes, count):
    assert len(outcomes) == count
    for name, outcome in outcomes.items():
        if "passes" in name:
            assert outcome == "", name
        elif "block" in name:
            assert outcome.startswith("failure: The loop was blocked for"), name
            assert "in load_config\n    time.sleep(0.6)" in outcome
        elif "timer" in name:
            assert outcome.startswith("failure: The timed block 'query' has not ended"), name
            assert outcome.endswith('mon.timer("query").start()')
        else:
            assert outcome.startswith("failure: Task "), name
            assert "is still running. It began at test_it.py:" in outcome


def test_under_pytest_asyncio_in_strict_mode_and_xdist(run_suite):
    source = "import pytest_asyncio" + SUITE.format(
        backend="",
        fixture="@pytest_asyncio.fixture",
        wide="@pytest_asyncio.fixture(scope='module', loop_scope='module')",
        mark="@pytest.mark.asyncio",
        wide_mark="@pytest.mark.asyncio(loop_scope='module')",
    )
    result, outcomes = run_suite(source, *GUARDS, "--asyncio-mode=strict", "-n1")
    assert_as_named(outcomes, 9)
    result.assert_outcomes(passed=4, failed=5)


def test_under_pytest_asyncio_in_auto_mode_with_the_marker(run_suite):
    source = SUITE.format(
        backend="",
        fixture="@pytest.fixture",
        wide="@pytest.fixture(scope='module')",
        mark="",
        wide_mark="@pytest.mark.asyncio(loop_scope='module')",
    )
    source += "pytestmark = pytest.mark.asyncmon(max_blocking=0.3, no_leaks=True)"
    assert_as_named(run_suite(source, "--asyncio-mode=auto", "--strict-markers")[1], 9)


def test_under_anyio_on_asyncio_uvloop_and_trio(run_suite):
    pytest.importorskip("uvloop")
    mark = "@pytest.mark.anyio"
    source = SUITE.format(
        backend="anyio_backend",
        fixture="@pytest.fixture",
        wide="@pytest.fixture(scope='module')",
        mark=mark,
        wide_mark=mark,
    )
    source += """
@pytest.fixture(scope="module", params=["asyncio", ("asyncio", {"use_uvloop": True}), "trio"])
def anyio_backend(request):
    return request.param
"""
    assert_as_named(run_suite(source, *GUARDS)[1], 27)


def test_the_nearest_marker_decides_and_a_guards_failure_is_like_any_other(run_suite):
    result, outcomes = run_suite(
        """
        import asyncio, time, unittest, pytest
        pytestmark = [pytest.mark.asyncmon(max_blocking=0.01)]

        def misbehave():
            time.sleep(0.05)
            misbehave.task = asyncio.create_task(asyncio.sleep(99))

        async def test_both():
            misbehave()

        @pytest.mark.asyncmon(max_blocking=None, no_leaks=False)
        async def test_off():
            misbehave()

        @pytest.mark.asyncmon(max_blocking=60)
        @pytest.mark.xfail(strict=True)
        async def test_expected():
            misbehave()

        async def test_skipped():
            misbehave()
            pytest.skip()

        async def test_own_failure():
            misbehave()
            assert 1 == 2

        @pytest.mark.asyncmon(max_block=1)
        def test_misspelt(): pass

        @pytest.mark.asyncmon(max_blocking=-1)
        def test_negative(): pass

        @pytest.mark.asyncmon(max_blocking=60)
        class TestCase(unittest.IsolatedAsyncioTestCase):
            async def test_unittest(self):
                misbehave()
        """,
        *("-o", "asyncmon_no_leaks=true", "--asyncio-mode=auto"),
    )
    result.assert_outcomes(passed=1, failed=3, xfailed=1, skipped=1, errors=2)
    assert "assert 1 == 2" in outcomes["test_own_failure"]
    assert "max_blocking and no_leaks, not 'max_block'" in outcomes["test_misspelt"]
    assert "max_blocking=-1 is out of range" in outcomes["test_negative"]
    assert "is still running" in outcomes["test_unittest"]
    result.stdout.fnmatch_lines(
        [
            *("*_ test_both _*", "The loop was blocked*", "*Captured asyncmon leaks*"),
            *("*_ test_own_failure _*", "*Captured asyncmon blocks*", "*Captured asyncmon leaks*"),
        ]
    )


def test_a_fixture_that_the_test_asks_for_is_no_block_and_a_broken_uvloop_is_ignored(
    run_suite, pytester
):
    pytester.makepyfile(uvloop="raise ImportError('built for another Python')")
    source = """
        import time, pytest

        @pytest.fixture
        def slow():
            time.sleep(0.6)

        @pytest.fixture(scope="module")
        def wide():
            time.sleep(0.6)

        async def test_it(request):
            request.getfixturevalue("slow")
            request.getfixturevalue("wide")
    """
    run_suite(source, *GUARDS, "--asyncio-mode=auto")[0].assert_outcomes(passed=1)


def test_a_leak_is_not_lost_under_a_plugin_that_runs_the_phases_itself(run_suite, pytester):
    pytester.makeconftest(
        """
        from _pytest.runner import call_and_report

        def pytest_runtest_protocol(item, nextitem):
            call_and_report(item, "setup")
            call_and_report(item, "call")
            call_and_report(item, "teardown", nextitem=nextitem)
            return True
        """
    )
    source = """
        import asyncio

        async def test_it():
            asyncio.create_task(asyncio.sleep(99))
    """
    result, outcomes = run_suite(source, *GUARDS, "--asyncio-mode=auto")
    assert result.ret == 1
    assert "is still running" in outcomes["test_it"]


@pytest.mark.parametrize("value", ["50ms", "-1"])
def test_a_bad_ini_value_is_named(pytester, value):
    with pytest.raises(pytest.UsageError, match=f"asyncmon_max_blocking: .*{value}.*use seconds"):
        pytester.parseconfigure("-o", f"asyncmon_max_blocking={value}", "-p", "no:asyncio")


HANGS = """
import asyncio, os, signal, anyio, pytest, asyncmon as mon

async def query(started=None):
    with mon.timer("db.query"):
        if started:
            started.set()
        else:  # rather than wait for the time-out, which a busy machine could meet earlier
            asyncio.get_running_loop().call_soon(time_out)
        await anyio.sleep_forever()

def time_out():
    signal.setitimer(signal.ITIMER_REAL, 0.05)
"""
SHOWN = [
    "In flight: 'db.query' for *, begun at *test_it.py:4",
    "Task * waits at:",
    "*test_it.py*line 9, in query",
]


def test_a_test_that_fails_or_times_out_shows_its_blocks_in_flight_and_its_tasks(run_suite):
    source = """
@pytest.mark.asyncio
async def test_with_a_fixture(asyncmon_events):
    await query()

@pytest.mark.asyncio
async def test_with_nothing_asked_for():
    await query()

@pytest.mark.anyio
@pytest.mark.asyncmon
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_whose_loop_has_closed(anyio_backend):
    task = asyncio.create_task(query(started := anyio.Event()))
    await started.wait()
    assert False
"""
    result, outcomes = run_suite(HANGS + source, "--timeout=90")
    result.assert_outcomes(failed=3)
    for name in outcomes:
        first = SHOWN[0] if "nothing" not in name else "In flight: 'db.query' for *"
        section = result.stdout.get_lines_after(f"*_ {name.partition('[')[0]}*")
        end = next(i for i, line in enumerate(section) if line.startswith(("___", "===")))
        pytest.LineMatcher(section[:end]).fnmatch_lines(["*asyncmon waits*", first, *SHOWN[1:]])


def test_a_time_out_that_ends_the_process_shows_them_too_also_on_trio(run_suite):
    source = """
import threading

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_it(anyio_backend, asyncmon_events):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(query, anyio.Event())
        await anyio.wait_all_tasks_blocked()
        (timer,) = [one for one in threading.enumerate() if isinstance(one, threading.Timer)]
        await anyio.to_thread.run_sync(lambda: timer.function(*timer.args))
"""
    result, _ = run_suite(HANGS + source, "--timeout=90", "--timeout-method=thread")
    result.stderr.fnmatch_lines(["*test_it* timed out.", *SHOWN])
    assert result.ret == 1


def test_unittest_alone_reports_a_guards_failure_as_the_tests_own(run_python):
    done = run_python(
        """
        import asyncio, time, unittest
        from asyncmon.testing import guard

        class Test(unittest.IsolatedAsyncioTestCase):
            def setUp(self):
                self.enterContext(guard(max_blocking=0.3, no_leaks=True))
            async def test_block(self):
                time.sleep(0.6)
            async def test_leak(self):
                self.task = asyncio.create_task(asyncio.sleep(99))
            async def test_passes(self):
                await asyncio.sleep(0)

        unittest.main()
        """,
        check=False,
    )
    assert "FAIL: test_block" in done.stderr
    assert "is still running. It began at script.py:11" in done.stderr
    assert done.stderr.endswith("FAILED (failures=2)\n")


def test_the_plugin_stays_out_of_an_old_pytests_way(run_suite, pytester):
    """pytest 6 has no stash, which this stands in for."""
    pytester.makepyfile(old="import pytest\ndel pytest.StashKey")
    source = """
        def test_it(pytestconfig):
            assert not pytestconfig.pluginmanager.has_plugin("asyncmon")
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        run_suite(source, "-p", "old", "-p", "asyncmon")[0].assert_outcomes(passed=1)
