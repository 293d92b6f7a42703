"""URL targets beside NVIDIA's aiperf, against servers that this script starts on loopback.

    python benchmarks/servers.py [known] [real] [requests] [streams] [--aiperf PATH]
        [--seconds 4] [--aiperf-runs 4]

known: a server whose TTFT and TPOT are known. real: `transformers serve` with a small LLM.
requests, streams: the most that one load generator holds before it distorts.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from asyncmon.bench import OpenAITarget, ThroughputBenchmark

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["tides", "sourdough", "compound interest", "vaccines", "chess openings", "volcanoes"]
PROMPTS = [f"Write a long essay on {topic}." for topic in TOPICS]
TTFT, TPOT = 0.1, 0.01
DISTORTION = 0.1
ASK_LATENESS = b"late?"


class Figures(NamedTuple):
    ttft: float
    tpot: float
    tokens: float
    rate: float
    """Of the requests that succeeded, while requests were being sent."""
    warnings: tuple[str, ...] = ()


def ours(url: str, tokens: int, count: int, callers: int | None, rate: float | None) -> Figures:
    target = OpenAITarget(url, MODEL, body={"max_tokens": tokens}, prefix_cache=True)  # as aiperf
    bench = ThroughputBenchmark(target)
    for prompt in PROMPTS:
        bench.add_input(prompt)
    load = {"rate": rate, "arrivals": "constant", "order": "sequential", "on_error": "count"}
    stats = bench.benchmark(callers, 1, count, **load)
    if not stats.num_iters:
        sys.exit(stats.warnings["errors"])
    each = stats.num_tokens / stats.num_iters
    return Figures(stats.ttft.mean, stats.tpot.mean, each, stats.steady_rate, tuple(stats.warnings))


def theirs(url: str, tokens: int, count: int, callers: int | None, rate: float | None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.jsonl")
        prompts.write_text("".join(json.dumps({"text": text}) + "\n" for text in PROMPTS))
        flags = {
            "--model": MODEL,
            "--url": url,
            "--endpoint-type": "chat",
            "--input-file": prompts,
            "--custom-dataset-type": "single_turn",
            "--extra-inputs": f"max_tokens:{tokens}",
            "--request-count": count,
            "--warmup-request-count": callers or 1,
            "--artifact-dir": folder,
            "--ui-type": "none",
            **({"--concurrency": callers} if callers else {}),
            **({"--request-rate": rate, "--request-rate-mode": "constant"} if rate else {}),
        }
        command = [arguments.aiperf, "profile", "--streaming", "--use-server-token-count"]
        command += ["--no-gpu-telemetry", "--no-server-metrics"]  # Or it probes other ports.
        command += [str(word) for pair in flags.items() for word in pair]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        if done.returncode:
            sys.exit(f"aiperf failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
        summary = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
        records = map(json.loads, Path(folder, "profile_export.jsonl").read_text().splitlines())
    starts = [
        record["metadata"]["request_start_ns"]
        for record in records
        if record["metadata"]["benchmark_phase"] == "profiling" and not record.get("error")
    ]

    def mean(metric: str) -> float:
        return summary.get(metric, {}).get("avg", float("nan"))

    # What aiperf calls inter-token latency is TPOT.
    times = mean("time_to_first_token") / 1e3, mean("inter_token_latency") / 1e3
    sent = (len(starts) - 1) / (max(starts) - min(starts)) * 1e9
    return Figures(*times, mean("output_sequence_length"), sent)


def chunk(data: object) -> bytes:
    event = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def completion(delta: dict[str, str] | None, finish: str | None = None, **more: object) -> bytes:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return chunk({"object": "chat.completion.chunk", "choices": choices, **more})


class KnownServer(asyncio.Protocol):
    """Does so little for a request that a client on the other core runs out of CPU first."""

    HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
    HEAD += b"Transfer-Encoding: chunked\r\n\r\n" + completion({"role": "assistant"})
    TOKEN = completion({"content": " word"})
    sent, lateness = 0, 0.0

    def __init__(self, tokens: int, last: bytes) -> None:
        self.tokens, self.last, self.received = tokens, last, b""
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.received += data
        if self.received == ASK_LATENESS:
            self.transport.write(b"%f" % (KnownServer.lateness / max(KnownServer.sent, 1)))
            KnownServer.sent, KnownServer.lateness = 0, 0.0
        elif self.received.endswith(b"}"):  # The end of the request's JSON.
            self.received, due = b"", self.loop.time() + TTFT
            self.transport.write(self.HEAD)
            self.loop.call_at(due, self.send, due, self.tokens)

    def send(self, due: float, left: int) -> None:
        if not self.transport.is_closing():
            KnownServer.sent += 1
            KnownServer.lateness += self.loop.time() - due
            self.transport.write(self.TOKEN if left > 1 else self.last)
            if left > 1:
                self.loop.call_at(due + TPOT, self.send, due + TPOT, left - 1)


async def serve(port: int, tokens: int) -> None:
    usage = {"prompt_tokens": 1, "completion_tokens": tokens, "total_tokens": tokens + 1}
    last = completion({"content": " word"}, "length") + completion(None, usage=usage)
    last += chunk("[DONE]") + b"0\r\n\r\n"
    server = await asyncio.get_running_loop().create_server(
        lambda: KnownServer(tokens, last), "127.0.0.1", port, backlog=4096
    )
    await server.serve_forever()


@contextlib.contextmanager
def running(*command: object) -> Iterator[str]:
    """Start a server on a free port, and give its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # The other core is the client's.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=environment) as server,
    ):
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"the server did not start:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def side_by_side(label: str, a: Figures, b: Figures, within: float | None) -> None:
    for name, scale, unit in (("ttft", 1e3, "ms"), ("tpot", 1e3, "ms"), ("tokens", 1, "a call")):
        x, y = getattr(a, name), getattr(b, name)
        target = "no target"
        if within:
            target = f"within {within:.0%}: {'met' if abs(x / y - 1) <= within else 'MISSED'}"
        figures = f"{x * scale:.2f} {unit}, aiperf {y * scale:.2f}"
        print(f"{f'{label}, {name}':<34}{figures:<36}{x / y:6.3f}x  ({target})", flush=True)


def known() -> None:
    with running(sys.executable, __file__, "--serve", 20) as url:
        for label, callers, rate in (("8 a second", None, 8), ("4 callers", 4, None)):
            load = url, 20, 60, callers, rate
            side_by_side(f"known server, {label}", ours(*load), theirs(*load), 0.02)


def real() -> None:
    command = arguments.transformers, "serve", MODEL, "--host", "127.0.0.1", "--dtype", "float32"
    with running(*command) as url:
        load = url, 8, 2 * len(PROMPTS), 1, None
        side_by_side("transformers serve", ours(*load), theirs(*load), None)


def is_distorted(figures: Figures, rate: float) -> bool:
    worst = max(figures.ttft / TTFT, figures.tpot / TPOT, rate / figures.rate)
    return worst > 1 + DISTORTION


class Limit(NamedTuple):
    held: float = 0.0
    failed: float = math.inf
    beyond: Figures | None = None
    """What was measured at `failed`."""
    server_lateness: float = 0.0

    def text(self, scale: float) -> str:
        held, failed = (f"{rate * scale:,.0f}" for rate in (self.held, self.failed))
        if not self.beyond:
            return f"{held} or more"
        return f"{held} (not {failed})" if self.held else f"under {failed}"


def search(
    run: Callable[..., Figures], url: str, tokens: int, rates: list[float], most_runs: int
) -> Limit:
    """Bisect for the highest of the rates that is measured rightly."""
    found = Limit()
    for _ in range(most_runs):
        if not (left := [rate for rate in rates if found.held < rate < found.failed]):
            break
        rate = left[(len(left) - 1) // 2]
        figures = run(url, tokens, round(rate * arguments.seconds), None, rate)
        lateness = take_lateness(url)
        if is_distorted(figures, rate):
            found = Limit(found.held, rate, figures, lateness)
        else:
            found = found._replace(held=rate)
    return found


def take_lateness(url: str) -> float:
    """The mean time by which the known server sent its tokens late, since it was last asked."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server:
        server.sendall(ASK_LATENESS)
        return float(server.recv(100))


def limit(label: str, tokens: int, lowest_rate: float, scale: float) -> None:
    rates = [lowest_rate * 1.5**step for step in range(11)]
    with running(sys.executable, __file__, "--serve", tokens) as url:
        a = search(ours, url, tokens, rates, len(rates))
        # A generator that is far past its limit takes long to finish, so begin below ours.
        b = search(theirs, url, tokens, [r for r in rates if r <= a.failed], arguments.aiperf_runs)
    are_settled = all(each.failed < 2 * each.held for each in (a, b))
    ratio = f"{a.held / b.held:6.1f}x" if are_settled else "      -"
    figures = f"{a.text(scale)}, aiperf {b.text(scale)}"
    print(f"{label:<34}{figures:<44}{ratio}  (no target)", flush=True)
    if not a.beyond:
        return
    said = sorted({"busy_client", "late_generator"} & set(a.beyond.warnings))
    verdict = "met" if said else "MISSED"
    # The server reads a request about as late as it sends a token, and both add to the TTFT.
    if not said and 2 * a.server_lateness > max(a.beyond.ttft - TTFT, DISTORTION * TTFT) / 2:
        verdict = "not judged, as most of the delay was the server's"
    print(f"{'  beyond that, it warns':<34}{', '.join(said):<53}(any warning: {verdict})")
    ttft, tpot, late = (1e3 * t for t in (a.beyond.ttft, a.beyond.tpot, a.server_lateness))
    print(f"  there, TTFT {ttft:.1f} ms, TPOT {tpot:.1f} ms; the server was {late:.1f} ms late")


if __name__ == "__main__":
    checks = {
        "known": known,
        "real": real,
        "requests": lambda: limit("requests a second, undistorted", 1, 50, 1),
        "streams": lambda: limit("streams at once, undistorted", 91, 12, TTFT + 90 * TPOT),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help="all, unless named")
    parser.add_argument("--aiperf", default="aiperf", help="the command")
    parser.add_argument("--transformers", default=Path(sys.executable).with_name("transformers"))
    parser.add_argument("--seconds", type=float, default=4, help="of arrivals at each rate")
    parser.add_argument("--aiperf-runs", type=int, default=4, help="the most, for each limit")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(checks):
        parser.error(f"unknown check {unknown.pop()!r}: choose from {', '.join(checks)}")
    if arguments.serve:
        asyncio.run(serve(arguments.port, arguments.serve))
    for name in arguments.checks or checks:
        checks[name]()
