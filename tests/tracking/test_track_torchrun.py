"""`track` under real torchrun agents, on the loopback interface."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from asyncmon.runs import load

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="it needs torch"),
    pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface"),
    pytest.mark.timeout(300),
]

# torchrun's store listens on every interface, unless its process has one on that port already.
AGENT = """
import sys, torch
from torch.distributed import TCPStore, run

port, listener, *args = sys.argv[1:]
if listener:
    store = TCPStore(
        "127.0.0.1", int(port), is_master=True, multi_tenant=True, master_listen_fd=int(listener),
        use_libuv=torch.__version__ >= "2.13",
    )
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *args])
"""


def torchrun(folder, *hosts):
    """Run an agent with each list of arguments, and return their exit codes."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        port, agents = str(server.getsockname()[1]), []
        for index, args in enumerate(hosts):
            listener = "" if index else str(server.fileno())
            place = [f"--nnodes={len(hosts)}", f"--node-rank={index}"]
            command = [sys.executable, "-c", AGENT, port, listener, *place, *args]
            fds = [server.fileno()]
            agents.append(subprocess.Popen(command, cwd=folder, env=environment, pass_fds=fds))
    try:
        return [each.wait(250) for each in agents]
    finally:
        for each in agents:
            each.terminate()


def test_two_hosts_with_their_own_folders_agree_on_the_run_through_a_restart(tmp_path):
    job = ["--max-restarts=1", str(Path(__file__).with_name("failing_job.py"))]
    assert torchrun(tmp_path, [*job, "a", "raise"], [*job, "b", "raise"]) == [0, 0]
    run = load([tmp_path / "a", tmp_path / "b"])
    assert (run.status, run.attempts, len(run.logs)) == ("ok", 2, 4)
    assert (run.summary("attempt").count, run.summary("attempt").min) == (10, 2)

    [first] = (tmp_path / "b").glob("attempt1-rank1*")
    assert "Rank 1 failed at step 2: RuntimeError: planted" in load(first).findings[0].message
    [second] = (tmp_path / "a").glob("attempt2-rank0*")
    lines = [json.loads(line) for line in second.read_text().splitlines()]
    merged = [each for each in lines if each.get("merged") and each["stat"] == "attempt"]
    assert [(each["step"], each["count"]) for each in merged] == [(step, 2) for step in range(5)]
