"""Real processes, on this machine only."""

import sys

import pytest

PRELUDE = """
import multiprocessing, os, sys, threading, time
import numpy as np
import asyncmon as mon
from asyncmon.remote import Outbox, absorb

def rewards(seed):
    return np.random.default_rng(seed).normal(size=100)

def found(name):
    return [each for each in mon.collect() if each.name == name]

def check_rewards(seeds):
    got, all_of_them = found("reward")[0].summary, np.concatenate([rewards(each) for each in seeds])
    assert (got.count, got.min, got.max) == (len(all_of_them), all_of_them.min(), all_of_them.max())
    assert np.allclose([got.mean, got.stddev], [all_of_them.mean(), all_of_them.std()], rtol=1e-9)
"""


def test_spawned_actors_feed_the_driver_and_a_killed_one_loses_its_levels(run_python):
    run_python(
        PRELUDE
        + """
def act(number, pipe):
    outbox, stalled = Outbox(), threading.Event()
    mon.register_event_handler(lambda event: stalled.set(), match="asyncmon.stall")
    mon.get_stat("reward").add_many(rewards(number))
    mon.gauge("environments").set(10**number)
    with mon.watchdog(stall_after=0.05), mon.timer("rollout"):
        stalled.wait()
        pipe.send_bytes(outbox.take())
        pipe.recv()

def levels():
    return found("environments")[0].value, found("rollout")[0].in_flight

if __name__ == "__main__":
    spawn, stalls = multiprocessing.get_context("spawn"), []
    mon.register_event_handler(stalls.append, match="asyncmon.stall")
    pipes = [spawn.Pipe() for _ in range(2)]
    actors = [spawn.Process(target=act, args=(n, pipes[n][1]), daemon=True) for n in range(2)]
    for actor in actors:
        actor.start()
    for ours, _ in pipes:
        absorb(ours.recv_bytes())
    check_rewards(range(2))
    assert [each.data["pid"] for each in stalls] == [each.pid for each in actors]
    assert levels() == (11, 2)
    actors[1].kill()  # and not joined, so it stays as a zombie
    while levels() != (1, 1):
        time.sleep(0.05)
    check_rewards(range(2))
"""
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_sends_only_its_own_samples_through_an_inherited_outbox(run_python):
    run_python(
        PRELUDE
        + """
def act(seed):
    mon.get_stat("reward").add_many(rewards(seed))
    return outbox.take()

outbox = Outbox()
mon.get_stat("reward").add_many(rewards(0))
with multiprocessing.get_context("fork").Pool(2) as pool:
    for data in pool.map(act, range(1, 5)):
        absorb(data)
check_rewards(range(5))
"""
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_log_that_a_forked_actor_inherits_has_each_sample_and_stall_once(run_python):
    run_python(
        PRELUDE
        + """
import glob
from asyncmon.sinks import read_events

def act(outbox):
    outbox = outbox or Outbox(match="reward")
    fork.Process(target=mon.record, args=("reward", 100)).start()  # it has no outbox of its own
    outbox.take()
    seen, stalled = [], threading.Event()
    mon.register_event_handler(seen.append, match="reward")
    mon.register_event_handler(lambda event: stalled.set(), match="asyncmon.stall")
    with mon.watchdog(stall_after=0.05), mon.timer("rollout"):
        stalled.wait()
        mon.record("reward", 1), mon.record("private", 1)
        mon.step(0)
        assert len(seen) == 1, "the actor's own handler gets its window"
        results.put(outbox.take())

fork = multiprocessing.get_context("fork")
results = fork.SimpleQueue()
with mon.track("run", window_size="step"):
    for inherited in (None, Outbox(match="reward")):
        actor = fork.Process(target=act, args=(inherited,))
        actor.start(), actor.join()
        assert actor.exitcode == 0
        absorb(results.get())
events = [event for log in glob.glob("run/*.jsonl") for event in read_events(log)]
total = lambda name: sum(each.summary.sum for each in events if getattr(each, "stat", "") == name)
assert (total("reward"), total("private")) == (202, 2)
assert [each.name for each in events].count("asyncmon.stall") == 2
"""
    )


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_frames_travel_in_the_replies_of_torch_rpc(run_python):
    pytest.importorskip("torch")
    run_python(
        PRELUDE
        + """
os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
from torch.distributed import rpc

def join(rank):
    where = f"file://{os.path.abspath('rendezvous')}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=where, _transports=["uv"])
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)

def rollout(seed):
    with mon.timer("rollout"):
        mon.get_stat("reward").add_many(rewards(seed))
    return seed, outbox.take()

def serve():
    global outbox
    outbox = Outbox()
    join(1)
    rpc.shutdown()

actor = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
actor.start()
join(0)
for reply in [rpc.rpc_async("worker1", rollout, (seed,)) for seed in range(8)][::-1]:
    absorb(reply.wait()[1], labels={"actor": 1})
rpc.shutdown()
actor.join()
check_rewards(range(8))
assert [(each.labels, each.summary.count) for each in found("rollout")] == [({"actor": "1"}, 8)]
"""
    )
