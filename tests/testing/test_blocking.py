"""max_blocking. Blocks are well over the limit here; benchmarks/guards.py tries 1.3 times it."""

import _thread
import asyncio
import contextlib
import gc
import importlib
import io
import os
import pdb
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from datetime import timedelta

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from asyncmon._probes.stacks import Line
from asyncmon.testing import allow_blocking, guard
from asyncmon.testing._guards import blocking, timing, turns
from asyncmon.testing._guards.allow_list import AllowList
from asyncmon.testing._guards.pauses import Collections
from asyncmon.testing._guards.samples import Sample, typical
from asyncmon.testing._guards.usage import Spent, ThreadUsage, own_time, usage_at_end

pytestmark = pytest.mark.anyio

LIMIT = 0.02
LONG = 0.08
MS = 1_000_000


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def read_socket(seconds):
    near, far = socket.socketpair()
    with near, far, contextlib.suppress(TimeoutError):
        near.settimeout(seconds)
        near.recv(1)


def sleep_until_sampled(sleep=time.sleep):
    """Long enough for a stack, however busy the machine."""
    (timer,) = turns.listeners_here()
    while True:
        sleep(LONG)
        if any(timer._seen()):
            return


def collect(seconds=LONG):
    class Slow:
        def __del__(self):
            compute(seconds)

    garbage = Slow()
    garbage.cycle = garbage
    del garbage
    gc.collect(1)


def time_turns_by(clock, monkeypatch):
    """All of that clock's time is the turn's own, and the sampler takes no look."""

    def usage(*since):
        return ThreadUsage(clock(), clock(), 0, 0, 0, 0)

    monkeypatch.setattr(timing, "real_ns", clock)
    monkeypatch.setattr(timing, "usage_at_start", usage)
    monkeypatch.setattr(timing, "usage_at_end", usage)
    monkeypatch.setattr(timing.TurnTimer, "sample", lambda self: 1.0)


def call_soon(callback):
    try:
        asyncio.get_running_loop().call_soon(callback)
    except RuntimeError:
        sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon(callback)


def blocked(match="The loop was blocked for"):
    return pytest.raises(AssertionError, match=match)


@pytest.mark.parametrize("block", [time.sleep, compute, read_socket])
@pytest.mark.parametrize("in_callback", [False, True])
async def test_any_kind_of_block_is_caught_even_under_the_manual_clock(block, in_callback, clock):
    done = anyio.Event()

    def work():
        block(LONG)
        done.set()

    with blocked(), guard(max_blocking=LIMIT):
        await anyio.lowlevel.checkpoint()
        call_soon(work) if in_callback else work()
        await done.wait()


async def test_the_failure_shows_the_code_that_held_the_loop_and_none_of_the_loops_own():
    with blocked() as failure:
        async with guard(max_blocking=timedelta(milliseconds=20)):
            for _ in range(2):
                sleep_until_sampled()
                await anyio.lowlevel.checkpoint()
    text = str(failure.value)
    assert "(max_blocking is 20 ms). It was the longest of 2 blocks there." in text
    assert "in sleep_until_sampled\n" in text
    assert {line.split('"')[1] for line in text.splitlines() if "File" in line} == {__file__}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_block_that_the_sampler_misses_is_still_reported(monkeypatch):
    def slow():
        time.sleep(LONG)

    monkeypatch.setattr(timing.TurnTimer, "sample", lambda self: 1.0)
    place = f"near .*test_blocking.py:{slow.__code__.co_firstlineno}, by callback .*slow"
    with blocked(place), guard(max_blocking=LIMIT):
        call_soon(slow)
        await asyncio.sleep(0)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_sampled", [True, False])
class TestOddCallbacks:
    @pytest.fixture(autouse=True)
    def sampler(self, is_sampled, monkeypatch):
        if not is_sampled:
            monkeypatch.setattr(timing.TurnTimer, "sample", lambda self: 1.0)

    async def test_one_that_cancels_its_own_handle_is_named(self):
        def tick():
            handle.cancel()
            time.sleep(LONG)

        with blocked("by callback .*tick"), guard(max_blocking=LIMIT):
            handle = asyncio.get_running_loop().call_soon(tick)
            await asyncio.sleep(0)

    async def test_one_that_cannot_be_looked_at_is_reported_and_the_loop_goes_on(self):
        class Proxy:
            def __call__(self):
                self.is_spent = True
                time.sleep(LONG)

            def __getattr__(self, name):
                raise (LookupError if vars(self) else AttributeError)(name)

        with blocked("by unknown code"), guard(max_blocking=LIMIT):
            call_soon(Proxy())
            await asyncio.sleep(0)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does the guard read a file")
class TestTheGuardsOwnReadings:
    def test_they_leave_no_descriptor_open(self):
        async def count():
            return len(os.listdir("/proc/self/fd"))

        def count_on_a_new_thread():
            with start_blocking_portal() as portal:
                return portal.call(count)

        gc.collect()
        bare = count_on_a_new_thread()
        with guard(max_blocking=60):
            assert count_on_a_new_thread() <= bare

    def test_they_call_none_of_a_tests_mocks(self):
        calls = []

        async def main():
            with pytest.MonkeyPatch.context() as patch:
                for name in ("os.open", "os.read", "os.pread", "os.close", "resource.getrusage"):
                    patch.setattr(name, lambda *args: calls.append(args))
                time.sleep(LONG)
                await asyncio.sleep(0)

        with blocked(), guard(max_blocking=LIMIT):
            asyncio.run(main())
        assert calls == []


def test_uvloop_names_a_callback_as_without_a_guard():
    def fail():
        raise KeyError

    async def main():
        loop = asyncio.get_running_loop()
        texts = []
        loop.set_exception_handler(lambda _, context: texts.append(context["message"]))
        texts += [repr(loop.call_soon(fail)), repr(loop.call_later(99, fail))]
        await asyncio.sleep(0)
        return texts

    run = pytest.importorskip("uvloop").run
    bare = run(main(), debug=False)
    with guard(max_blocking=60):
        assert run(main(), debug=False) == bare


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("steps", "verdict"),
    [
        pytest.param(["listed 200"], "unplaced", id="never seen"),
        pytest.param(["listed 200", "other 1 look"], "unplaced", id="seen once it has returned"),
        pytest.param(["listed 90", "other 1 look"] * 5, "unplaced", id="that, again and again"),
        pytest.param(["other 30 look", "listed 200"], "unplaced", id="seen only before it"),
        pytest.param(["listed 200 look", "other 13 look"], "excused", id="seen as it ends"),
        pytest.param(["other 13 look"] * 5, "blocked", id="other code"),
        pytest.param(["listed 200", *["other 13 look"] * 7], "blocked", id="and then other code"),
    ],
)
async def test_with_an_allow_list_only_looks_on_time_can_fail_a_test(steps, verdict, monkeypatch):
    """On a clock that only the steps move. A call that holds the GIL keeps the looks away."""
    now = 1
    look = timing.TurnTimer.sample
    time_turns_by(lambda: now, monkeypatch)
    monkeypatch.setattr(Collections, "time_between", lambda *args: 0)
    watch = blocking.BlockWatch(50 * MS, AllowList(["listed"]))
    await asyncio.sleep(0)
    for step in steps:
        name, milliseconds, *is_seen = step.split()
        now += int(milliseconds) * MS
        if is_seen:
            sample = Sample((Line("app.py", 1, name, "app"),), (name,))
            monkeypatch.setattr(Sample, "of_thread", lambda _, sample=sample: sample)
            look(*turns.listeners_here())
    faults = watch.stop()
    assert bool(faults) == (verdict == "blocked")
    assert watch.was_excused == (verdict == "excused")
    assert bool(watch.longest_unplaced) == (verdict == "unplaced")


async def test_every_turn_is_measured_so_100_of_100_are_caught(monkeypatch):
    """On a clock that only the turns move, just over the limit and just under it."""
    now = 0
    time_turns_by(lambda: now, monkeypatch)
    with blocked(r"for 51\.0 ms.* longest of 100 blocks"), guard(max_blocking=0.05):
        for milliseconds in [51, 49] * 100:
            now += milliseconds * MS
            await anyio.lowlevel.checkpoint()


async def test_many_short_turns_and_waiting_are_no_block():
    async def short():
        compute(0.002)

    async with guard(max_blocking=0.05):
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(short)
        await anyio.sleep(LONG)


async def test_work_on_another_thread_is_no_block():
    async with guard(max_blocking=0.05):
        await anyio.to_thread.run_sync(compute, LONG)


@pytest.mark.parametrize(
    ("after", "own"),
    [
        pytest.param(ThreadUsage(65, 65, 0, 0, 0, 0), 65, id="computing"),
        pytest.param(ThreadUsage(65, 0, 0, 1, 0, 1), 65, id="sleeping"),
        pytest.param(ThreadUsage(95, 0, 0, 1, 30, 1), 65, id="sleeping, then waiting for a core"),
        pytest.param(ThreadUsage(65, 0, 65, 1, 0, 1), 65, id="joining a thread that computes"),
        pytest.param(ThreadUsage(65, 0, 0, 50, 0, 50), 65, id="many short reads"),
        pytest.param(ThreadUsage(200, 20, 0, 0, 180, 9), 20, id="a busy machine"),
        pytest.param(ThreadUsage(200, 20, 0, 0, 0, 0), 20, id="a paused virtual machine"),
        pytest.param(ThreadUsage(201, 1, 200, 41, 0, 41), 1, id="waiting for the GIL"),
        pytest.param(ThreadUsage(201, 1, 50, 41, 0, 41), 1, id="the GIL's holder waits for a core"),
        pytest.param(ThreadUsage(65, 0, 0, None, None, None), 65, id="sleeping, not on Linux"),
        pytest.param(ThreadUsage(201, 1, 200, None, None, None), 1, id="the GIL, not on Linux"),
    ],
)
def test_a_thread_is_blamed_only_for_its_own_time(after, own):
    in_ns = after._replace(
        **{key: (getattr(after, key) or 0) * MS for key in ("wall", "cpu", "others_cpu", "queued")}
    )
    assert own_time(ThreadUsage(0, 0, 0, 0, 0, 0), in_ns, Spent()) == own * MS


def test_the_wait_for_a_core_during_a_pause_hides_no_sleep():
    """An import that ran for 100 ms and queued for 200, and then a sleep of 65."""
    after = ThreadUsage(365 * MS, 100 * MS, 0, 1, 200 * MS, 20)
    paused = Spent(wall=300 * MS, cpu=100 * MS, queued=200 * MS)
    assert own_time(ThreadUsage(0, 0, 0, 0, 0, 0), after, paused) == 65 * MS


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
class TestPauses:
    async def test_a_collection_inside_the_guards_own_code_is_no_block(self, monkeypatch):
        def collect_and_read():
            collect()
            return usage_at_end()

        monkeypatch.setattr(timing, "usage_at_end", collect_and_read)
        with guard(max_blocking=0.05):
            collect()

    async def test_a_collection_is_no_block_and_hides_none(self):
        with guard(max_blocking=0.05):
            collect()
        with blocked(), guard(max_blocking=0.05):
            compute(0.03)
            collect()
            compute(0.03)

    async def test_a_collection_gets_no_blame_for_a_block_beside_it(self):
        with blocked("in sleep_until_sampled") as failure, guard(max_blocking=LIMIT):
            sleep_until_sampled(compute)
            collect(4 * LONG)
        assert "in collect" not in str(failure.value)

    async def test_a_collection_in_allowed_code_is_left_out_once(self):
        with blocked(), guard(max_blocking=0.05):
            with allow_blocking():
                collect()
            compute(0.06)

    async def test_time_in_a_debugger_is_no_block(self):
        class SlowTypist(io.StringIO):
            def readline(self):
                sleep_until_sampled()
                return "continue\n"

        tracer = sys.gettrace()
        debugger = pdb.Pdb(stdin=SlowTypist(), stdout=io.StringIO(), nosigint=True, readrc=False)
        with guard(max_blocking=LIMIT):
            debugger.set_trace()
            sys.settrace(tracer)


def test_ctrl_c_during_a_collection_is_not_swallowed():
    class Garbage:
        __del__ = _thread.interrupt_main  # no Python, which would raise it

    def collect_and_go_on():
        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        gc.collect()
        compute(0.001)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    others = gc.callbacks.copy()
    gc.callbacks[:] = []  # hypothesis has one in Python
    try:
        gc.collect()
        with pytest.raises(KeyboardInterrupt), guard(max_blocking=60):
            collect_and_go_on()
    finally:
        gc.callbacks[:] = others
        signal.signal(signal.SIGINT, earlier)


async def test_a_known_block_can_be_allowed_also_across_awaits_and_in_child_tasks():
    async def child():
        time.sleep(LONG)

    async with guard(max_blocking=0.05):
        with allow_blocking(), allow_blocking():
            time.sleep(LONG)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(child)
            time.sleep(LONG)


@pytest.mark.parametrize("where", ["before", "after", "around", "in another task"])
async def test_an_allowance_covers_nothing_else(where):
    allowed = anyio.Event()
    done = anyio.Event()

    async def other():
        await allowed.wait()
        compute(0.03 * (where == "in another task"))
        done.set()

    with blocked(), guard(max_blocking=LIMIT):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other)
            compute({"before": 0.03, "around": 0.015}.get(where, 0))
            with allow_blocking():
                allowed.set()
                if where != "around":
                    await done.wait()
            compute({"after": 0.03, "around": 0.015}.get(where, 0))


@pytest.mark.parametrize("library", ["asyncio", "uvloop", "trio"])
def test_a_loop_that_starts_inside_the_guard_is_watched_and_other_code_is_not(library):
    module = pytest.importorskip(library)

    async def main():
        time.sleep(LONG)

    with guard(max_blocking=LIMIT):
        time.sleep(0.03)
    with blocked(), guard(max_blocking=LIMIT):
        module.run(main if library == "trio" else main())


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
@pytest.mark.filterwarnings("ignore:It looks like Trio")  # both want the signals' wake-up
def test_a_run_of_trio_inside_a_coroutine_blocks_that_loop(library):
    trio = pytest.importorskip("trio")

    async def main():
        trio.run(trio.sleep, 4 * LONG)

    with blocked(), guard(max_blocking=0.05):
        pytest.importorskip(library).run(main())


@pytest.mark.filterwarnings("ignore:It looks like Trio")
def test_a_run_of_trio_blocks_in_the_guards_first_turn_too():
    trio = pytest.importorskip("trio")

    async def main():
        with blocked(), guard(max_blocking=0.05):
            trio.run(trio.sleep, 4 * LONG)

    asyncio.run(main())


def test_trio_as_a_guest_has_its_own_turns():
    trio = pytest.importorskip("trio")

    async def allowed():
        with allow_blocking():
            await trio.sleep(0)
            time.sleep(4 * LONG)
            await trio.sleep(0)
        return "done"

    async def host():
        loop = asyncio.get_running_loop()
        outcome = loop.create_future()
        trio.lowlevel.start_guest_run(
            allowed,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=outcome.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        return (await outcome).unwrap()

    with guard(max_blocking=2 * LONG):
        assert asyncio.run(host()) == "done"


async def test_each_of_two_guards_has_its_own_limit_and_they_may_end_in_any_order():
    loose = guard(max_blocking=60)
    strict = guard(max_blocking=LIMIT)
    loose.__enter__()
    strict.__enter__()
    loose.__exit__(None, None, None)
    await anyio.lowlevel.checkpoint()
    time.sleep(LONG)
    with blocked():
        strict.__exit__(None, None, None)


class TestOtherThreads:
    @pytest.fixture
    def start_portal(self, anyio_backend_name, anyio_backend_options):
        return lambda: start_blocking_portal(anyio_backend_name, anyio_backend_options)

    @pytest.fixture
    def portal(self, start_portal):
        """A loop that runs before any guard begins."""
        with start_portal() as portal:
            yield portal

    def test_a_loop_that_starts_inside_the_guard_is_timed(self, start_portal):
        where = r"at .*test_blocking.py:\d+, by task .* on thread '"
        with blocked(where), guard(max_blocking=LIMIT), start_portal() as portal:
            portal.call(sleep_until_sampled)

    def test_so_is_one_that_ran_already_and_its_waiting_caller_is_no_block(self, portal):
        with guard(max_blocking=0.05):
            portal.call(anyio.sleep, LONG)
        with blocked(), guard(max_blocking=LIMIT):
            portal.call(compute, LONG)

    def test_a_block_after_the_answer_is_caught(self, portal):
        answered = threading.Event()

        def answer_and_block():
            answered.set()
            compute(LONG)

        with blocked(), guard(max_blocking=LIMIT):
            portal.start_task_soon(answer_and_block)
            answered.wait()

    def test_a_loop_that_stays_blocked_is_reported_once(self, portal, monkeypatch):
        stuck = threading.Event()
        release = threading.Event()

        def block():
            stuck.set()
            release.wait()

        monkeypatch.setattr(blocking, "_PATIENCE", LONG)
        try:
            with blocked("It is still blocked"), guard(max_blocking=LIMIT):
                portal.start_task_soon(block)
                stuck.wait()
            with guard(max_blocking=LIMIT):
                pass
        finally:
            release.set()

    def test_an_allowance_outside_any_loop_covers_a_server_until_it_ends(self, portal):
        asked = threading.Semaphore(0)
        answered = threading.Semaphore(0)

        async def serve():
            for _ in range(2):
                await anyio.to_thread.run_sync(asked.acquire)
                time.sleep(LONG)
                answered.release()

        def request():
            asked.release()
            answered.acquire()

        portal.start_task_soon(serve)
        with blocked() as failure, guard(max_blocking=0.05):
            with allow_blocking():
                request()
            time.sleep(0.001)
            portal.call(anyio.lowlevel.checkpoint)
            request()
        assert str(failure.value).count("The loop was blocked") == 1
        assert "longest of" not in str(failure.value)


class TestImports:
    @pytest.fixture
    def write_module(self, tmp_path, monkeypatch):
        def write(name, source):
            (tmp_path / f"{name}.py").write_text(source)
            importlib.invalidate_caches()
            monkeypatch.setitem(sys.modules, name, None)  # so that it is removed afterwards
            del sys.modules[name]

        monkeypatch.syspath_prepend(tmp_path)
        return write

    async def test_a_first_import_is_no_block_even_if_it_fails_and_hides_none(self, write_module):
        write_module("slow_inner", f"import time; time.sleep({LONG})")
        write_module("slow_outer", f"import slow_inner, time; time.sleep({LONG})")
        write_module("slow_broken", f"import time; time.sleep({LONG}); raise ImportError")
        async with guard(max_blocking=0.05):
            import slow_outer  # noqa: F401
        with blocked(), guard(max_blocking=0.05):
            compute(0.03)
            with pytest.raises(ImportError):
                importlib.import_module("slow_broken")
            compute(0.03)

    def test_a_modules_warning_still_names_its_importer(self, write_module):
        write_module("dated", "import warnings; warnings.warn('old', stacklevel=2)")
        with guard(max_blocking=60), pytest.warns(UserWarning, match="old") as caught:
            import dated  # noqa: F401
        assert caught[0].filename == __file__


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_the_stacks_that_debug_mode_takes_are_no_block_and_hide_none(library, monkeypatch):
    async def main(seconds):
        with monkeypatch.context() as patch:  # as if each stack were deep
            patch.setattr("linecache.checkcache", lambda file: compute(0.005))
            compute(seconds)
            for _ in range(4):
                asyncio.get_running_loop().call_soon(int)
                asyncio.Future()
            compute(seconds)

    run = pytest.importorskip(library).run
    with guard(max_blocking=0.05):
        run(main(0), debug=True)
    with blocked(), guard(max_blocking=0.05):
        run(main(0.03), debug=True)


def test_a_program_sees_its_own_stack_as_without_a_guard():
    class Summary(traceback.StackSummary):
        pass

    def look():
        stack = Summary.extract(traceback.walk_stack(None), limit=1)
        return type(stack), stack[0].name

    bare = look()
    with guard(max_blocking=60):
        assert look() == bare


def sample_of(*numbers):
    lines = tuple(Line("app.py", number, "f", "app") for number in numbers)
    return Sample(lines, ("f",) * len(lines))


@pytest.mark.parametrize(
    ("seen", "blamed"),
    [
        pytest.param({(1, 2, 3): 40, (1, 4): 10}, (1, 2, 3), id="one call"),
        pytest.param({(1, 2, 3): 70, (1, 4, 5): 60}, (1, 2, 3), id="two blocks"),
        pytest.param({(1, 2, 3): 20, (1, 4, 5): 15, (1, 6): 15}, (1, 2), id="spread out"),
        pytest.param({(1,): 40, (1, 2): 10}, (1,), id="in the caller itself"),
    ],
)
def test_the_blame_goes_as_deep_as_most_of_the_time(seen, blamed):
    samples = Counter({sample_of(*numbers): time for numbers, time in seen.items()})
    assert typical(samples, 50) == sample_of(*blamed)


def test_a_function_that_has_only_just_begun_is_not_blamed():
    def innocent():
        pass

    def stop_at_entry(frame, event, argument):
        if frame.f_code is innocent.__code__ and event == "call":
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("asyncmon._probes.stacks.thread_frames", lambda _: [caller, frame])
                names.extend(Sample.of_thread(0).names)

    names = []
    caller = sys._getframe()
    sys.setprofile(stop_at_entry)
    try:
        innocent()
    finally:
        sys.setprofile(None)
    assert names == [caller.f_code.co_qualname]


@pytest.mark.parametrize(
    ("glob", "is_allowed"),
    [
        *[(glob, True) for glob in ("shop", "shop.cache", "shop.*", "shop.cache.Cache", "*.load")],
        *[(glob, True) for glob in ("shop.cache:Cache.load", "Cache.load", "load", "lo*")],
        *[(glob, False) for glob in ("sho", "cache", "shop.cache.load", "shop.db.*", "Load")],
    ],
)
def test_a_glob_names_a_package_a_module_a_class_or_a_function(glob, is_allowed):
    assert AllowList([glob]).allows("shop.cache", "Cache.load") == is_allowed


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_blocking": 0}, ValueError, "max_blocking=0 is out of range.*None for no limit"),
        ({"max_blocking": "50ms"}, TypeError, "max_blocking='50ms' is no duration"),
        ({"no_leaks": "yes"}, TypeError, "no_leaks must be True or False, not 'yes'"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        guard(**options)
