"""Slow requests with the real FastAPI. The tests move the clock, and take each look."""

import asyncio
import concurrent.futures
import contextlib
import copy
import gc
import linecache
import threading
import time
import weakref
from collections import Counter

import anyio
import pytest
import structlog

import asyncmon as mon
from asyncmon._probes import stacks
from asyncmon._probes.sampling.window import CodeLine
from asyncmon._runtime.loops import current_loop
from asyncmon._sites.stack import Stack
from asyncmon.integrations.asgi import AsyncmonMiddleware
from asyncmon.integrations.asgi._looks import looks
from asyncmon.integrations.asgi._whereabouts import _line_of
from asyncmon.runs import load
from asyncmon.sinks import JsonlSink

fastapi = pytest.importorskip("fastapi")
httpx = pytest.importorskip("httpx")

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not stacks.can_look_often(), reason="without the GIL there are no looks"),
]
only_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Shop:
    def __init__(self, bus, clock):
        self.bus, self.clock = bus, clock
        self.app = fastapi.FastAPI()
        self.release = threading.Event()

    def wrap(self, has_http_middleware=False, **options):
        if has_http_middleware:

            @self.app.middleware("http")
            async def passing_on(request, call_next):
                return await call_next(request)

        self.app.add_middleware(AsyncmonMiddleware, bus=self.bus, **options)

    async def get(self, path):
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://shop") as client:
            return await client.get(path)

    @contextlib.asynccontextmanager
    async def getting(self, *paths):
        async with anyio.create_task_group() as group:
            for path in paths:
                group.start_soon(self.get, path)
            try:
                yield
            finally:
                self.release.set()

    def look_now(self, seconds):
        self.clock.advance(seconds)
        thread = threading.Thread(target=looks._look, args=[0])
        thread.start()
        thread.join()

    async def look(self, seconds, once=lambda: True):
        """After so many seconds, with the loop idle."""
        while not once() or looks._pinged:
            await anyio.sleep(0.001)
        await anyio.wait_all_tasks_blocked()
        self.look_now(seconds)

    def slow(self):
        with mon.testing.capture("asyncmon.request.slow", bus=self.bus) as captured:
            self.clock.advance(10)
            self.bus.flush()
        return list(captured)


@pytest.fixture
def shop(bus, clock, monkeypatch):
    monkeypatch.setattr(looks, "_start", lambda: None)
    while looks._has_thread.locked():  # an earlier test's thread would look too
        monkeypatch.setattr("asyncmon.integrations.asgi._looks._LINGER_NS", 0)
        threading.Event().wait(0.01)
    looks.reset()
    yield Shop(bus, clock)
    looks.reset()


def is_at_a_job(frames):
    names = [frame.f_code.co_qualname for frame in frames]
    return "WorkerThread.run" in names and "Queue.get" not in names


def seen(event):
    """Each line as its comment, with its state and its seconds."""
    times = Counter()
    for line in event.data["lines"]:
        comment = linecache.getline(line["file"], line["line"]).partition("# ")[2].strip()
        times[comment, line["state"]] += line["seconds"]
    return [(*key, round(seconds, 6)) for key, seconds in times.items()]


@pytest.mark.parametrize("has_http_middleware", [False, True])
async def test_a_slow_request_has_its_lines_its_timers_and_its_context(shop, has_http_middleware):
    first, second = anyio.Event(), anyio.Event()

    @shop.app.get("/orders/{id}")
    async def order(id: int):
        structlog.contextvars.bind_contextvars(order=id, api_key="hunter2hunter2")
        await first.wait()  # auth
        with shop.bus.timer("db"), shop.bus.timer("query"):
            await second.wait()  # query

    shop.wrap(has_http_middleware, labels=lambda scope: {"shop": "a"})
    async with shop.getting("/orders/7"):
        await shop.look(0.5, once=lambda: first.statistics().tasks_waiting)
        first.set()
        await shop.look(1, once=lambda: second.statistics().tasks_waiting)
        await shop.look(1)
        second.set()
    [event] = shop.slow()
    assert seen(event) == [
        ("query", "awaiting", 1.5),
        ("auth", "awaiting", 1),
    ]  # half of a gap each
    assert [event.data["lines"][0][key] for key in ("function", "callee")] == [
        "order",
        "Event.wait",
    ]
    assert event.data["timers"] == [
        {"path": ["http/request"], "count": 1, "total": 2.5, "self_time": 0.5},
        {"path": ["http/request", "db"], "count": 1, "total": 2, "self_time": 0},
        {"path": ["http/request", "db", "query"], "count": 1, "total": 2, "self_time": 2},
    ]
    facts = {key: event.data[key] for key in ("method", "route", "status", "duration", "labels")}
    assert list(facts.values()) == ["GET", "/orders/{id}", 200, 2.5, {"shop": "a"}]
    assert event.context == {"order": 7, "api_key": "[redacted]"}


@pytest.mark.parametrize("has_http_middleware", [False, True])
async def test_each_def_route_is_followed_to_its_own_thread(shop, has_http_middleware):
    inside = threading.Barrier(3)

    @shop.app.get("/a")
    def one():
        inside.wait(), shop.release.wait()  # a

    @shop.app.get("/b")
    def other():
        inside.wait(), shop.release.wait()  # b

    shop.wrap(has_http_middleware)
    async with shop.getting("/a", "/b"):
        await shop.look(2, once=lambda: inside.n_waiting == 2)
        inside.wait()
    found = {event.data["route"]: seen(event) for event in shop.slow()}
    assert found == {"/a": [("a", "in thread", 2)], "/b": [("b", "in thread", 2)]}


async def test_a_def_route_that_gets_no_thread_is_said_to_queue(shop):
    shop.app.get("/")(lambda: None)
    shop.wrap()
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    try:
        await limiter.acquire()
        async with shop.getting("/"):
            await shop.look(2, once=lambda: limiter.statistics().tasks_waiting)
            limiter.release()
    finally:
        limiter.total_tokens = 40
    [line] = shop.slow()[0].data["lines"]
    assert (line["state"], line["callee"]) == ("queueing", "waiting for a free thread")


@only_asyncio
@pytest.mark.parametrize("around", [lambda future: future, asyncio.shield])
async def test_an_executors_work_is_followed(shop, around):
    entered = threading.Event()

    def convert():
        entered.set(), shop.release.wait()  # convert

    @shop.app.get("/")
    async def route():
        await around(asyncio.get_running_loop().run_in_executor(None, convert))

    shop.wrap()
    async with shop.getting("/"):
        await shop.look(2, once=entered.is_set)
    assert seen(shop.slow()[0]) == [("convert", "in thread", 2)]


async def test_tasks_that_it_waits_for_share_the_time(shop):
    prices, stock = anyio.Event(), anyio.Event()

    async def get_prices():
        await prices.wait()  # prices

    async def get_stock():
        await stock.wait()  # stock

    @shop.app.get("/")
    async def route():
        async with anyio.create_task_group() as group:
            group.start_soon(get_prices)
            group.start_soon(get_stock)

    shop.wrap()
    async with shop.getting("/"):
        await shop.look(1, once=lambda: stock.statistics().tasks_waiting)
        stock.set()
        await shop.look(2)
        prices.set()
    assert seen(shop.slow()[0]) == [("prices", "awaiting", 2), ("stock", "awaiting", 1)]


async def test_a_blocked_loop_is_blamed_only_for_those_whom_it_has_held_up(shop):
    soon, late, go = anyio.Event(), anyio.Event(), anyio.Event()

    @shop.app.get("/victim")
    async def victim():
        await soon.wait()  # victim

    @shop.app.get("/patient")
    async def patient():
        await late.wait()  # patient

    @shop.app.get("/block")
    async def block():
        await go.wait()
        block_for(0.1), block_for(3)
        soon.set()

    def block_for(seconds):
        shop.clock.advance(seconds)
        thread = threading.Thread(target=looks._look, args=[0])
        thread.start(), thread.join()  # block

    shop.wrap()
    async with shop.getting("/victim", "/patient", "/block"):
        await shop.look(
            0, once=lambda: all(one.statistics().tasks_waiting for one in (soon, late, go))
        )
        await shop.look(0)
        while looks._pinged:
            await anyio.sleep(0.001)
        go.set()
        await soon.wait()
        await shop.look(1)
        late.set()
    assert {event.data["route"]: seen(event) for event in shop.slow()} == {
        "/block": [("block", "on loop", 3.1)],
        "/victim": [("block", "held up", 3), ("victim", "awaiting", 0.1)],
        "/patient": [("patient", "awaiting", 4.1)],
    }


@only_asyncio
async def test_sqlalchemy_httpx_and_aiohttp_show_with_no_timer(shop):
    aiohttp = pytest.importorskip("aiohttp")
    pytest.importorskip("aiosqlite")
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = pytest.importorskip("sqlalchemy.ext.asyncio").create_async_engine(
        "sqlite+aiosqlite://"
    )
    waiting, may_answer = [], asyncio.Event()

    async def answer(reader, writer):
        waiting.append(await reader.readuntil(b"\r\n\r\n"))
        await may_answer.wait()
        writer.write(b"HTTP/1.1 204 Done\r\n\r\n")
        writer.close()

    @sqlalchemy.event.listens_for(engine.sync_engine, "connect")
    def add_function(connection, record):
        connection.create_function("slow", 0, lambda: waiting.append(1) or shop.release.wait())

    @shop.app.get("/sql")
    async def query():
        async with engine.connect() as connection:
            await connection.execute(sqlalchemy.text("select slow()"))  # sql

    @shop.app.get("/httpx")
    async def with_httpx():
        async with httpx.AsyncClient(trust_env=False) as client:
            await client.get(url)  # httpx

    @shop.app.get("/aiohttp")
    async def with_aiohttp():
        async with aiohttp.ClientSession() as session:
            await session.get(url)  # aiohttp

    shop.wrap()
    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with shop.getting("/sql", "/httpx", "/aiohttp"):
            await shop.look(2, once=lambda: len(waiting) == 3)
            may_answer.set()
    await engine.dispose()
    events = shop.slow()
    assert {event.data["route"]: seen(event) for event in events} == {
        f"/{name}": [(name, "awaiting", 2)] for name in ("sql", "httpx", "aiohttp")
    }
    callees = {event.data["lines"][0]["callee"].partition(".")[0] for event in events}
    assert callees >= {"AsyncConnection", "AsyncClient"}


async def test_an_overloaded_route_logs_its_three_slowest_and_counts_the_rest(shop):
    @shop.app.get("/{milliseconds}")
    async def route(milliseconds: int):
        shop.clock.advance(milliseconds / 1000)

    shop.bus.configure(window_size=1000)
    shop.wrap(slow_after=0.01)
    for milliseconds in (10, 500, *range(11, 60), 400, 300, 20):
        await shop.get(f"/{milliseconds}")
    with mon.testing.capture("asyncmon.request.slow", bus=shop.bus) as captured:
        shop.clock.advance(1000)
        shop.bus.flush()
    logged = [(event.data["duration"], event.data["others"]) for event in captured]
    assert logged == [(0.5, 50), (0.4, 0), (0.3, 0)]
    assert [event.data["lines"] for event in captured] == [[]] * 3  # nothing has looked


async def test_in_a_crowd_some_are_followed_all_along_and_no_other_gets_a_guess(shop):
    first, second = anyio.Event(), anyio.Event()

    @shop.app.get("/")
    async def route():
        await first.wait()  # queue
        await second.wait()  # query

    shop.wrap()
    async with anyio.create_task_group() as group:
        for count in range(1, 101):
            group.start_soon(shop.get, "/")
            while first.statistics().tasks_waiting < count:
                await anyio.sleep(0)
            shop.clock.advance(0.001)
        await shop.look(0.1)
        await shop.look(3)
        first.set()
        await shop.look(0.5, once=lambda: second.statistics().tasks_waiting == 100)
        second.set()
    events = shop.slow()
    assert sorted((*seen(event)[0][:2], event.data["others"]) for event in events) == [
        ("queue", "awaiting", others) for others in (0, 0, 97)
    ]


async def test_one_that_was_passed_over_has_only_the_time_since_the_last_look(shop, monkeypatch):
    done = anyio.Event()

    @shop.app.get("/")
    async def route():
        await done.wait()  # here

    shop.wrap()
    async with shop.getting("/"):
        with monkeypatch.context() as crowded:
            crowded.setattr("asyncmon.integrations.asgi._followed._MOST_OF_A_ROUTE", 0)
            await shop.look(3, once=lambda: done.statistics().tasks_waiting)
        await shop.look(1)
        done.set()
    [event] = shop.slow()
    assert (event.data["duration"], seen(event)) == (4, [("here", "awaiting", 1.025)])


async def test_a_log_gets_them_as_it_ends_and_its_report_goes_by_route(shop, tmp_path):
    @shop.app.middleware("http")
    async def authenticate(request, call_next):
        with shop.bus.timer("auth"):
            pass
        return await call_next(request)

    @shop.app.get("/a/{seconds}")
    @shop.app.get("/b/{seconds}")
    async def route(seconds: float):
        with shop.bus.timer("db"):
            shop.clock.advance(seconds)

    shop.bus.configure(window_size=1000)
    shop.wrap(exclude="/docs")
    with shop.bus.register_event_handler(JsonlSink(tmp_path / "log.jsonl")):
        for path in ("/a/2", "/a/0.5", "/b/0.25", "/docs"):
            await shop.get(path)
    run = load(tmp_path)
    tree = {one.path: (one.count, one.total, one.self_time) for one in run.breakdown()}
    assert {path[1:]: figures for path, figures in tree.items()} == {
        (): (3, 2.75, 0),
        ("GET /a/{seconds}",): (2, 2.5, 0),
        ("GET /a/{seconds}", "db"): (2, 2.5, 2.5),
        ("GET /b/{seconds}",): (1, 0.25, 0),
        ("GET /b/{seconds}", "db"): (1, 0.25, 0.25),
        ("(before routing)",): (0, 0, 0),
        ("(before routing)", "auth"): (4, 0, 0),
    }
    assert [str(finding) for finding in run.findings] == [
        "slow_requests: GET /a/{seconds}: 1 of 2 requests took 2.00 s. No line was seen. "
        "The timer db has 100% of it."
    ]


async def test_an_excluded_route_that_lasts_is_not_in_flight(shop):
    done = anyio.Event()
    shop.app.get("/events")(done.wait)
    shop.wrap(exclude="/events", slow_after=None)
    async with shop.getting("/events"):
        await shop.look(1, once=lambda: done.statistics().tasks_waiting)
        await shop.look(0)
        assert mon.in_flight(bus=shop.bus) == []
        done.set()
    assert shop.bus.collect() == []


async def test_a_request_is_not_excluded_before_its_route_is_known(shop):
    known = anyio.Event()

    async def authenticate(request, call_next):
        await known.wait()
        return await call_next(request)

    shop.app.middleware("http")(authenticate)
    shop.app.get("/{name}")(lambda name: None)
    shop.wrap(exclude=["unmatched", "/health*"])
    async with shop.getting("/healthy"):
        await shop.look(2, once=lambda: known.statistics().tasks_waiting)
        await shop.look(0)
        known.set()
    assert [event.data["route"] for event in shop.slow()] == ["/{name}"]


async def test_open_streams_leave_room_for_a_new_request(shop):
    streams, query = anyio.Event(), anyio.Event()
    shop.app.get("/stream")(streams.wait)

    @shop.app.get("/")
    async def route():
        await query.wait()  # query

    shop.wrap()
    async with shop.getting(*["/stream"] * 40):
        await shop.look(1, once=lambda: streams.statistics().tasks_waiting == 40)
        await shop.look(1)
        async with shop.getting("/"):
            await shop.look(2, once=lambda: query.statistics().tasks_waiting)
            query.set()
        streams.set()
    found = {event.data["route"]: seen(event) for event in shop.slow()}
    assert found["/"] == [("query", "awaiting", 2)]


@only_asyncio
async def test_a_def_route_whose_thread_is_done_is_held_up_by_the_loop(shop):
    entered = threading.Event()
    shop.app.get("/")(lambda: (entered.set(), shop.release.wait())[1])
    shop.wrap()
    async with shop.getting("/"):
        await shop.look(0.5, once=entered.is_set)
        shop.release.set()
        while any(map(is_at_a_job, stacks.frames_of_other_threads(50).values())):
            time.sleep(0.001)
        looks._pinged.add(current_loop())
        shop.look_now(3)
    assert shop.slow()[0].data["lines"][0]["state"] == "held up"


async def test_the_app_may_copy_its_scope_and_call_itself(shop, tmp_path):
    @shop.app.get("/inner")
    async def inner():
        with shop.bus.timer("db"):
            shop.clock.advance(2)

    @shop.app.get("/outer")
    async def outer(request: fastapi.Request):
        ours = {key: value for key, value in request.scope.items() if "asyncmon" in key}
        assert list(copy.deepcopy(ours).values()) == [True]
        await shop.get("/inner")

    shop.wrap()
    with shop.bus.register_event_handler(JsonlSink(tmp_path / "log.jsonl")):
        assert (await shop.get("/outer")).status_code == 200
    *_, deepest = breakdown = load(tmp_path).breakdown()
    assert deepest.path == ("http/request", "GET /outer", "http/request", "GET /inner", "db")
    assert [timing.total for timing in breakdown] == [2] * 5


async def test_a_try_that_a_middleware_further_out_repeats_is_an_error(shop):
    def retrying(app):
        async def call(*arguments):
            with contextlib.suppress(IndexError):
                return await app(*arguments)
            return await app(*arguments)

        return call

    answers = [[], [None]]
    shop.app.get("/")(lambda: answers.pop(0)[0])
    shop.wrap()
    shop.app.add_middleware(retrying)
    await shop.get("/")
    found = {series.labels["status"]: series.errors for series in shop.bus.collect()}
    assert found == {"500": {"IndexError": 1}, "200": {}}


async def test_nothing_keeps_a_slow_requests_objects(shop):
    class Body:
        pass

    done, bodies, lasting = anyio.Event(), [], shop.bus.timer("outlives it")

    @shop.app.get("/")
    async def route(request: fastapi.Request):
        request.scope["body"] = body = Body()
        lasting.start()
        bodies.append(weakref.ref(body))
        await done.wait()

    shop.wrap()
    async with shop.getting("/"):
        await shop.look(2, once=lambda: bodies)
        done.set()
    gc.collect()
    assert (bodies[0](), len(shop.slow())) == (None, 1)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("chunks", [0, 1])
async def test_a_stream_that_fails_behind_an_http_middleware_is_an_error(shop, is_inside, chunks):
    async def stream():
        for _ in range(chunks):
            yield b"a"
        raise KeyError

    shop.app.get("/")(lambda: fastapi.responses.StreamingResponse(stream()))
    if is_inside:
        shop.wrap()
    shop.wrap(has_http_middleware=True)
    await shop.get("/")
    [series] = shop.bus.collect()
    assert (series.labels["status"], series.errors) == ("500", {"KeyError": 1})


async def test_a_background_task_that_fails_behind_an_http_middleware_is_no_error(shop):
    @shop.app.get("/")
    async def route(tasks: fastapi.BackgroundTasks):
        tasks.add_task({}.__getitem__, "missing")

    shop.wrap(has_http_middleware=True)
    await shop.get("/")
    [series] = shop.bus.collect()
    assert (series.labels["status"], series.errors) == ("200", {})


@pytest.mark.parametrize("by", ["handler", "middleware"])
@pytest.mark.parametrize(("status", "errors"), [(400, {}), (503, {"KeyError": 1})])
async def test_an_error_has_the_status_that_is_answered_further_out(shop, by, status, errors):
    async def catching(request, call_next):
        try:
            return await call_next(request)
        except KeyError:
            return fastapi.Response(status_code=status)

    shop.app.get("/")(lambda: {}["missing"])
    shop.wrap()
    if by == "handler":
        shop.app.exception_handler(Exception)(lambda *_: fastapi.Response(status_code=status))
    else:
        shop.app.middleware("http")(catching)
    assert (await shop.get("/")).status_code == status
    [series] = shop.bus.collect()
    assert (series.labels["status"], series.errors, series.in_flight) == (str(status), errors, 0)


async def test_a_route_that_blocks_behind_an_http_middleware_is_no_victim(shop):
    @shop.app.get("/")
    async def route():
        for seconds in (0.5, 2):
            shop.clock.advance(seconds)
            thread = threading.Thread(target=looks._look, args=[0])
            thread.start(), thread.join()  # block

    shop.wrap(has_http_middleware=True)
    await shop.get("/")
    assert seen(shop.slow()[0]) == [("block", "on loop", 2.5)]


async def test_a_look_that_had_to_wait_for_the_gil_stands_for_all_of_that_time(shop):
    go = anyio.Event()

    @shop.app.get("/")
    async def route():
        await go.wait()  # wait
        shop.clock.advance(3)
        thread = threading.Thread(target=looks._look, args=[2 * 10**9])
        thread.start(), thread.join()  # hold

    shop.wrap()
    async with shop.getting("/"):
        await shop.look(1, once=lambda: go.statistics().tasks_waiting)
        go.set()
    assert seen(shop.slow()[0]) == [("hold", "on loop", 2.5), ("wait", "awaiting", 1.5)]


async def test_a_def_route_that_waits_for_a_semaphore_is_queueing(shop):
    pool = threading.Semaphore(0)

    @shop.app.get("/")
    def route():
        pool.acquire()  # pool

    shop.wrap()
    async with shop.getting("/"):
        await shop.look(2, once=lambda: pool._cond._waiters)
        pool.release()
    assert seen(shop.slow()[0]) == [("pool", "queueing", 2)]


@pytest.mark.parametrize("has_http_middleware", [False, True])
@pytest.mark.parametrize("slow", ["upload", "download", "neither"])
async def test_a_slow_client_is_named_and_one_that_only_stays_is_not(
    shop, has_http_middleware, slow
):
    go = anyio.Event()
    client, server = anyio.create_memory_object_stream(1)
    answers, inbox = anyio.create_memory_object_stream()

    async def wait_if(case):
        if slow == case:
            await go.wait()

    async def upload():
        await wait_if("upload")
        await client.send({"type": "http.request", "body": b"{}"})

    async def download():
        await wait_if("download")
        async for _ in inbox:
            pass

    async def serve():
        with answers:
            await shop.app(scope, server.receive, answers.send)

    async def chunks():
        await wait_if("neither")
        yield b"x"

    @shop.app.post("/")
    async def route(body: dict):
        return fastapi.responses.StreamingResponse(chunks())

    shop.wrap(has_http_middleware)
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b"", "headers": headers}
    async with client, server, inbox, anyio.create_task_group() as group:
        for part in (upload, download, serve):
            group.start_soon(part)
        await shop.look(2, once=lambda: go.statistics().tasks_waiting)
        go.set()
    callees = {line["callee"] for line in shop.slow()[0].data["lines"]}
    assert callees == {"Event.wait" if slow == "neither" else "waiting for the client"}


async def test_a_middleware_further_out_that_takes_its_time_is_named_beside_the_client(shop):
    go = anyio.Event()
    shop.app.get("/")(lambda: 1)
    shop.wrap()

    @shop.app.middleware("http")
    async def audit(request, call_next):
        response = await call_next(request)
        await go.wait()
        return response

    async with shop.getting("/"):
        await shop.look(2, once=lambda: go.statistics().tasks_waiting)
        go.set()
    [line] = shop.slow()[0].data["lines"]
    assert line["callee"] == "waiting for the client or an outer middleware"


@only_asyncio
async def test_a_task_that_it_has_left_to_itself_is_not_its_line(shop):
    done = asyncio.Event()
    tasks = []

    async def warm_up():
        shop.look_now(2)
        done.set()

    @shop.app.get("/")
    async def route():
        tasks.append(asyncio.create_task(warm_up()))
        await done.wait()  # own

    shop.wrap()
    await shop.get("/")
    assert seen(shop.slow()[0]) == [("own", "awaiting", 2)]


@only_asyncio
async def test_a_look_keeps_nothing_of_a_job_that_fails(shop):
    entered = threading.Event()
    references = []

    def job():
        upload = Counter()
        references.append(weakref.ref(upload))
        entered.set(), shop.release.wait()
        raise ValueError

    @shop.app.get("/")
    async def route():
        with contextlib.suppress(ValueError):
            await asyncio.get_running_loop().run_in_executor(pool, job)

    shop.wrap()
    gc.disable()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            async with shop.getting("/"):
                await shop.look(2, once=entered.is_set)
        await anyio.wait_all_tasks_blocked()
        assert references[0]() is None
    finally:
        gc.enable()


def test_the_encoding_of_an_answer_is_one_line():
    route = CodeLine("/lib/fastapi/routing.py", "fastapi.routing", 401, "serialize_response", None)
    inner = CodeLine("/lib/dataclasses.py", "dataclasses", 1256, "is_dataclass", None)
    line = _line_of(Stack("waiting", "task", (route, inner), "", False, None), "on loop")
    assert (line.line, line.callee) == (401, "encoding the answer")


def test_looks_come_closely_while_they_are_rare_and_cost_little_while_they_are_not(
    monkeypatch, fake_real_time
):
    now = 0
    fake_real_time("asyncmon.integrations.asgi._looks", lambda: now)
    pacing = type(looks)()
    pacing._gap_ns = 5_000_000
    monkeypatch.setattr(pacing.requests, "follows_any", lambda: True)
    cost = 500_000
    pauses = []
    for _ in range(2000):
        pauses.append(pacing._pause_after(cost))
        now += pauses[-1]
    assert set(pauses[:20]) == {5_000_000}
    assert 0.005 < 2000 * cost / now < 0.01
