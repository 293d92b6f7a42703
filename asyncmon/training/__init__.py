"""For training loops: what is stuck, device time, many ranks, and worker processes."""

from asyncmon._probes.in_flight import InFlight, in_flight
from asyncmon._probes.watchdog import watchdog
from asyncmon.remote._ranks.merge import merge_ranks
from asyncmon.remote._workers.initializer import worker_initializer
from asyncmon.training._device_timer import device_timer

__all__ = [
    "InFlight",
    "device_timer",
    "in_flight",
    "merge_ranks",
    "watchdog",
    "worker_initializer",
]
