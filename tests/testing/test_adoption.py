"""--asyncmon-guards, asyncmon_allow_blocking and the closing summary."""

from types import SimpleNamespace

import pytest

from asyncmon.testing._guards.faults import BLOCK, Fault
from asyncmon.testing._pytest.summary import Verdict, summarize

SHOP = """
import asyncio, time

def load_config():
    time.sleep(0.4)

class Legacy:
    def load(self):
        load_config()

async def start_polling():
    start_polling.task = asyncio.create_task(asyncio.sleep(99))
"""

# With no guard, each of these passes or is skipped.
SUITE = """
import asyncio, gc, os, unittest, weakref
import pytest, shop
from anyio.from_thread import start_blocking_portal

async def handle():
    shop.load_config()

async def lose(held=None):
    raise KeyError

def test_blocks_on_a_portal(monkeypatch):
    monkeypatch.chdir(os.sep)
    with start_blocking_portal() as portal:
        portal.call(handle)

class TestCase(unittest.IsolatedAsyncioTestCase):
    async def test_blocks_in_unittest(self):
        await handle()

@pytest.mark.asyncmon(no_leaks=True)
def test_leaks_a_task():
    asyncio.run(shop.start_polling())

def test_leaks_and_expects_the_report():
    async def main():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: heard.append(context["message"]))
        held = set()
        freed = weakref.ref(held)
        asyncio.create_task(lose(held))
        del held
        await asyncio.sleep(0)
        gc.collect()
        return freed() is None
    heard = []
    assert asyncio.run(main())
    assert heard == ["Task exception was never retrieved"]

def test_has_no_loop():
    pass

def test_is_skipped():
    pytest.skip()
"""
LIMIT = "-o", "asyncmon_max_blocking=0.2"


@pytest.fixture(autouse=True)
def shop(pytester):
    pytester.makepyfile(shop=SHOP)


def assert_summarized(result):
    result.stdout.fnmatch_lines(
        [
            "*= asyncmon guards =*",
            "5 guarded tests: 2 blocked a loop, 2 leaked.",
            "No loop was timed in 1 test.",
            "",
            "Blocks, at 1 line:",
            "  shop.py:4: up to *s, in shop.load_config",
            "      time.sleep(0.4)",
            "      2 tests, such as test_it.py::*test_blocks_*",
            "",
            "Leaks, at 2 lines:",
            "  shop.py:11: a task is still running",
            "      start_polling.task = asyncio.create_task(asyncio.sleep(99))",
            "      1 test: test_it.py::test_leaks_a_task",
            "  test_it.py:*: a task raised KeyError, which nobody retrieved",
        ],
        consecutive=True,
    )


def test_warn_changes_no_outcome_and_lists_each_line_once_also_under_xdist(run_suite):
    result, _ = run_suite(SUITE, "--asyncmon-guards=warn", *LIMIT, "-n2", "-Werror", "-pno:asyncio")
    result.assert_outcomes(passed=5, skipped=1)
    assert result.ret == 0
    assert_summarized(result)


def test_fail_fails_the_same_tests(run_suite):
    result, outcomes = run_suite(SUITE, "--asyncmon-guards=fail", *LIMIT)
    result.assert_outcomes(passed=1, failed=4, skipped=1)
    assert_summarized(result)
    assert "shop.py:4, by task" in outcomes["test_blocks_on_a_portal"]
    assert outcomes["test_leaks_and_expects_the_report"].startswith("failure: Task ")


def test_off_overrides_the_ini_file_and_markers(run_suite):
    result, _ = run_suite(SUITE, "--asyncmon-guards=off", *LIMIT)
    result.assert_outcomes(passed=5, skipped=1)
    result.stdout.no_fnmatch_line("*guarded test*")


def test_warn_gives_a_loop_no_further_turn_and_ends_no_timed_block(run_suite):
    source = """
        import asyncio, asyncmon

        def test_a_closing_loop_cancels_what_is_left():
            async def count():
                for _ in range(10):
                    await asyncio.sleep(0)
            async def main():
                return asyncio.create_task(count())
            assert asyncio.run(main()).cancelled()

        def test_one_begins():
            asyncmon.timer("long").start()

        def test_the_next_sees_it():
            assert len(asyncmon.in_flight()) == 1
    """
    result, _ = run_suite(source, "--asyncmon-guards=warn")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["asyncmon guards: warn, max_blocking=0.05, no_leaks=True", "*one that was about to end*"]
    )


def test_a_listed_function_may_block_but_the_rest_of_its_turn_may_not(run_suite, pytester):
    pytester.makeini("[pytest]\nasyncmon_allow_blocking =\n  other.*,\n  shop.Legacy.lo*")
    source = """
        import asyncio, time, shop

        async def test_listed():
            shop.Legacy().load()

        async def test_and_more():
            shop.Legacy().load()
            shop.Legacy().load()
            time.sleep(0.6)

        async def test_not_through_it():
            shop.load_config()
    """
    result, outcomes = run_suite(source, *LIMIT, "--asyncio-mode=auto")
    assert outcomes["test_listed"] == ""
    assert " at test_it.py:9, " in outcomes["test_and_more"]
    assert " at shop.py:4, " in outcomes["test_not_through_it"]
    result.stdout.fnmatch_lines(["asyncmon_allow_blocking excused a block in 1 test."])


def test_a_block_that_may_have_been_allowed_fails_nothing_and_blames_no_line(run_suite):
    source = """
        import asyncio, shop
        from asyncmon.testing._guards.timing import TurnTimer

        TurnTimer.sample = lambda self: 1.0  # as if the call held the GIL

        async def test_unseen():
            shop.load_config()
            await asyncio.sleep(0)
    """
    allow = "-o", "asyncmon_allow_blocking=load_config"
    result, _ = run_suite(source, *LIMIT, *allow, "--asyncio-mode=auto")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        [
            "1 guarded test: 1 could not be judged.",
            "The guard cannot know where these blocked*",
            "  test_it.py::test_unseen: up to *s",
        ]
    )
    result.stdout.no_fnmatch_line("*.py:[0-9]*")


def test_ctrl_c_leaves_the_summary_of_the_tests_so_far(run_suite):
    source = """
        import asyncio, shop

        def test_first():
            asyncio.run(shop.start_polling())

        def test_interrupted():
            raise KeyboardInterrupt
    """
    result, _ = run_suite(source, "--asyncmon-guards=warn")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["1 guarded test: 1 leaked."])


@pytest.mark.parametrize("glob", ["shop/config.py", "config.py", "config.py::load"])
def test_a_file_in_place_of_a_module_is_refused(pytester, glob):
    with pytest.raises(pytest.UsageError, match=f"{glob}' is a file; name a module"):
        pytester.parseconfigure("-o", f"asyncmon_allow_blocking={glob}", "-p", "no:asyncio")


def test_the_summary_of_thousands_of_tests_is_short_and_starts_with_the_commonest_line():
    reports = []
    for number in range(3000):
        line = 7 if number % 2 else number + 100
        fault = Fault(BLOCK, "app\x1b.py", line, "", number / 1000, "app.load")
        report = SimpleNamespace(nodeid=f"test_it.py::test[{number}]")
        Verdict([fault], saw_no_loop=False, was_excused=False).attach_to(report)
        reports.append(report)
    lines = summarize(reports, only_warns=True, is_whole=False)
    assert len(lines) < 30
    assert lines[2:5] == [
        "Blocks, at 1,501 lines:",
        "  app\\x1b.py:7: up to 3.00 s, in app.load",
        "      1,500 tests, such as test_it.py::test[2999]",
    ]
    assert "  And 1,491 more, which -vv lists." in lines
    assert len(summarize(reports, only_warns=True, is_whole=True)) > 3000
