"""Whether a real Prometheus server agrees with a client, while workers are recycled and killed.

    python benchmarks/services_prometheus.py [uvicorn] [gunicorn] [gunicorn-preload]

For each server, three workers share a folder. Each is recycled after 250 requests, and one gets
SIGKILL halfway. The `prometheus` program scrapes them twice a second. All is on loopback.
"""

import asyncio
import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from fastapi import FastAPI

from asyncmon.integrations.asgi import AsyncmonMiddleware

REQUESTS, RATE, WORKERS = 1200, 80, 3
FAST, SLOW = 0.11, 0.6  # seconds, each just above a bucket's bound; one request in ten is slow
GUNICORN = "gunicorn -b 127.0.0.1:{port} -k uvicorn_worker.UvicornWorker -w 3 --max-requests 250"
SERVERS = {
    "uvicorn": "uvicorn --port {port} --workers 3 --limit-max-requests 250 --no-access-log",
    "gunicorn": GUNICORN,
    "gunicorn-preload": f"{GUNICORN} --preload",
}
COUNT = 'asyncmon_http_request_seconds_count{route="/sleep/{seconds}",status="200"}'
BUCKETS = COUNT.replace("_count", "_bucket")

app = FastAPI()
app.add_middleware(
    AsyncmonMiddleware, metrics_path="/metrics", shared_dir=os.environ.get("METRICS_DIR")
)


@app.get("/sleep/{seconds}")
async def sleep(seconds: float) -> int:
    await asyncio.sleep(seconds)
    return os.getpid()


def get(port: int, path: str) -> Any:
    """The reply's JSON, or None if the request failed."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", path)
        response = connection.getresponse()
        return json.loads(response.read()) if response.status == 200 else None
    return None


def query(port: int, promql: str) -> list[float]:
    reply = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": promql}))
    return [float(each["value"][1]) for each in reply["data"]["result"]] if reply else []


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("a server did not answer in time")
        time.sleep(0.2)


@contextlib.contextmanager
def started(command: list[str], folder: Path) -> Iterator[None]:
    variables = {"METRICS_DIR": str(folder / "metrics"), "XDG_RUNTIME_DIR": str(folder)}
    here, silent = Path(__file__).parent, subprocess.DEVNULL
    with subprocess.Popen(command, cwd=here, env=os.environ | variables, stderr=silent) as process:
        try:
            yield
        finally:
            process.terminate()


def prometheus_command(port: int, target: int, folder: Path) -> list[str]:
    job = {"job_name": "service", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (folder / "config.yml").write_text(json.dumps(config))
    options = f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"
    return ["prometheus", f"--web.listen-address=127.0.0.1:{port}", *options]


def send_load(port: int) -> tuple[list[tuple[int, float]], int]:
    """Each answer's worker and time, and how many the killed worker gave in its last second."""
    answers: list[tuple[int, float]] = []

    def request(number: int) -> None:
        if pid := get(port, f"/sleep/{FAST if number % 10 else SLOW}"):
            answers.append((pid, time.monotonic()))

    start = time.monotonic()
    with ThreadPoolExecutor(200) as pool:
        for number in range(REQUESTS):
            time.sleep(max(start + number / RATE - time.monotonic(), 0))
            pool.submit(request, number)
            if number == REQUESTS // 2:
                ours = {each.pid for each in psutil.Process().children(recursive=True)}
                victim = next(pid for pid, _ in reversed(answers) if pid in ours)
                os.kill(victim, signal.SIGKILL)
                killed_at = time.monotonic()
    return answers, sum(pid == victim and at > killed_at - 1 for pid, at in answers)


def check(name: str, folder: Path) -> bool:
    port, prometheus = free_port(), free_port()
    command = [sys.executable, "-m", *SERVERS[name].format(port=port).split()]
    with (
        started([*command, f"{Path(__file__).stem}:app"], folder),
        started(prometheus_command(prometheus, port, folder), folder),
    ):
        until(lambda: get(port, "/sleep/0"))
        until(lambda: query(prometheus, COUNT))  # an increase needs a first scrape to start from
        time.sleep(2)
        start = time.monotonic()
        answers, at_risk = send_load(port)
        until(lambda: get(port, "/openapi.json"))
        time.sleep(3)
        until(lambda: query(prometheus, COUNT))
        seconds = round(time.monotonic() - start + 1)

        def ask(promql: str) -> float:
            return query(prometheus, promql.replace("[]", f"[{seconds}s]"))[0]

        total = ask(f"max_over_time({COUNT}[])") - 1
        resets = ask(f"sum(resets({BUCKETS}[]))")
        increase, rate = ask(f"increase({COUNT}[])"), ask(f"rate({COUNT}[])")
        p50, p99 = (ask(f"histogram_quantile({q}, rate({BUCKETS}[]))") for q in (0.5, 0.99))
        in_flight = ask("sum(asyncmon_http_request_in_flight)")
    sent, workers = len(answers), len({pid for pid, _ in answers})
    facts = {
        f"{workers} workers lived": workers > WORKERS + 1,
        f"{total:.0f} of {sent} answers counted; the killed worker's last second had {at_risk}": (
            0 <= sent - total <= at_risk
        ),
        f"{resets:.0f} resets": resets == 0,
        f"increase {increase:.0f}": abs(increase / sent - 1) < 0.1,
        f"rate {rate:.1f}/s for {sent / seconds:.1f}/s": abs(rate * seconds / sent - 1) < 0.1,
        f"p50 {p50:.2f} s, in the bucket of {FAST} s": 0.1 < p50 <= 0.25,
        f"p99 {p99:.2f} s, in the bucket of {SLOW} s": 0.5 < p99 <= 1,
        f"{in_flight:.0f} left in flight": in_flight == 0,
    }
    print(name, *(f"{'ok' if ok else 'MISSED':<7}{fact}" for fact, ok in facts.items()), sep="\n  ")
    return all(facts.values())


def main() -> None:
    if shutil.which("prometheus") is None:
        raise SystemExit("the prometheus server is not installed")
    if unknown := set(sys.argv[1:]) - set(SERVERS):
        raise SystemExit(f"choose among {', '.join(SERVERS)}, not {', '.join(unknown)}")
    results = []
    for name in sys.argv[1:] or SERVERS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check(name, Path(folder)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
