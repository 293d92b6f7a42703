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
def serving(server, workers, folder):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        open(folder / "out", "a") as out,
        open(folder / "err", "a") as err,
    ):
        command = SERVERS[server].format(fd=listener.fileno(), workers=workers).split()
        paths = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
        variables = {"METRICS_DIR": str(folder / "metrics"), "XDG_RUNTIME_DIR": str(folder)}
        process = subprocess.Popen(
            [sys.executable, "-m", *command, "fastapi_service:app"],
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
    with serving("uvicorn", 1, tmp_path) as service:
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
    with serving(server, 2, tmp_path) as service:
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
