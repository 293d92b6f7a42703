"""The FastAPI example under real servers, on loopback."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from asyncmon.runs import load

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
parser = pytest.importorskip("prometheus_client.parser")

ROOT = Path(__file__).parents[2]
SERVERS = {
    "uvicorn": "uvicorn --fd {fd} --no-access-log --workers {workers}",
    "gunicorn": "gunicorn -b fd://{fd} -k uvicorn_worker.UvicornWorker -w {workers} --preload",
}


class Service:
    def __init__(self, process, port, folder):
        self.process, self.port, self.folder = process, port, folder

    def get(self, path, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def total(self, name, **labels):
        families = parser.text_string_to_metric_families(self.get("/metrics")[1])
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def served(self):
        return self.total("asyncmon_http_request_seconds_count", route="/suggest/{name}")

    def workers(self):
        """The ids of the processes that have started to serve."""
        lines = (self.folder / "err").read_text().splitlines()
        return [int(x.split("[")[-1][:-1]) for x in lines if "Started server process" in x]

    def stop(self):
        """The log's entries, after SIGTERM."""
        self.process.terminate()
        self.process.wait(60)
        assert "Traceback" not in (self.folder / "err").read_text()
        return [json.loads(line) for line in (self.folder / "out").read_text().splitlines()]


@contextlib.contextmanager
def serving(server, workers, folder, app="fastapi_service:app", launcher=()):
    folder.mkdir(exist_ok=True)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        open(folder / "out", "a") as out,
        open(folder / "err", "a") as err,
    ):
        command = SERVERS[server].format(fd=listener.fileno(), workers=workers).split()
        paths = os.pathsep.join([str(ROOT), str(ROOT / "examples"), str(folder)])
        variables = {"TMPDIR": str(folder.parent), "XDG_RUNTIME_DIR": str(folder)}
        process = subprocess.Popen(
            [sys.executable, *launcher, "-m", *command, app],
            env=os.environ | variables | {"PYTHONPATH": paths},
            pass_fds=[listener.fileno()],
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            yield Service(process, listener.getsockname()[1], folder)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def logged_requests(entries):
    windows = [each for each in entries if each.get("stat") == "http/request"]
    return sum(each["http/request.count"] for each in windows)


def test_uvicorn_dies_of_sigterm_with_every_request_and_no_secret_in_the_log(tmp_path):
    with serving("uvicorn", 1, tmp_path / "a") as service:
        for _ in range(18):
            assert service.get("/suggest/asinkio") == (200, '["asyncio"]')
        assert "asyncio" in service.get("/modules")[1].split()
        assert service.get("/suggest/zzzzzzzz", Authorization="Bearer abc")[0] == 404
        assert (service.served(), service.total("asyncmon_log_lines_total")) == (19, 1)
        entries = service.stop()
    assert (service.process.returncode, logged_requests(entries)) == (-signal.SIGTERM, 20)
    warning, miss = [each for each in entries if each["event"] in ("no suggestion", "miss")]
    assert miss["request_id"] == warning["request_id"]
    assert miss["headers"]["authorization"] == "[redacted]"


@pytest.mark.parametrize("server", SERVERS)
def test_any_worker_shows_all_requests_after_a_restart_and_a_kill(tmp_path, server):
    if server == "gunicorn":
        pytest.importorskip("uvicorn_worker")
    with serving(server, 2, tmp_path / "a") as service:
        until(lambda: len(service.workers()) == 2)
        service.get("/suggest/asinkio")
        until(lambda: service.total("asyncmon_cached_names") == 1)
        for _ in range(39):
            service.get("/suggest/asinkio")
        first, second = service.workers()
        os.kill(first, signal.SIGTERM)  # at once, so only its shutdown can have saved the last
        until(lambda: len(service.workers()) == 3)
        until(lambda: service.served() == 40)
        os.kill(second, signal.SIGKILL)
        until(lambda: len(service.workers()) == 4)
        assert [service.served() for _ in range(10)] == [40] * 10
        until(lambda: service.total("asyncmon_cached_names") == 0)
        service.stop()


def test_two_servers_never_mix_and_the_next_removes_what_they_leave(tmp_path):
    with serving("uvicorn", 2, tmp_path / "a") as one, serving("uvicorn", 2, tmp_path / "b") as two:
        for service, count in ((one, 7), (two, 5)):
            for _ in range(count):
                service.get("/suggest/asinkio")
        until(lambda: (one.served(), two.served()) == (7, 5))
        one.stop()
        two.stop()
    left = set(tmp_path.glob("asyncmon-server-*"))
    with serving("uvicorn", 2, tmp_path / "c") as later:
        assert later.served() == 0
    assert (len(left), left & set(tmp_path.glob("asyncmon-server-*"))) == (2, set())


def test_the_examples_slow_query_is_logged_with_its_line_and_its_requests_id(tmp_path):
    with serving("uvicorn", 1, tmp_path / "a") as service:
        assert service.get("/balance/7") == (200, "20050")
        [slow] = [entry for entry in service.stop() if entry["event"] == "asyncmon.request.slow"]
    line = slow["lines"][0]
    source = Path(line["file"]).read_text().splitlines()[line["line"] - 1]
    assert ("HIGHEST_BALANCE" in source, line["state"]) == (True, "in thread")
    assert (slow["route"], slow["level"], len(slow["request_id"])) == (
        "/balance/{customer}",
        "warning",
        32,
    )


UNCHANGED = """
import asyncio, fastapi
app = fastapi.FastAPI()
@app.get("/slow/{n}")
async def slow(n: int):
    await asyncio.sleep(n)
@app.get("/fail")
async def fail(request: fastapi.Request):
    raise KeyError("on purpose", [key for key in request.scope if "asyncmon" in key])
from asyncmon.integrations.asgi import AsyncmonMiddleware
admin = fastapi.FastAPI()
admin.get("/own")(lambda: None)
admin.get("/health")(lambda: None)
app.mount("/admin", AsyncmonMiddleware(admin, exclude="*/health"))
"""


@pytest.mark.parametrize(("server", "workers"), [("uvicorn", 1), ("gunicorn", 2)])
def test_the_command_explains_an_unchanged_servers_requests(tmp_path, server, workers):
    if server == "gunicorn":
        pytest.importorskip("uvicorn_worker")
    (tmp_path / "shop.py").write_text(UNCHANGED)
    launcher = ["-m", "asyncmon", "run", "--quiet", "--dir", str(tmp_path / "run")]
    with serving(server, workers, tmp_path, "shop:app", launcher) as service:
        paths = "/admin/own", "/admin/health", "/slow/0", "/slow/2", "/fail"
        assert [service.get(path)[0] for path in paths] == [200, 200, 200, 200, 500]
        service.process.terminate()
        service.process.wait(60)
    run = load(tmp_path / "run")
    [slow] = [one for one in run.findings if one.message.startswith("GET /slow/{n}: ")]
    assert (slow.code, slow.function, slow.line) == ("slow_requests", "slow", 6)
    counts = {timing.path[-1]: timing.count for timing in run.breakdown()}
    assert counts == {"http/request": 4, "GET /slow/{n}": 2, "GET /fail": 1, "GET /admin/own": 1}
    assert (run.bottleneck.function, run.bottleneck.line) == ("slow", 6)
    stops = [(one.message, one.line) for one in run.findings if one.code == "terminated"]
    stop = "The process was stopped by SIGTERM, after the server had shut down.", None
    assert workers > 1 or stops == [stop]
    errors = (tmp_path / "err").read_text()
    assert ("'on purpose', []" in errors, "integrations/asgi" in errors) == (True, False)
