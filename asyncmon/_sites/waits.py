"""What a stack waits for, by the functions that it is in."""

import enum
import weakref
from typing import NamedTuple

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._sites.places import Site, site_of
from asyncmon._sites.stack import Stack


class For(enum.Enum):
    NOTHING = enum.auto()  # it computes
    OUTSIDE = enum.auto()  # a socket, a disk or a sleep
    LIMIT = enum.auto()  # its turn at a semaphore, a lock or a pool of connections
    TASKS = enum.auto()  # the event loop has no work
    TURN = enum.auto()  # a task is ready, and the loop is not
    OTHERS = enum.auto()  # other tasks or threads, to end
    SIGNAL = enum.auto()  # an event or a future
    ITEM = enum.auto()  # something from a queue
    ROOM = enum.auto()  # room in a queue, or its end
    POOL = enum.auto()  # the workers of a pool
    LOADER = enum.auto()
    CHILD = enum.auto()  # a process
    RANKS = enum.auto()
    WORK = enum.auto()  # it is a worker that has none


QUEUES = (For.ITEM, For.ROOM)


class Wait(NamedTuple):
    what: For
    limit: str = ""  # its name, in a sentence
    advice: str = ""


_RAISE = "Raise its limit, if what lies behind it can take more."
_LOCK = Wait(For.LIMIT, "a lock", "Hold it for less time.")
_SEMAPHORE = Wait(For.LIMIT, "a semaphore", _RAISE)
_CONNECTIONS = "Raise {}, if the server can take more."
_AIOHTTP = Wait(
    For.LIMIT, "aiohttp's connection pool", _CONNECTIONS.format("the connector's limit")
)
_HTTPX = Wait(For.LIMIT, "httpx's connection pool", _CONNECTIONS.format("max_connections"))
_URLLIB3 = Wait(For.LIMIT, "urllib3's connection pool", _CONNECTIONS.format("its maxsize"))
_DATABASE = Wait(For.LIMIT, "a pool of database connections", _CONNECTIONS.format("its size"))

# By package and function. The outermost match counts, wherever it is below the user's line.
_ANYWHERE = {
    "aiohttp BaseConnector._wait_for_available_connection": _AIOHTTP,
    "httpcore AsyncPoolRequest.wait_for_connection": _HTTPX,
    "httpcore PoolRequest.wait_for_connection": _HTTPX,
    "httpcore AsyncLock.__aenter__": _HTTPX,  # for a connection that it has given to several
    "httpcore AsyncHTTP2Connection._receive_events": Wait(For.OUTSIDE),  # one reads for all
    "urllib3 HTTPConnectionPool._get_conn": _URLLIB3,
    "sqlalchemy Queue.get": _DATABASE,
    "asyncio Semaphore.acquire": _SEMAPHORE,
    "anyio Semaphore.acquire": _SEMAPHORE,
    "trio Semaphore.acquire": _SEMAPHORE,
    "threading Semaphore.acquire": _SEMAPHORE,
    "anyio CapacityLimiter.acquire_on_behalf_of": Wait(For.LIMIT, "a capacity limiter", _RAISE),
    "trio CapacityLimiter.acquire_on_behalf_of": Wait(For.LIMIT, "a capacity limiter", _RAISE),
    "asyncio Lock.acquire": _LOCK,
    "anyio Lock.acquire": _LOCK,
    "trio _LockImpl.acquire": _LOCK,
    "logging Handler.acquire": Wait(For.LIMIT, "the lock of a log handler", "Log less."),
    "torch _MultiProcessingDataLoaderIter._get_data": Wait(For.LOADER),
    "concurrent Future.result": Wait(For.POOL),
    "concurrent as_completed": Wait(For.POOL),
    "concurrent wait": Wait(For.POOL),
    "concurrent Executor.__exit__": Wait(For.POOL),
    "concurrent ThreadPoolExecutor.shutdown": Wait(For.POOL),
    "concurrent ProcessPoolExecutor.shutdown": Wait(For.POOL),
    "multiprocessing ApplyResult.wait": Wait(For.POOL),
    "multiprocessing IMapIterator.next": Wait(For.POOL),
    "multiprocessing Pool.join": Wait(For.POOL),
    "joblib Parallel._retrieve": Wait(For.POOL),
    "multiprocessing BaseProcess.join": Wait(For.CHILD),
    "multiprocessing Queue.get": Wait(For.CHILD),
    "multiprocessing Queue.put": Wait(For.CHILD),
    "multiprocessing _ConnectionBase.recv": Wait(For.CHILD),
    "torch ProcessContext.join": Wait(For.CHILD),
    "subprocess Popen.wait": Wait(For.CHILD),
    "subprocess Popen.communicate": Wait(For.CHILD),
    "asyncio Process.wait": Wait(For.CHILD),
    "asyncio Process.communicate": Wait(For.CHILD),
    "anyio run_process": Wait(For.CHILD),
    "anyio Process.wait": Wait(For.CHILD),
    "trio run_process": Wait(For.CHILD),
    "trio _run_process": Wait(For.CHILD),
    "trio Process.wait": Wait(For.CHILD),
    "threading Thread.join": Wait(For.OTHERS),
    "threading _shutdown": Wait(For.OTHERS),
    "asyncio _wait": Wait(For.OTHERS),
    "asyncio as_completed.<locals>._wait_for_one": Wait(For.OTHERS),
    "asyncio _AsCompletedIterator._wait_for_one": Wait(For.OTHERS),
    "asyncio TaskGroup.__aexit__": Wait(For.OTHERS),
    "anyio TaskGroup.__aexit__": Wait(For.OTHERS),
    "trio NurseryManager.__aexit__": Wait(For.OTHERS),
}
# These count only as the innermost function of their library, as it waits in them for a limit too.
_THREAD_CALLS = {"AsyncIOBackend.run_sync_in_worker_thread", "to_thread_run_sync"}
# These count only if the user's code calls them. Libraries wait in them for the outside.
_DIRECTLY = {
    "sleep": For.OUTSIDE,
    "sleep_until": For.OUTSIDE,
    "Queue.get": For.ITEM,
    "MemoryObjectReceiveStream.receive": For.ITEM,
    "MemoryReceiveChannel.receive": For.ITEM,
    "Queue.put": For.ROOM,
    "Queue.join": For.ROOM,
    "MemoryObjectSendStream.send": For.ROOM,
    "MemorySendChannel.send": For.ROOM,
    "Event.wait": For.SIGNAL,
    "Condition.wait": For.SIGNAL,
    "Barrier.wait": For.OTHERS,
    "sleep_forever": For.SIGNAL,
    "Server.serve_forever": For.SIGNAL,
}
# By the function of asyncio's in which they wait. SQLAlchemy's own frames are in a greenlet.
_DATABASE_POOLS = {
    "Queue.get": ("asyncpg.pool", "sqlalchemy"),
    "Condition.wait": ("aiomysql.pool", "psycopg_pool"),
    "Event.wait": ("psycopg_pool",),
}
_PRIMITIVES = {"anyio", "asyncio", "queue", "threading", "trio"}
_WORKERS_LOOPS = {"_worker_loop", "_process_worker", "worker"}
_FETCHING_WORK = ("multiprocessing.queues", "joblib.externals.loky.backend.queues")
_LOOP_CALLS = ("run_forever", "run_until_complete")

_waits: weakref.WeakKeyDictionary[Stack, Wait] = weakref.WeakKeyDictionary()


def wait_of(stack: Stack) -> Wait:
    if stack not in _waits:
        _waits[stack] = _find_wait(stack, site_of(stack))
    return _waits[stack]


def waits_for_free_thread(stack: Stack) -> bool:
    return _is_offloading(site_of(stack)) and wait_of(stack).what is For.LIMIT


def is_in_loader(stack: Stack) -> bool:
    return any(line.module == "torch.utils.data._utils.worker" for line in stack.lines[:4])


def _find_wait(stack: Stack, site: Site) -> Wait:
    if stack.state == "running":
        return Wait(For.NOTHING)
    if stack.end == "gil":
        return Wait(For.OUTSIDE)
    if stack.end == "turn":
        return Wait(For.TURN)
    if stack.end == "loop" or (not site.below and site.verb in _LOOP_CALLS):
        return Wait(For.TASKS)
    if not site.is_users and _has_no_work(stack):
        return Wait(For.WORK)
    if any(map(_is_collective, site.below)):
        return Wait(For.RANKS)
    for line in site.below:
        if known := _ANYWHERE.get(f"{_package(line)} {line.qualified_name}"):
            is_for_thread = known.what is For.OTHERS and _is_offloading(site)
            return Wait(For.POOL) if is_for_thread else known
    if stack.end == "executor" or _is_offloading(site):
        return Wait(For.POOL)
    if stack.end == "tasks" or _is_calling_next(site):
        return Wait(For.OTHERS)
    if site.below and _package(site.below[-1]) == "asyncio" and _is_database_pool(site.below):
        return _DATABASE
    return _direct_wait(stack, site)


def _direct_wait(stack: Stack, site: Site) -> Wait:
    for line in site.below:
        if _package(line) not in _PRIMITIVES:
            break
        if what := _DIRECTLY.get(line.qualified_name):
            return Wait(what)
    if site.below or not site.is_users:
        return Wait(For.OUTSIDE)
    # The rest wait in C, with no frame.
    if stack.state == "awaiting":
        return Wait(For.OUTSIDE if "sock_" in site.call else For.SIGNAL)
    if site.call.startswith("with ") or site.verb == "acquire":
        return _LOCK
    if site.verb == "get" and "." in site.call:
        return Wait(For.ITEM)
    return Wait(For.CHILD if site.call in ("os.wait", "os.waitpid", "os.system") else For.OUTSIDE)


def _has_no_work(stack: Stack) -> bool:
    names = [line.qualified_name for line in stack.lines]
    if stack.actor == "worker":
        is_pools_own = all(_package(line) in {*_PRIMITIVES, "concurrent"} for line in stack.lines)
        return (is_pools_own and "_WorkItem.run" not in names) or names[-1:] == ["worker"]
    calls = zip(stack.lines[:4], stack.lines[1:], strict=False)
    return any(
        caller.qualified_name in _WORKERS_LOOPS and called.module in _FETCHING_WORK
        for caller, called in calls
    )


def _is_offloading(site: Site) -> bool:
    return any(line.qualified_name in _THREAD_CALLS for line in site.below)


def _is_calling_next(site: Site) -> bool:
    """Whether a middleware waits for the rest of the app, which Starlette runs in another task."""
    return any(line.module == "starlette.middleware.base" for line in site.below[:1])


def _is_collective(line: CodeLine) -> bool:
    is_start_up = line.function == "init_process_group"
    return line.module == "torch.distributed.distributed_c10d" or is_start_up


def _is_database_pool(below: tuple[CodeLine, ...]) -> bool:
    pools = _DATABASE_POOLS.get(below[-1].qualified_name, ())
    return any(line.module.startswith(pools) for line in below)


def _package(line: CodeLine) -> str:
    package = line.module.partition(".")[0]
    return "httpcore" if package == "httpcore2" else package
