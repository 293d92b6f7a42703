"""`asyncmon bench URL`, on a loopback server."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytest.importorskip("aiohttp")

KEY = "sk-not-a-real-key"
CHUNKS = [
    *(
        {"choices": [{"delta": delta}]}
        for delta in ({"role": "assistant"}, *[{"content": "a"}] * 2)
    ),
    {"choices": [], "usage": {"completion_tokens": 3}},
]
STREAM = "".join(f"data: {data}\n\n" for data in (*map(json.dumps, CHUNKS), "[DONE]"))
QUICK = "-n", 4, "--warmup", 0


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            running.seen.append((self.command, self.headers, body))
            fails = "down" in self.path or ("flaky" in self.path and len(running.seen) % 2)
            self.send_response(401 if "locked" in self.path else 503 if fails else 200)
            self.end_headers()
            self.wfile.write((f"{self.path} {self.headers}" if fails else STREAM).encode())

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.seen, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def test_a_plain_endpoint_gets_the_method_headers_and_body(cli, server):
    Path("body.json").write_text('{"x": 1}')
    flags = "--method", "PUT", "-H", "X-Id: 7", "--body", "@body.json"
    result = cli("bench", server.url, *QUICK, *flags, "--json").json
    assert (result["name"], result["num_iters"]) == (server.url, 4)
    method, headers, body = server.seen[0]
    assert (method, headers["X-Id"], body) == ("PUT", "7", b'{"x": 1}')
    assert headers["Content-Type"] == "application/json"


def test_error_responses_are_counted_and_fail_a_gate(cli, server):
    flaky = "bench", f"{server.url}/flaky", *QUICK
    assert cli(*flaky, "--json").json["errors_by_kind"] == {"HTTP503Error": 2}
    assert cli(*flaky, "--require", "p99<1h").code == 1
    done = cli("bench", f"{server.url}/down", *QUICK)
    assert done.code == 2
    assert "no call succeeded: 4 of 4 calls failed: 4 × HTTP503Error" in done.err


def test_an_llm_gets_each_prompt_in_turn_and_its_figures_are_shown(cli, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "160")
    Path("prompts.txt").write_text("one\ntwo\nthree\n")
    flags = "--openai --model m --prompts prompts.txt --max-tokens 5 --objective ttft=1m,tpot=1m"
    flags += " --prefix-cache"
    done = cli("bench", server.url, *QUICK, *flags.split(), "--body", '{"seed": 1}')
    assert re.search(r"tokens a second.*Goodput.*within ttft.*ttft.*tpot.*itl", done.out, re.S)
    assert re.search(r"ttft .*tpot .*tokens/s", done.err)
    bodies = [json.loads(body) for _, _, body in server.seen]
    assert [body["messages"][0]["content"] for body in bodies] == ["one", "two", "three", "one"]
    assert bodies[0].items() >= {"model": "m", "max_tokens": 5, "seed": 1}.items()
    assert server.seen[0][1]["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("flags", "words", "fields"),
    [
        ("", 1024, {"max_tokens": 128, "ignore_eos": True}),
        (
            "--input-len 50 --output-len 7 --prefix-len 30",
            80,
            {"max_tokens": 7, "ignore_eos": True},
        ),
        ("--input-len 50 --max-tokens 7", 50, {"max_tokens": 7}),
        ("--prompts p.csv --output-len 7", 2, {"max_tokens": 7, "ignore_eos": True}),
    ],
)
def test_an_llm_gets_new_prompts_of_the_lengths_asked_for(cli, server, flags, words, fields):
    Path("p.csv").write_text("prompt,max_tokens\nHi,99\n")
    for _ in range(2):
        assert (
            cli("bench", server.url, *QUICK, "--openai", "--model", "m", *flags.split()).code == 0
        )
    bodies = [json.loads(body) for _, _, body in server.seen]
    texts = [body["messages"][0]["content"] for body in bodies]
    assert len(set(texts)) == len(texts)
    assert len(texts[-1].split()) == pytest.approx(words, abs=2)
    assert {
        name: bodies[-1][name] for name in bodies[-1].keys() & {"max_tokens", "ignore_eos"}
    } == fields


def test_short_repeats_do_not_all_measure_the_first_prompt(cli, server):
    Path("prompts.txt").write_text("".join(f"{n}\n" for n in range(100)))
    flags = "--openai --model m --prompts prompts.txt -n 1 --warmup 0 --repeats 3 --prefix-cache"
    for command in (["bench", server.url], ["compare", server.url, server.url]):
        server.seen.clear()
        assert cli(*command, *flags.split()).code == 0
        assert len({body for _, _, body in server.seen}) == 3


def test_a_rate_gets_as_many_callers_as_it_needs_unless_told(cli, server):
    for flags, callers in (((), None), (("-c", 2), 2)):
        result = cli("bench", server.url, *QUICK, "-r", 500, *flags, "--json").json
        assert result["benchmark_config"]["num_calling_threads"] == callers


def test_two_servers_are_compared(cli, server):
    sides = server.url, f"{server.url}/flaky"
    done = cli("compare", *sides, "-n", 10, "--warmup", 0, "--repeats", 2, "--fail-over", "5%")
    assert (done.code, done.err) == (1, "asyncmon: NEW fails more of its calls than OLD\n")


def test_no_key_is_printed_saved_or_logged(cli, server):
    outputs = "--save", "r.json", "--log", "r.jsonl", "--traceback"
    url = f"{server.url}/down?key={KEY}1"
    done = cli("bench", url, "-H", f"X-Key: {KEY}2", *QUICK, *outputs)
    assert "***" in done.out
    assert KEY not in done.out + done.err + Path("r.json").read_text() + Path("r.jsonl").read_text()


@pytest.mark.parametrize("llm", ["", "--openai --model m --prompts prompts.txt"])
@pytest.mark.parametrize(
    "url",
    ["{token}@{host}/down", "me:{token}@{host}/down", "{host}/{token}/down", "{host}/down?{token}"],
)
def test_no_token_in_a_url_is_printed_saved_logged_or_drawn(cli, server, url, llm):
    pytest.importorskip("plotly")
    token = "q8Zr" + "4LmT0x"
    url = "http://" + url.format(token=token, host=server.url.removeprefix("http://"))
    Path("prompts.txt").write_text("one\n")
    outputs = "--save", "r.json", "--log", "r.jsonl", "--html", "r.html", "--traceback"
    done = cli("bench", url, *QUICK, *llm.split(), *outputs)
    assert "HTTP503Error" in done.err
    assert token not in done.out + done.err
    assert [token in Path(name).read_text() for name in outputs[1::2]] == [False] * 3


def test_the_openai_key_goes_to_another_server_only_when_asked(cli, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path("prompts.txt").write_text("one\n")
    llm = *QUICK, "--openai", "--model", "m", "--prompts", "prompts.txt"
    assert "OPENAI_BASE_URL" in cli("bench", f"{server.url}/locked", *llm).err
    assert {headers["Authorization"] for _, headers, _ in server.seen} == {None}
    refused = cli("bench", f"{server.url}/locked", *llm, "-H", f"Authorization: Bearer {KEY}")
    assert server.seen[-1][1]["Authorization"] == f"Bearer {KEY}"
    assert "no Authorization was sent" not in refused.err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("URL --openai", "needs --model"),
        ("URL --model m", "add --openai"),
        ("URL --input-len 8", "add --openai"),
        ("URL --openai --model m --prompts bad.jsonl --input-len 8", "not for your own"),
        ("URL --openai --model m --output-len 8 --max-tokens 8", "give one"),
        ('URL --openai --model m --output-len 8 --body {"max_tokens":9}', "give one"),
        ("URL --openai --model m --input-len 99999999999", "too long"),
        ("URL --openai --model m --prompts bad.jsonl", "bad.jsonl, line 2"),
        ("URL --openai --model m --prompts absent", "absent: No such file"),
        ("URL --openai --model m --prompts bad.jsonl --body [1]", "JSON object"),
        ("URL -H secret", "no colon"),
        ("URL -i 3x4", "not for a URL"),
        ("URL --callers thread", "callers='task'"),
        ("127.0.0.1:8000", "http://"),
        ("os:getpid --openai", "is for a URL"),
    ],
)
def test_a_mistake_gets_one_line_and_sends_nothing(cli, server, args, words):
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{prompt: b}\n')
    assert words in cli("bench", *args.replace("URL", server.url).split()).error
    assert not server.seen
