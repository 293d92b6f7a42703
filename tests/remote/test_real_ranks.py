"""Real processes, with gloo on the loopback interface."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from asyncmon import StatEvent
from asyncmon.sinks import read_events

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

# torchrun's store listens on every interface, unless its process has one on that port already.
TORCHRUN = """
import socket, sys, torch
from torch.distributed import TCPStore, run

server = socket.create_server(("127.0.0.1", 0))
port = server.getsockname()[1]
store = TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=server.detach(),
    use_libuv=torch.__version__ >= "2.13",
)
run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""

POOLED = """
import numpy as np, torch.distributed as dist
import asyncmon as mon
from asyncmon._runtime import lifecycle
from asyncmon.sinks import JsonlSink
from asyncmon.training import merge_ranks

lifecycle.EXIT_TIMEOUT = 100  # for a loaded machine
dist.init_process_group("gloo")
rank = dist.get_rank()
mon.configure(window_size="step")
mon.register_event_handler(JsonlSink(f"rank{rank}.jsonl"))
merge_ranks(timeout=100)
for step in range(5):
    mon.get_stat("loss").add_many(np.random.default_rng([rank, step]).normal(size=50 + 99 * rank))
    mon.get_stat("wait", unit="s").add(9 if rank == step % 4 else 1)
    mon.get_stat("timed", window_size=0.01).add(rank)
    mon.step(step)
    dist.barrier()
mon.record("unfinished", 1)
dist.destroy_process_group()
"""

ONE_DIES = """
import os, signal, sys, time, torch.distributed as dist
import asyncmon as mon
from asyncmon._runtime import clock
from asyncmon.sinks import JsonlSink
from asyncmon.training import merge_ranks

rank, port = map(int, sys.argv[1:])
store = dist.TCPStore("127.0.0.1", port)
dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
mon.configure(window_size="step")
mon.register_event_handler(JsonlSink(f"rank{rank}.jsonl"))
seen = []
mon.register_event_handler(lambda event: event.merged and seen.append(event), match="loss")
real_ns, skipped = clock.real_ns, 0
clock.real_ns = lambda: real_ns() + skipped

with merge_ranks(timeout=100):
    for step in range(4):
        mon.record("loss", 10**rank)
        mon.step(step)
        if step == 0:
            while rank == 0 and not seen:
                time.sleep(0.01)
            dist.barrier()
            if rank == 2:
                store.wait(["0 is past the barrier", "1 is past the barrier"])
                os.kill(os.getpid(), signal.SIGKILL)
            store.set(f"{rank} is past the barrier", "")
    if rank == 0:  # the time-out passes only once the living rank has reported
        store.wait(["1 has left"])
        while len(seen) < 4:
            time.sleep(0.1)
            skipped += 25 * 10**9
        mon.flush(None)
store.set(f"{rank} has left", "")
store.check([f"{rank} has left"])
"""

# It uses torchrun's store without gloo, whose own keys go stale in a restart.
RESTARTED = """
import os, signal, torch.distributed as dist
import asyncmon as mon
from asyncmon.sinks import JsonlSink
from asyncmon.training import merge_ranks

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store, rank, world_size = next(dist.rendezvous("env://"))
mon.configure(window_size="step")
mon.register_event_handler(JsonlSink(f"attempt{attempt}-rank{rank}.jsonl"))
if (attempt, rank) == (0, 1):
    store.wait(["rank 0 merges"])
    os._exit(1)
with merge_ranks(timeout=100, store=store, rank=rank, world_size=world_size):
    for step in range(3):
        mon.record("loss", 10**attempt)
        mon.step(step)
    if attempt == 0:
        store.wait(["asyncmon/1/turn/0"])
        store.set("rank 0 merges", "")
        signal.pause()
"""


@contextlib.contextmanager
def loopback_store():
    import torch

    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    use_libuv = torch.__version__ >= "2.13"  # older ones may refuse it a socket of ours
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=server.detach(), use_libuv=use_libuv
    )
    yield store.port


def torchrun(ranks, script, cwd, *flags):
    command = [sys.executable, "-c", TORCHRUN, f"--nproc-per-node={ranks}", *flags, script]
    options = {"cwd": cwd, "env": ENVIRONMENT, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as launcher:
        try:
            printed, _ = launcher.communicate()
        finally:
            launcher.terminate()  # it passes this on to the ranks, which a kill would orphan
    assert launcher.returncode == 0
    return printed


def merged(events, stat):
    return [each for each in events if getattr(each, "merged", False) and each.stat == stat]


def test_four_ranks_under_torchrun_give_what_numpy_gives_for_all_samples(tmp_path):
    (tmp_path / "job.py").write_text(POOLED)
    torchrun(4, "job.py", tmp_path)

    events = list(read_events(tmp_path / "rank0.jsonl"))
    assert [event.step for event in merged(events, "loss")] == list(range(5))
    for event in merged(events, "loss"):
        pooled = np.concatenate(
            [np.random.default_rng([r, event.step]).normal(size=50 + 99 * r) for r in range(4)]
        )
        got = event.summary
        assert (got.count, got.min, got.max) == (len(pooled), pooled.min(), pooled.max())
        assert (got.mean, got.stddev) == pytest.approx((pooled.mean(), pooled.std()), rel=1e-9)
        for q in (0.1, 0.5, 0.99):
            exact = np.quantile(pooled, q, method="inverted_cdf")
            assert got.quantile(q) == pytest.approx(exact, rel=0.0055)
    assert [event.slowest_rank for event in merged(events, "wait")] == [0, 1, 2, 3, 0]
    assert sum(event.summary.count for event in merged(events, "timed")) == 20
    assert sum(event.summary.count for event in merged(events, "unfinished")) == 4
    assert all(isinstance(event, StatEvent) for event in events), "no rank is missing"
    assert {(each.rank, each.merged) for each in read_events(tmp_path / "rank3.jsonl")} == {
        (3, False)
    }


def test_a_killed_rank_is_named_and_the_others_go_on(tmp_path):
    (tmp_path / "job.py").write_text(ONE_DIES)
    with loopback_store() as port:
        commands = [[sys.executable, "job.py", str(rank), str(port)] for rank in range(3)]
        ranks = [subprocess.Popen(each, cwd=tmp_path, env=ENVIRONMENT) for each in commands]
        try:
            assert [rank.wait() for rank in ranks] == [0, 0, -9]
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    events = list(read_events(tmp_path / "rank0.jsonl"))
    assert [event.summary.sum for event in merged(events, "loss")] == [111, 11, 11, 11]
    missing = [event.data for event in events if event.name == "asyncmon.ranks.missing"]
    assert [each["step"] for each in missing if each["step"] is not None] == [1, 2, 3]
    assert all(each["ranks"] == [2] for each in missing)


def test_the_ranks_merge_again_after_an_elastic_restart(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    torchrun(2, "job.py", tmp_path, "--max-restarts=1")
    events = list(read_events(tmp_path / "attempt1-rank0.jsonl"))
    assert [event.summary.sum for event in merged(events, "loss")] == [20, 20, 20]
    assert all(isinstance(event, StatEvent) for event in events), "no rank is missing"


def test_the_ddp_example_merges_ranks_and_their_loaders(tmp_path):
    printed = torchrun(2, Path(__file__).parents[2] / "examples" / "ddp.py", tmp_path)
    for epoch in range(3):
        assert f"epoch {epoch} load: 256 samples" in printed
        assert f"epoch {epoch} loss: 256 samples" in printed
    assert "missing" not in printed
