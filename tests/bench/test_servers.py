"""URL targets, against a loopback server that sends what each test scripts."""

import argparse
import asyncio
import contextlib
import json
import socket
import traceback

import anyio
import pytest

from asyncmon.bench import HttpTarget, OpenAITarget, ThroughputBenchmark
from asyncmon.bench._servers.http import settle
from asyncmon.bench._servers.sse import EventParser

web = pytest.importorskip("aiohttp.web")
RawTestServer = pytest.importorskip("aiohttp.test_utils").RawTestServer
pytestmark = pytest.mark.anyio
KEY = "sk-not-a-real-key"
DONE = b"data: [DONE]\n\n"
STOP = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'


@pytest.fixture
def anyio_backend():
    return "asyncio"


def delta(**fields):
    return chunk(choices=[{"delta": fields}])


def chunk(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


def usage(tokens, reasoning=None):
    return {
        "completion_tokens": tokens,
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


class Server:
    """Sends `pieces`, which are bytes or something to await, with `status`."""

    def __init__(self):
        self.pieces, self.status, self.headers = [b"hello"], 200, {}
        self.requests, self.bodies, self.connections = [], [], set()

    async def handle(self, request):
        self.requests.append(request)
        self.bodies.append(await request.read())
        self.connections.add(request.transport)
        response = web.StreamResponse(status=self.status, headers=self.headers)
        await response.prepare(request)
        for piece in self.pieces:
            await (response.write(piece) if isinstance(piece, bytes) else piece(request))
        return response

    async def all_closed(self):
        while not all(transport.is_closing() for transport in self.connections):
            await asyncio.sleep(0.005)


@pytest.fixture
async def server():
    scripted = Server()
    runner = web.ServerRunner(web.Server(scripted.handle, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    scripted.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield scripted
    await runner.cleanup()


@pytest.fixture
def complete(server, bench_of):
    """The stats of one completion, and the text that it streamed."""

    async def run(*pieces, prompt="Hi", path=""):
        server.pieces, texts = pieces, []
        target = OpenAITarget(server.url + path, "m", body={"max_tokens": 9}, prefix_cache=True)
        bench = bench_of(target, prompt, check=texts.extend)
        return await bench.abenchmark(1, 0, 1, on_error="count"), texts

    return run


async def test_a_run_reuses_its_connections_and_closes_them(server, bench_of):
    bench = bench_of(HttpTarget(server.url), check=lambda body: body == b"hello")
    stats = await bench.abenchmark(3, 1, 30)
    assert (stats.num_iters, stats.name, len(server.connections)) == (30, server.url, 3)
    assert await bench.run_once() == b"hello"
    await server.all_closed()


async def test_streams_reuse_their_connections_too(server, bench_of, monkeypatch):
    monkeypatch.setattr("asyncmon.bench._servers.openai._LINGER_SECONDS", 60)
    server.pieces = [delta(content="a"), DONE]
    stats = await bench_of(OpenAITarget(server.url, "m"), "Hi").abenchmark(1, 1, 5)
    assert (stats.num_iters, len(server.connections)) == (5, 1)


async def test_a_call_lasts_until_the_last_byte(server, bench_of, virtual_time):
    async def think(_):
        virtual_time.spend(0.1)

    server.pieces = [b"a", think, b"b"]
    assert (await bench_of(HttpTarget(server.url)).abenchmark(1, 0, 3)).latency.min == 0.1


async def test_the_client_sets_no_limit_on_calls_in_flight(server, bench_of):
    together = asyncio.Barrier(150)
    server.pieces = [lambda _: together.wait()]
    assert (await bench_of(HttpTarget(server.url)).abenchmark(150, 0, 150)).num_iters == 150


async def test_an_input_is_the_body(server):
    async with HttpTarget(server.url) as target:
        for body in (None, b"raw", {"x": [1]}):
            await target(body)
    assert [request.method for request in server.requests] == ["GET", "POST", "POST"]
    assert server.bodies == [b"", b"raw", b'{"x":[1]}']
    assert server.requests[2].content_type == "application/json"


@pytest.mark.parametrize("status", [302, 404, 429, 503])
async def test_an_error_response_is_an_error_of_its_own_kind(server, bench_of, status):
    server.status, server.headers = status, {"Location": "/elsewhere"} if status == 302 else {}
    stats = await bench_of(HttpTarget(server.url)).abenchmark(1, 0, 5, on_error="count")
    assert (stats.errors_by_kind, len(server.requests)) == ({f"HTTP{status}Error": 5}, 5)
    assert ("/elsewhere" if status == 302 else "hello") in stats.warnings["errors"]


@pytest.mark.parametrize("warm_up", [0, 1])
@pytest.mark.parametrize("body", [None, b"a POST"])
async def test_each_request_that_a_server_drops_is_an_error(bench_of, body, warm_up):
    requests = []

    async def drop_every_other(request):
        requests.append(await request.read())
        if len(requests) % 2 == 0:
            request.transport.abort()
        return web.Response(text="ok")

    async with RawTestServer(drop_every_other) as server:
        bench = bench_of(HttpTarget(str(server.make_url("/"))), body)
        stats = await bench.abenchmark(1, warm_up, 100, on_error="count")
    assert (stats.num_iters, stats.num_errors, len(requests)) == (50, 50, 100 + warm_up)


@pytest.fixture
async def closing_server():
    """It promises to keep a connection, and closes it once the client has begun its next call."""
    answering = []

    async def answer_once(reader, writer):
        answering.append(asyncio.current_task())
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nKeep-Alive: timeout=5\r\nContent-Length: 0\r\n\r\n")
            for _ in range(20):
                await asyncio.sleep(0)

    async with await asyncio.start_server(answer_once, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        await asyncio.gather(*answering)


@pytest.mark.parametrize("callers", [1, 3])
async def test_a_server_may_close_a_connection_after_its_answer(
    bench_of, closing_server, callers, monkeypatch
):
    monkeypatch.setattr("asyncmon.bench._servers.connections._TRIAL_SECONDS", 60)
    stats = await bench_of(HttpTarget(closing_server)).abenchmark(callers, 0, 30, on_error="count")
    assert (stats.num_iters, stats.errors_by_kind) == (30, {})


async def test_a_server_that_passed_a_trial_by_luck_gets_another(
    bench_of, closing_server, monkeypatch
):
    monkeypatch.setattr("asyncmon.bench._servers.connections._TRIAL_SECONDS", 60)
    target = HttpTarget(closing_server)
    target._trials["kept"] = 1
    assert (await bench_of(target).abenchmark(1, 0, 30, on_error="count")).num_errors == 1


async def test_one_dropped_request_does_not_empty_the_pool(bench_of):
    transports = []

    async def drop_the_tenth(request):
        transports.append(request.transport)
        if len(transports) == 10:
            request.transport.abort()
        return web.Response(text="ok")

    async with RawTestServer(drop_the_tenth) as server:
        target = HttpTarget(str(server.make_url("/")))
        target._trials["kept"] = 1
        stats = await bench_of(target).abenchmark(1, 0, 30, on_error="count")
    assert (stats.num_errors, len(set(transports))) == (1, 2)


async def test_a_server_that_closes_an_idle_connection_fails_its_trial(server):
    async with HttpTarget(server.url) as target:
        await target()
        [connection] = server.connections
        connection.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        await settle(target)
    assert target._trials["kept"] == 0 < target._trials["closed"]


async def test_without_a_warm_up_connections_are_reused_once_one_has_lasted(server):
    async with HttpTarget(server.url) as target:
        while len(server.connections) == len(server.requests):
            await target()
        opened = len(server.connections)
        for _ in range(5):
            await target()
    assert len(server.connections) == opened


async def test_a_refused_connection_is_an_error(bench_of):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        bench = bench_of(HttpTarget(f"http://127.0.0.1:{unused.getsockname()[1]}"))
        stats = await bench.abenchmark(1, 0, 1, on_error="count")
    assert stats.errors_by_kind == {"ClientConnectorError": 1}


@pytest.mark.parametrize("place", ["key", "header", "query", "password"])
@pytest.mark.parametrize("answer", ["refusal", "error in the stream", "no HTTP"])
async def test_a_secret_is_sent_but_never_saved_or_logged(server, bench_of, events, place, answer):
    async def garble(request):
        request.transport.write(f"nonsense {KEY}\r\n".encode())

    url = {"query": f"{server.url}?key={KEY}", "password": server.url.replace("//", f"//u:{KEY}@")}
    options = {"key": {"api_key": f"{KEY}\n"}, "header": {"headers": {"X-Key": KEY}}}
    target = OpenAITarget(url.get(place, server.url), "m", **options.get(place, {}))
    server.status = 401 if answer == "refusal" else 200
    server.pieces = [garble if answer == "no HTTP" else chunk(error=f"Bad key {KEY}")]
    bench = bench_of(target, "Hi")
    stats = await bench.abenchmark(1, 0, 1, on_error="count")
    with pytest.raises(OSError) as raised:  # noqa: PT011
        await bench.abenchmark()
    request = server.requests[0]
    assert KEY in f"{request.headers} {request.query}" or "Basic" in str(request.headers)
    told = [stats.to_dict(), [e.data for e in events], target, raised.value]
    assert KEY not in repr([*told, traceback.format_exception(raised.value)])


async def test_a_password_that_is_quoted_as_it_was_sent_is_hidden_too(server):
    server.status = 401
    server.pieces = [b"Bad dTpzZW", lambda _: asyncio.sleep(0.01), b"NyZXQ=!"]
    with pytest.raises(OSError, match=r": Bad \*\*\*!$"):
        await HttpTarget(server.url.replace("//", "//u:secret@"))()
    assert server.requests[0].headers["Authorization"] == "Basic dTpzZWNyZXQ="


async def test_the_content_type_is_no_secret(server):
    server.status, server.pieces = 415, [b"No text/csv"]
    with pytest.raises(OSError, match="No text/csv"):
        await HttpTarget(server.url, headers={"Content-Type": "text/csv"})("a,b")


async def test_a_timeout_closes_the_connection(server, bench_of):
    server.pieces = [delta(content="a"), lambda _: anyio.sleep_forever()]
    bench = bench_of(OpenAITarget(server.url, "m"), "Hi")
    stats = await bench.abenchmark(2, 0, 4, timeout=0.05, on_error="count")
    assert stats.errors_by_kind == {"TimeoutError": 4}
    await server.all_closed()


async def test_role_chunks_are_skipped_and_the_usage_counts_the_tokens(complete, server):
    stats, texts = await complete(
        delta(role="assistant", content=""),
        delta(reasoning_content="hm"),
        delta(content="Hello"),
        delta(content=" there you"),
        chunk(choices=[{"delta": {}, "finish_reason": "stop"}]),
        chunk(choices=[], usage={"completion_tokens": 7}),
        DONE,
    )
    assert (texts, stats.num_tokens, stats.itl.count) == (["", "Hello", " there you"], 7, 2)
    assert stats.tpot.max == pytest.approx((stats.latency.max - stats.ttft.max) / 6)
    assert "guessed_tokens" not in stats.warnings
    assert json.loads(server.bodies[0]) == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 9,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_without_usage_chunks_are_counted_and_that_is_said(complete):
    stats, _ = await complete(delta(content="a b"), delta(content="c"), DONE)
    assert (stats.num_tokens, "guessed_tokens" in stats.warnings) == (2, True)


@pytest.mark.parametrize("end", [b"\n", b"\r", b"\r\n"])
async def test_events_may_be_cut_anywhere_and_written_in_any_legal_way(complete, end):
    wire = b": ping\n\nevent: x\n" + delta(content="é\u2028").replace(b"data: ", b"data:")
    wire += b'data: {"choices":\ndata: [{"delta": {"content": "b"}, "finish_reason": "stop"}]}'
    pieces = [(bytes([byte]), lambda _: asyncio.sleep(0)) for byte in wire.replace(b"\n", end)]
    stats, texts = await complete(*(each for pair in pieces for each in pair))
    assert (stats.num_errors, texts) == (0, ["é\u2028", "b"])


@pytest.mark.parametrize(
    "ping",
    [b"event: ping\ndata: ping", b"data: ping", b"event: ping\ndata: {no}", b"data:", b"id: 1"],
)
async def test_a_ping_is_no_chunk(complete, ping):
    ping += b"\n\n"
    first = b"\xef\xbb\xbf" + delta(content="a")
    stats, texts = await complete(first, ping, delta(content="b"), STOP, ping, DONE)
    assert (stats.num_errors, texts) == (0, ["a", "b"])


@pytest.fixture
def paced(virtual_time):
    """What the client makes of chunks that it reads 20 ms apart."""

    class Paced(OpenAITarget):
        async def _stream(self, _, answer):
            for piece in self.pieces:
                virtual_time.spend(0.02)
                for event in EventParser().feed(piece):
                    for text in answer.add(event):
                        yield text

    async def run(*pieces, **options):
        target = Paced("http://127.0.0.1", "m")
        target.pieces = pieces
        bench = ThroughputBenchmark(target)
        bench.add_input("Hi")
        return await bench.abenchmark(1, 0, 1, **options)

    return run


def choices(*indexes, **fields):
    fields = fields or {"delta": {"content": "a"}}
    return chunk(choices=[{"index": index, **fields} for index in indexes])


def ending(tokens, reasoning=None):
    return chunk(usage=usage(tokens, reasoning)) + DONE


WORDS = [delta(content="a")] * 5
THOUGHTS = [delta(reasoning_content="a")] * 5


@pytest.mark.parametrize(
    ("pieces", "tokens"),
    [
        ([*WORDS, WORDS[0] + ending(506, reasoning=500)], 506),
        ([*THOUGHTS, WORDS[0] + ending(6, reasoning=5)], 6),
        ([*WORDS, WORDS[0] + ending(6, reasoning=4)], 6),
        ([*WORDS, WORDS[0] + ending(6, reasoning=500)], 6),
        ([*[choices(0, 1, 2, 3)] * 5, choices(0, 1, 2, 3) + ending(24)], 24),
        ([choices(0), choices(0) + STOP, *[choices(1)] * 3, choices(1) + ending(6)], 6),
        ([choices(0, 1), choices(0) + STOP + chunk(usage=usage(2)) + choices(1) + ending(2)], 4),
    ],
    ids=[
        *("hidden reasoning", "streamed reasoning", "reasoning as text", "reasoning not counted"),
        *("four choices", "one choice after another", "a usage for each choice"),
    ],
)
async def test_tpot_is_the_time_between_the_tokens_of_one_answer(paced, pieces, tokens):
    stats = await paced(*pieces)
    assert stats.num_tokens == tokens
    assert [stats.tpot.mean, stats.itl.min, stats.itl.max] == pytest.approx([0.02] * 3)


@pytest.mark.parametrize(
    "pieces",
    [
        [*WORDS, ending(505)],
        [*THOUGHTS, *WORDS, ending(505, reasoning=500)],
        [delta(content="All of it at once."), ending(5)],
    ],
    ids=["hidden reasoning that is not told", "a summary of the reasoning", "one piece"],
)
async def test_a_tpot_that_cannot_be_known_is_left_out_and_meets_no_objective(paced, pieces):
    stats = await paced(*pieces, objectives={"tpot": 1})
    assert (stats.num_iters, stats.tpot.count, stats.goodput) == (1, 0, 0)
    assert "misses the objective" in stats.warnings["unknown_tpot"]


async def test_chunks_of_many_tokens_still_give_a_tpot(paced):
    stats = await paced(*[delta(content=" word" * 20)] * 5, ending(100))
    assert stats.tpot.mean == pytest.approx(0.1 / 99)


async def test_a_call_is_over_at_done_though_the_server_keeps_the_response_open(complete):
    stats, _ = await complete(delta(content="a"), DONE, lambda _: anyio.sleep_forever())
    assert stats.num_iters == 1


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([delta(content="a")], "broke off"),
        ([delta(content="a"), chunk(error={"message": "out of memory"}), DONE], "out of memory"),
        ([delta(content="a"), chunk(choices=[{"finish_reason": "abort"}]), DONE], "'abort'"),
        ([delta(content="a"), chunk(choices=[{"finish_reason": "error"}]), DONE], "'error'"),
        ([delta(content="a"), chunk(detail="no memory"), DONE], "no memory"),
        ([b'{"choices": []}'], "no stream in it"),
        ([b"data: <html>\n\n"], "not in OpenAI's form"),
        ([delta(content="a"), b'data: {"choices": 1}\n\n', DONE], "not in OpenAI's form"),
        ([delta(content="a"), b"data: Internal Server Error\n\n", DONE], "Internal Server Error"),
        ([delta(content="a"), b'error: {"message": "no shift"}\n\n', DONE], "no shift"),
        ([b'error: {"message": "over the context"}\n\n', DONE], "over the context"),
        ([delta(content="a"), b'event: error\ndata: {"message": "boom"}\n\n', DONE], "boom"),
        ([delta(content="a"), b"data: boom\nevent: error\n\n", DONE], "boom"),
        ([delta(content="a"), chunk(object="error", message="boom"), DONE], "boom"),
        ([b'{"error": "no such model"}'], "no such model"),
        ([delta(role="assistant"), chunk(usage={"completion_tokens": 0}), DONE], "answer is empty"),
        ([DONE], "answer is empty"),
        ([chunk(choices=[{"finish_reason": "content_filter"}]), DONE], "'content_filter'"),
        ([chunk(usage=usage(9, reasoning=9)), DONE], "9 tokens went into reasoning"),
    ],
)
async def test_a_stream_that_goes_wrong_is_an_error(complete, pieces, words):
    stats, _ = await complete(*pieces)
    assert stats.errors_by_kind == {"StreamError": 1}
    assert words in stats.warnings["errors"]


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
async def test_the_url_may_be_the_base_or_the_endpoint(complete, server, path):
    await complete(path=path, prompt={"prompt": "Hi", "max_tokens": 3})
    assert server.requests[0].path == "/v1/chat/completions"
    assert json.loads(server.bodies[0])["max_tokens"] == 3


async def test_the_completions_endpoint_gets_a_prompt(complete, server):
    _, texts = await complete(chunk(choices=[{"text": "a"}]), DONE, path="/v1/completions")
    assert (texts, json.loads(server.bodies[0])["prompt"]) == (["a"], "Hi")


@pytest.mark.parametrize(
    "options",
    [
        {"url": f"localhost:8000/?key={KEY}"},
        {"url": f"http://u:{KEY}@localhost:port"},
        {"url": "http://localhost", "headers": {"X-Key": f"{KEY}\r\nHost: other"}},
        {"url": "http://localhost", "headers": {f"Bearer {KEY}": ""}},
    ],
)
def test_a_bad_url_or_header_is_refused_without_being_quoted(options):
    with pytest.raises(ValueError, match="must be") as raised:
        HttpTarget(**options)
    assert KEY not in str(raised.value)


def test_the_example_searches_against_its_stand_in_server(capsys):
    import bench_llm
    import bench_llm_server

    # No rate can meet this objective on TTFT, which makes the search a short one.
    given = {
        "model": "m",
        "input_len": 20,
        "output_len": 2,
        "quantile": 0.5,
        "ttft": 1e-9,
        "tpot": 1,
    }
    with bench_llm_server.running("--ttft", "0.001") as url:
        bench_llm.main(argparse.Namespace(**given, save=None), url)
    printed = capsys.readouterr().out
    assert "a second: TTFT p99" in printed
    assert "no rate kept the p50 within ttft" in printed
