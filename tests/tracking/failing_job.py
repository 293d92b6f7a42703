"""A job for torchrun. In its nth attempt, rank 1 meets the nth fault in the arguments at step 3."""

import os
import signal
import sys
import threading

import torch.distributed as dist

import asyncmon as mon

folder, *faults = sys.argv[1:]


def fail(fault):
    if fault == "raise":
        raise RuntimeError("planted")
    mon.flush()
    if fault == "hang":  # until the watchdog has reported it, and a scheduler's time is up
        mon.register_event_handler(lambda _: os.kill(os.getpid(), 15), match="asyncmon.stall")
        with mon.timer("stuck"):
            threading.Event().wait()
    os.kill(os.getpid(), signal.Signals[fault])


with mon.track(folder, window_size="step", stall_after=2 if "hang" in faults else 100) as tracking:
    # The group comes after `track`. gloo would find an earlier attempt's addresses in the store.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt{tracking.attempt}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    for step in range(5):
        if step == 3 and rank == 1 and tracking.attempt <= len(faults):
            fail(faults[tracking.attempt - 1])
        with mon.timer("barrier"):
            dist.barrier()
        mon.record_many({"attempt": tracking.attempt}, step=step)
    dist.destroy_process_group()
