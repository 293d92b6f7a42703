"""The test guards: what they cost a suite, what they catch, and how blockbuster and pyleak compare.

Name the parts to run, from cost, accuracy and peers. The default is all of them.
"""

import asyncio
import contextlib
import functools
import gc
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import anyio

import asyncmon
from asyncmon.testing import guard, manual_clock

LIMIT = 0.05
BLOCK = 1.3 * LIMIT
LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


# What the guards cost

# Two processes that run the same suite differ by more than the target. So one process runs batches
# of 20 tests, in turn with the guards and with all of asyncmon's hooks and patches taken out.
CONFTEST = """
import statistics, time

def pytest_runtestloop(session):
    from asyncmon.testing._guards.patches import Patches
    manager = session.config.pluginmanager
    plugins = {name: manager.get_plugin(name) for name in ("asyncmon-hooks", "asyncmon-guards")}

    def run_batch(first):
        began = time.process_time()
        for index in range(first, first + 20):
            item, after = [*session.items[index : index + 2], None][:2]
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=after)
        return time.process_time() - began

    ratios = []
    for first in range(0, len(session.items), 40):
        guarded = run_batch(first)
        for name in plugins:
            manager.unregister(name=name)
        Patches.keep(False)
        ratios.append(guarded / run_batch(first + 20))
        for name, plugin in plugins.items():
            manager.register(plugin, name)
    print("\\nratio", statistics.median(ratios))
    return True
"""
WEB_APP = """
import pytest
from aiohttp import test_utils, web

@pytest.fixture
async def client():
    orders = []
    async def add(request):
        orders.append(await request.json())
        return web.json_response({"id": len(orders) - 1})
    async def get(request):
        return web.json_response(orders[int(request.match_info["id"])])
    app = web.Application()
    app.add_routes([web.post("/orders", add), web.get("/orders/{id}", get)])
    async with test_utils.TestClient(test_utils.TestServer(app, host="127.0.0.1")) as client:
        yield client

@pytest.mark.parametrize("n", range(800))
async def test_it(client, n):
    added = await (await client.post("/orders", json={"cents": n})).json()
    assert await (await client.get(f"/orders/{added['id']}")).json() == {"cents": n}
"""
SERVICE = """
import asyncio, json, pytest

@pytest.fixture
async def port():
    async def serve(reader, writer):
        async for line in reader:
            writer.write(json.dumps({"total": sum(json.loads(line))}).encode() + b"\\n")
        writer.close()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1]

async def client(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for size in range(5):
        writer.write(json.dumps([1] * size).encode() + b"\\n")
        assert json.loads(await reader.readline()) == {"total": size}
    writer.write_eof()
    await reader.read()
    writer.close()

@pytest.mark.parametrize("n", range(800))
async def test_it(port, n):
    await asyncio.gather(*(client(port) for _ in range(3)))
"""
EMPTY = """
import pytest

@pytest.mark.parametrize("n", range(2000))
async def test_it(n):
    pass
"""
SWITCHES = """
import asyncio, pytest

async def switch():
    for _ in range(10):
        await asyncio.sleep(0)

@pytest.mark.parametrize("n", range(400))
async def test_it(n):
    await asyncio.gather(*(switch() for _ in range(100)))
"""
INI = """
[pytest]
addopts = -q -p no:cacheprovider -p asyncio -p anyio -p asyncmon
asyncio_mode = auto
asyncio_default_fixture_loop_scope = function
asyncmon_max_blocking = 0.1
asyncmon_no_leaks = true
"""
IMPORT = """
import anyio.pytest_plugin, asyncio, pytest, time
began = time.perf_counter()
import asyncmon.testing
print(time.perf_counter() - began)
"""


def run_python(*args: str, **options: Any) -> str:
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def slowdown(source: str) -> float:
    """The median ratio of the batches' CPU time, which includes that of the guards' thread."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").write_text(INI)
        Path(folder, "conftest.py").write_text(CONFTEST)
        Path(folder, "test_it.py").write_text(source)
        only_these_plugins = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        output = run_python("-m", "pytest", cwd=folder, env=only_these_plugins)
    return float(output.rpartition("ratio ")[2].split()[0])


def cost() -> None:
    suites = {
        "an aiohttp app, two requests a test": WEB_APP,
        "three clients of a bare socket server": SERVICE,
        "empty tests": EMPTY,
        "nothing but task switches": SWITCHES,
    }
    for title, source in suites.items():
        ratio = slowdown(source)
        is_met = ratio <= 1.1
        print(f"both guards, {title}: {ratio:.2f}x (target 1.10x: {verdict(is_met)})")
    seconds = min(float(run_python("-c", IMPORT)) for _ in range(3))
    print(f"importing asyncmon for the guards, once a process: {seconds:.2f} s")


# What max_blocking catches, and what it should not


def compute(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def read_socket(seconds: float) -> None:
    near, far = socket.socketpair()
    with near, far, contextlib.suppress(TimeoutError):
        near.settimeout(seconds)
        near.recv(1)


async def in_task(work: Callable[[], object]) -> None:
    await anyio.lowlevel.checkpoint()
    work()


async def in_callback(work: Callable[[], object]) -> None:
    done = anyio.Event()
    token = anyio.lowlevel.current_token().native_token
    schedule = getattr(token, "call_soon", None) or token.run_sync_soon

    def callback() -> None:
        work()
        done.set()

    schedule(callback)
    await done.wait()


async def is_reported(scenario: Callable[[], Awaitable[None]]) -> bool:
    try:
        async with guard(max_blocking=LIMIT):
            await scenario()
    except AssertionError:
        return True
    return False


def count_caught(blocks: int) -> int:
    """Blocks of each kind in turn: in a task or a callback, on each loop, with either clock."""
    ways = itertools.product(
        (contextlib.nullcontext, manual_clock),
        (in_task, in_callback),
        LOOPS,
        (time.sleep, compute, read_socket),
    )
    caught = 0
    for clock, place, (loop, options), block in itertools.islice(itertools.cycle(ways), blocks):
        scenario = functools.partial(place, functools.partial(block, BLOCK))
        with clock():
            caught += anyio.run(is_reported, scenario, backend=loop, backend_options=options)
    return caught


async def harmless_turn() -> tuple[bool, bool]:
    """Whether a turn that computes for half the limit is reported, and is too long by the clock."""
    took = 0.0

    async def scenario() -> None:
        nonlocal took
        began = time.perf_counter()
        compute(LIMIT / 2)
        took = time.perf_counter() - began

    return await is_reported(scenario), took > LIMIT


@contextlib.contextmanager
def busy_machine() -> Iterator[None]:
    """Three spinning processes for each core, which end by themselves if this one is killed."""
    spin = "import time\nend = time.time() + 60\nprint(flush=True)\nwhile time.time() < end: pass"
    command = [sys.executable, "-c", spin]
    with contextlib.ExitStack() as stack:
        for _ in range(3 * (os.cpu_count() or 1)):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def accuracy() -> None:
    caught = count_caught(100)
    print(
        f"blocks of 1.3x the limit: {caught} of 100 caught (target 100: {verdict(caught == 100)})"
    )
    with busy_machine():
        turns = [asyncio.run(harmless_turn()) for _ in range(100)]
        caught = count_caught(36)
    alarms = sum(was_reported for was_reported, _ in turns)
    late = sum(was_late for _, was_late in turns)
    print(
        f"busy machine, turns of half the limit: {alarms} of 100 false alarms "
        f"(target 0: {verdict(alarms == 0)}); the wall clock alone would give {late}"
    )
    print(f"busy machine, blocks of 1.3x the limit: {caught} of 36 caught")


# The same planted faults, beside the peers

Cleanup = contextlib.ExitStack
kept: list[object] = []


async def sleep_in_a_task(_: Cleanup) -> None:
    await in_task(lambda: time.sleep(BLOCK))


async def sleep_in_a_callback(_: Cleanup) -> None:
    done = asyncio.Event()
    asyncio.get_running_loop().call_soon(lambda: time.sleep(BLOCK))
    asyncio.get_running_loop().call_soon(done.set)
    await done.wait()


async def computation(_: Cleanup) -> None:
    await in_task(lambda: compute(BLOCK))


async def read_from_a_socket(_: Cleanup) -> None:
    await in_task(lambda: read_socket(BLOCK))


async def leaked_task(cleanup: Cleanup) -> None:
    cleanup.callback(asyncio.create_task(asyncio.sleep(60)).cancel)


async def leaked_thread(cleanup: Cleanup) -> None:
    done = threading.Event()
    cleanup.callback(done.set)
    threading.Thread(target=done.wait).start()


async def exception_that_nobody_retrieves(cleanup: Cleanup) -> None:
    async def fail() -> None:
        raise ValueError

    task = asyncio.create_task(fail())
    cleanup.callback(task.exception)
    await asyncio.wait([task])


async def timed_block_left_open(cleanup: Cleanup) -> None:
    cleanup.enter_context(asyncmon.timer("query"))


async def many_short_callbacks(_: Cleanup) -> None:
    for _ in range(100):
        asyncio.get_running_loop().call_soon(compute, 0.001)
    await asyncio.sleep(0)


async def computation_on_a_thread(_: Cleanup) -> None:
    await asyncio.to_thread(compute, 2 * LIMIT)


async def pause_of_the_collector(_: Cleanup) -> None:
    await in_task(gc.collect)


async def quick_read_of_a_small_file(_: Cleanup) -> None:
    await in_task(Path(__file__).read_bytes)


FAULTS = [
    sleep_in_a_task,
    sleep_in_a_callback,
    computation,
    read_from_a_socket,
    leaked_task,
    leaked_thread,
    exception_that_nobody_retrieves,
    timed_block_left_open,
]
HARMLESS = [
    many_short_callbacks,
    computation_on_a_thread,
    pause_of_the_collector,
    quick_read_of_a_small_file,
]


@contextlib.asynccontextmanager
async def with_blockbuster() -> AsyncIterator[None]:
    """It raises at the call, so a callback's error is passed on as anyio's plugin would."""
    from blockbuster import blockbuster_ctx

    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda _, c: errors.append(c["exception"]))
    with blockbuster_ctx():
        yield
    if errors:
        raise errors[0]


def with_pyleak() -> Any:
    """What its pytest marker sets up, with the same limit."""
    from pyleak.combined import CombinedLeakDetector, PyLeakConfig
    from pyleak.utils import CallerContext

    caller = CallerContext(filename=__file__, name="test", lineno=None, files={__file__})
    return CombinedLeakDetector(PyLeakConfig(blocking_threshold=LIMIT), True, caller)


TOOLS: dict[str, Callable[[], Any]] = {
    "asyncmon": lambda: guard(max_blocking=LIMIT, no_leaks=True),
    "blockbuster": with_blockbuster,
    "pyleak": with_pyleak,
}
FAILURES = {"AssertionError", "BlockingError", "PyleakExceptionGroup"}


async def fails(tool: str, scenario: Callable[[Cleanup], Awaitable[None]], delay: float) -> bool:
    with Cleanup() as cleanup:
        try:
            async with TOOLS[tool]():
                await asyncio.sleep(delay)  # so that the fault meets a poller at any phase
                await scenario(cleanup)
        except Exception as error:
            if type(error).__name__ not in FAILURES:
                raise
            return True
    return False


def row(title: str, cells: list[Any]) -> str:
    return f"{title:34}" + "".join(f"{cell:>13}" for cell in cells)


def peers() -> None:
    tools = [name for name in TOOLS if importlib.util.find_spec(name)]
    if missing := TOOLS.keys() - tools:
        print(f"not installed, so left out: {', '.join(sorted(missing))}")
    print(row("tests failed, of 10", tools))
    for scenario in FAULTS + HARMLESS:
        if scenario is pause_of_the_collector:
            kept.extend([] for _ in range(2_000_000))
        counts = [
            sum(asyncio.run(fails(tool, scenario, ms / 1000)) for ms in range(1, 11))
            for tool in tools
        ]
        kept.clear()
        is_met = counts[0] == (10 if scenario in FAULTS else 0)
        title = scenario.__name__.replace("_", " ")
        print(f"{row(title, counts)}   {verdict(is_met)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cost, accuracy, peers)}
    for name in sys.argv[1:] or parts:
        parts[name]()
