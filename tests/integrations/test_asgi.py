"""The middleware around hand-written ASGI apps, on every kind of loop."""

import gzip
import threading
from http import HTTPStatus

import anyio
import pytest

import asyncmon as mon
from asyncmon._runtime.warn import forget_topics
from asyncmon.integrations.asgi import AsyncmonMiddleware

pytestmark = pytest.mark.anyio

START = {"type": "http.response.start", "status": 200}
CHUNK = {"type": "http.response.body", "body": b"a", "more_body": True}
LAST = {"type": "http.response.body", "body": b"z"}
DISCONNECT = {"type": "http.disconnect"}


async def ok(scope, receive, send):
    await send(START)
    await send(LAST)


async def request(app, *incoming, send_error=None, **scope):
    incoming, sent = list(incoming), []

    async def receive():
        return incoming.pop(0)

    async def send(message):
        if send_error and sent:
            raise send_error
        sent.append(message)

    await app({"type": "http", "method": "GET", "path": "/"} | scope, receive, send)
    return sent


def requests(bus):
    return [each for each in bus.collect() if each.name == "http/request" and each.summary.count]


def in_flight(bus):
    return sum(each.in_flight for each in bus.collect())


def outcome(bus):
    [series] = requests(bus)
    assert (series.summary.count, in_flight(bus)) == (1, 0)
    return series.labels["status"], series.errors


@pytest.mark.parametrize(
    "last", [LAST, {"type": "http.response.pathsend"}, {"type": "http.response.zerocopysend"}]
)
async def test_a_stream_is_timed_to_its_last_byte_and_background_work_is_not(bus, clock, last):
    async def app(scope, receive, send):
        scope["path_template"] = "/stream"
        for message in (START | {"status": HTTPStatus.CREATED}, CHUNK, last):
            clock.advance(1)
            flying = [(each.labels, each.in_flight) for each in bus.collect()]
            assert flying == [({"method": "GET", "route": "/stream"}, 1)]
            await send(message)
        assert in_flight(bus) == 0
        clock.advance(100)

    sent = await request(AsyncmonMiddleware(app, bus=bus))
    [series] = bus.collect()
    assert series.labels == {"method": "GET", "route": "/stream", "status": "201"}
    assert (series.kind, series.summary.count, series.summary.sum) == ("timer", 1, 3)
    assert sent[1:] == [CHUNK, last]


async def test_a_response_with_trailers_is_timed_to_the_last_of_them(bus, clock):
    async def app(scope, receive, send):
        trailers = {"type": "http.response.trailers"}
        for message in (START | {"trailers": True}, LAST, trailers | {"more_trailers": True}):
            await send(message)
            clock.advance(1)
        await send(trailers)
        clock.advance(100)

    await request(AsyncmonMiddleware(app, bus=bus))
    assert (outcome(bus), requests(bus)[0].summary.sum) == (("200", {}), 3)


async def routed(scope, receive, send):
    if scope["path"] != "/raw":
        scope["path_template"] = scope["path"].replace("healthy", "{name}")
    await ok(scope, receive, send)


async def test_excluded_routes_leave_no_series_and_a_path_excludes_no_other_route(bus):
    app = AsyncmonMiddleware(routed, exclude=["/health*", "/raw"], bus=bus)
    for path in ("/health", "/healthz", "/raw"):
        assert len(await request(app, path=path)) == 2
    assert bus.collect() == []
    await request(app, path="/healthy")
    assert [series.labels["route"] for series in bus.collect()] == ["/{name}"]


async def test_the_users_labels_are_read_as_the_request_ends(bus):
    async def app(scope, receive, send):
        scope["user"] = "ann"
        await ok(scope, receive, send)

    await request(AsyncmonMiddleware(app, labels=lambda scope: {"user": scope["user"]}, bus=bus))
    [series] = bus.collect()
    assert series.labels == {"method": "GET", "route": "unmatched", "status": "200", "user": "ann"}


@pytest.mark.parametrize(
    ("labels", "told"),
    [
        (lambda scope: scope["tenant"], "KeyError('tenant')"),
        (lambda scope: "acme", "labels must be a mapping"),
        (lambda scope: {1: 2}, "a label's name"),
        (lambda scope: {"status": "fine"}, "'status' is the middleware's"),
    ],
)
async def test_labels_that_are_wrong_fail_no_request(bus, caplog, labels, told):
    forget_topics()
    assert len(await request(AsyncmonMiddleware(ok, labels=labels, bus=bus))) == 2
    [series] = bus.collect()
    assert series.labels == {"method": "GET", "route": "unmatched", "status": "200"}
    bus.flush()
    assert told in caplog.text


async def test_a_label_that_never_stops_growing_takes_no_routes_room(bus):
    app = AsyncmonMiddleware(routed, labels=lambda scope: {"id": scope["id"], "route": 1}, bus=bus)
    for number in range(2100):
        await request(app, id=number)
    await request(app, id=0, path="/new")
    counts = {tuple(each.labels.values()): each.summary.count for each in requests(bus)}
    assert (len(counts), sum(counts.values())) == (1002, 2101)
    assert (counts["GET", "true", "/", "200"], counts["GET", "true", "/new", "200"]) == (1100, 1)


async def test_a_request_in_flight_is_scraped_with_no_histogram(bus):
    pytest.importorskip("prometheus_client")

    async def app(scope, receive, send):
        pages.append((await request(wrapped, path="/metrics"))[1]["body"].decode())
        await ok(scope, receive, send)

    wrapped, pages = AsyncmonMiddleware(app, metrics_path="/metrics", bus=bus), []
    await request(wrapped)
    samples = [line for line in pages[0].splitlines() if line.startswith("asyncmon_http")]
    assert samples == ['asyncmon_http_request_in_flight{method="GET",route="unmatched"} 1.0']


async def test_a_client_cannot_make_series(bus):
    app = AsyncmonMiddleware(ok, bus=bus)
    for number in range(50):
        await request(app, method=f"X{number}", path=f"/{number}")
    [series] = bus.collect()
    assert series.labels == {"method": "other", "route": "unmatched", "status": "200"}
    assert series.summary.count == 50


@pytest.mark.parametrize("before", [[], [START, CHUNK]])
async def test_an_exception_is_a_500_and_still_reaches_the_server(bus, before):
    async def app(scope, receive, send):
        for message in before:
            await send(message)
        raise KeyError

    with pytest.raises(KeyError):
        await request(AsyncmonMiddleware(app, bus=bus))
    assert outcome(bus) == ("500", {"KeyError": 1})


async def test_an_app_that_returns_with_no_answer_is_a_500(bus):
    await request(AsyncmonMiddleware(lambda *_: anyio.sleep(0), bus=bus))
    assert outcome(bus) == ("500", {})


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [([], [], "499"), ([], [START, LAST], "499"), ([START], [], "200")],
)
async def test_a_client_that_leaves_is_no_error(bus, before, after, status):
    async def app(scope, receive, send):
        for message in before:
            await send(message)
        assert await receive() == DISCONNECT
        for message in after:
            await send(message)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await request(AsyncmonMiddleware(app, bus=bus), DISCONNECT)
    assert outcome(bus) == (status, {})


async def test_a_send_that_finds_the_connection_closed_is_no_error(bus):
    with pytest.raises(BrokenPipeError):
        await request(AsyncmonMiddleware(ok, bus=bus), send_error=BrokenPipeError())
    assert outcome(bus) == ("200", {})


async def test_a_cancelled_request_is_counted_once(bus):
    with anyio.CancelScope() as cancelling:
        cancelling.cancel()
        await request(AsyncmonMiddleware(lambda *_: anyio.sleep_forever(), bus=bus))
    assert outcome(bus) == ("499", {})


async def test_two_layers_of_it_count_a_request_once_on_each_bus(bus):
    other = mon.Bus()
    app = AsyncmonMiddleware(
        AsyncmonMiddleware(AsyncmonMiddleware(ok, bus=bus), bus=other), bus=bus
    )
    await request(app)
    assert outcome(bus) == outcome(other) == ("200", {})


async def test_a_websocket_passes_through_untimed(bus):
    async def echo(scope, receive, send):
        await send(await receive())

    message = {"type": "websocket.send", "text": "hi"}
    assert await request(AsyncmonMiddleware(echo, bus=bus), message, type="websocket") == [message]
    assert bus.collect() == []


async def test_a_scrape_is_answered_off_the_loop_and_is_not_timed(bus):
    pytest.importorskip("prometheus_client")
    app, readers = AsyncmonMiddleware(ok, metrics_path="/metrics", bus=bus), set()
    gauge = bus.gauge("g", lambda: readers.add(threading.get_ident()) or 1)
    await request(app, path="/metrics", method="POST")
    headers = [(b"accept", b"application/openmetrics-text"), (b"accept-encoding", b"gzip,\xff")]
    _, plain = await request(app, path="/api/metrics", root_path="/api")
    start, packed = await request(app, path="/metrics", headers=headers)
    _, head = await request(app, path="/metrics", method="HEAD")
    gauge.close()
    line = b'asyncmon_http_request_seconds_count{method="POST",route="unmatched",status="200"} 1.0'
    assert line in plain["body"].splitlines()
    assert gzip.decompress(packed["body"]).endswith(b"# EOF\n")
    assert int(dict(start["headers"])[b"content-length"]) == len(packed["body"])
    assert (head["body"], outcome(bus)) == (b"", ("200", {}))
    assert readers
    assert threading.get_ident() not in readers


def test_bad_arguments_fail_at_the_call():
    with pytest.raises(ValueError, match="such as '/metrics'"):
        AsyncmonMiddleware(ok, metrics_path="metrics")
    with pytest.raises(ValueError, match="stall_after"):
        AsyncmonMiddleware(ok, stall_after=-1)
    with pytest.raises(TypeError, match="bus must be"):
        AsyncmonMiddleware(ok, bus="main")
    with pytest.raises(ValueError, match="slow_after=0 is out of range"):
        AsyncmonMiddleware(ok, slow_after=0)
    with pytest.raises(TypeError, match="exclude must be a glob"):
        AsyncmonMiddleware(ok, exclude=None)
    for labels in ({"app": "shop"}, ok):
        with pytest.raises(TypeError, match="labels must be a plain function"):
            AsyncmonMiddleware(ok, labels=labels)
    with pytest.raises(TypeError, match="ASGI app"):
        AsyncmonMiddleware("app:app")


class Server:
    """The server's side of a lifespan. It notes the samples that were written by each answer."""

    def __init__(self, bus, serve=lambda: anyio.sleep(0)):
        self.bus, self.serve, self.samples, self.answers = bus, serve, 0, []

    async def write(self, window):
        self.samples += window.summary.count

    async def receive(self):
        if not self.answers:
            return {"type": "lifespan.startup"}
        await self.serve()
        return {"type": "lifespan.shutdown"}

    async def send(self, message):
        self.answers.append((message["type"].removeprefix("lifespan."), self.samples))

    async def run(self, app):
        async with self.bus.register_event_handler(self.write, match="http/request"):
            await app({"type": "lifespan"}, self.receive, self.send)
        return self.answers


async def with_lifespan(scope, receive, send):
    for _ in range(2):
        await send({"type": f"{(await receive())['type']}.complete"})


async def refusing(scope, receive, send):
    raise ValueError("only HTTP")


async def ignoring(scope, receive, send):
    pass


async def only_starting(scope, receive, send):
    await receive()
    await send({"type": "lifespan.startup.complete"})


async def unaware(scope, receive, send):
    await receive()
    await ok(scope, receive, send)


@pytest.mark.parametrize(
    "lifespan", [with_lifespan, refusing, ignoring, only_starting, unaware, ok]
)
async def test_the_last_window_is_written_before_the_server_may_exit(bus, lifespan):
    def app(scope, receive, send):
        return (ok if scope["type"] == "http" else lifespan)(scope, receive, send)

    bus.configure(window_size=3600)
    wrapped = AsyncmonMiddleware(app, bus=bus)
    answers = await Server(bus, lambda: request(wrapped)).run(wrapped)
    assert answers == [("startup.complete", 0), ("shutdown.complete", 1)]


@pytest.mark.parametrize("has_running", [False, True])
async def test_a_sink_of_the_apps_own_lifespan_gets_the_last_window(bus, has_running):
    windows = []

    async def app(scope, receive, send):
        await receive()
        with bus.register_event_handler(windows.append, match="http/request"):
            async with bus.running() if has_running else anyio.create_task_group():
                await send({"type": "lifespan.startup.complete"})
                bus.record("http/request", 1)
                await receive()
        bus.record("http/request", 1)
        await send({"type": "lifespan.shutdown.complete"})

    bus.configure(window_size=3600)
    answers = await Server(bus).run(AsyncmonMiddleware(app, bus=bus))
    assert (len(windows), answers[-1]) == (1, ("shutdown.complete", 2))


async def test_a_running_around_the_server_or_the_apps_sink_holds_back_no_window(bus):
    windows = []

    async def app(scope, receive, send):
        await receive()
        async with bus.running(), bus.register_event_handler(windows.append, match="http/request"):
            await send({"type": "lifespan.startup.complete"})
            bus.record("http/request", 1)
            await receive()
        bus.record("http/request", 1)
        await send({"type": "lifespan.shutdown.complete"})

    bus.configure(window_size=3600)
    async with bus.running():
        answers = await Server(bus).run(AsyncmonMiddleware(app, bus=bus))
    assert (len(windows), answers[-1]) == (1, ("shutdown.complete", 2))


async def test_a_failed_start_is_not_hidden(bus):
    async def app(scope, receive, send):
        await receive()
        bus.record("http/request", 1)
        await send({"type": "lifespan.startup.failed"})
        raise OSError("no database")

    server = Server(bus)
    with pytest.raises(OSError, match="no database"):
        await server.run(AsyncmonMiddleware(app, bus=bus))
    assert (server.answers, server.samples) == ([("startup.failed", 1)], 1)


async def test_an_app_that_raises_at_the_start_up_message_has_no_lifespan(bus, caplog):
    async def app(scope, receive, send):
        await receive()
        raise OSError("no database")

    answers = await Server(bus).run(AsyncmonMiddleware(app, bus=bus))
    assert answers == [("startup.complete", 0), ("shutdown.complete", 0)]
    bus.flush()
    assert "OSError: no database" in caplog.text


async def test_the_watchdog_reports_a_stalled_request_during_the_lifespan(bus):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            scope["path_template"] = "/slow"
            reports.append(await anext(stalls))
            assert [each.labels["route"] for each in mon.in_flight(bus=bus)] == ["/slow"]
            await ok(scope, receive, send)

    wrapped, reports = AsyncmonMiddleware(app, stall_after=0.01, bus=bus), []
    async with bus.subscribe("asyncmon.stall") as stalls:
        await Server(bus, lambda: request(wrapped)).run(wrapped)
    assert (reports[0].data["timer"], reports[0].data["file"]) == ("http/request", __file__)
