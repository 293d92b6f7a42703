"""URL targets, against a loopback server that sends what each test scripts."""

import argparse
import asyncio
import json
import socket
import traceback

import anyio
import pytest

from asyncmon.bench import HttpTarget, OpenAITarget, read_prompts

web = pytest.importorskip("aiohttp.web")
pytestmark = pytest.mark.anyio
KEY = "sk-not-a-real-key"
DONE = b"data: [DONE]\n\n"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def delta(**fields):
    return chunk(choices=[{"delta": fields}])


def chunk(**fields):
    return f"data: {json.dumps(fields, ensure_ascii=False)}\n\n".encode()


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
        target = OpenAITarget(server.url + path, "m", body={"max_tokens": 9})
        bench = bench_of(target, prompt, check=texts.extend)
        return await bench.abenchmark(1, 0, 1, on_error="count"), texts

    return run


async def test_a_run_reuses_its_connections_and_closes_them(server, bench_of):
    bench = bench_of(HttpTarget(server.url), check=lambda body: body == b"hello")
    stats = await bench.abenchmark(3, 1, 30)
    assert (stats.num_iters, stats.name, len(server.connections)) == (30, server.url, 3)
    assert await bench.run_once() == b"hello"
    await server.all_closed()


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


async def test_an_empty_answer_is_named_without_any_objective(complete):
    stats, _ = await complete(delta(role="assistant"), chunk(usage={"completion_tokens": 0}), DONE)
    assert stats.warnings.keys() & {"no_tokens", "guessed_tokens"} == {"no_tokens"}


async def test_events_may_be_cut_anywhere_and_written_in_any_legal_way(complete):
    wire = b": ping\n\nevent: x\n" + delta(content="é\u2028").replace(b"data: ", b"data:")
    wire += b'data: {"choices":\ndata: [{"delta": {"content": "b"}, "finish_reason": "stop"}]}'
    pieces = [(bytes([byte]), lambda _: asyncio.sleep(0)) for byte in wire.replace(b"\n", b"\r\n")]
    stats, texts = await complete(*(each for pair in pieces for each in pair))
    assert (stats.num_errors, texts) == (0, ["é\u2028", "b"])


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
        ([b'{"choices": []}'], "no stream in it"),
        ([b"data: <html>\n\n"], "not in OpenAI's form"),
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


TWO = [{"prompt": "Café?"}, {"prompt": "b\u2028c"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "Café?\nb\u2028c"),
        ("p.txt", "\ufeffCafé? \r\n\r\n\r\nb\u2028c\r\n"),
        ("p.JSONL", '"Café?"\n"b\u2028c"\n'),
        ("p.txt", '\ufeff\n{"id": 1, "prompt": "Café?"}\r\n{"text": "b\u2028c", "answer": 2}'),
        ("p.json", json.dumps(TWO, indent=2)),
        ("p.json", json.dumps(["Café?", "b\u2028c"])),
        ("p", '{"body": {"prompt": "Café?", "model": "x"}}\n{"question": "b\\u2028c"}'),
    ],
)
def test_prompts_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_prompts(tmp_path / name) == TWO


def test_a_prompt_may_be_messages_with_fields_of_its_own(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    for entry, more in (
        (messages, {}),
        ({"messages": messages, "max_tokens": "5.0"}, {"max_tokens": 5}),
    ):
        (tmp_path / "p.jsonl").write_text(json.dumps(entry))
        assert read_prompts(tmp_path / "p.jsonl") == [{"messages": messages, **more}]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: it is not JSON"),
        (b'{"prompt": "a"}\n{"promt": "b"}', "line 2: it has no prompt.*promt"),
        (b'{"prompt": ""}', 'line 1: its prompt is ""'),
        (b'{"prompt": "a", "max_tokens": NaN}', "line 1: its max_tokens is NaN"),
        (b'{"messages": "a"}', "line 1: its messages"),
        (b'[\n{"prompt": "a"},\n{"prompt" "b"}\n]', "line 3: it is not JSON"),
        (b'[{"prompt": "a"}, 7]', "entry 2: 7 is no prompt"),
        (b"a\ncaf\xe9", "line 2: it is not UTF-8"),
        ("a".encode("utf-16-le"), "not UTF-8"),
        (b"\n \n", "no prompts"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_bad_line_of_prompts_is_named(tmp_path, content, words):
    (tmp_path / "p.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"p.txt.*{words}"):
        read_prompts(tmp_path / "p.txt")


def test_the_example_searches_against_its_stand_in_server(capsys):
    import bench_llm
    import bench_llm_server

    # No rate can meet this objective on TTFT, which makes the search a short one.
    given = {"model": "m", "max_tokens": 2, "quantile": 0.5, "ttft": 1e-9, "tpot": 1}
    with bench_llm_server.running("--ttft", "0.001") as url:
        bench_llm.main(argparse.Namespace(**given, prompts=None, save=None), url)
    printed = capsys.readouterr().out
    assert "a second: TTFT p99" in printed
    assert "no rate kept the p50 within ttft" in printed
