"""For training loops: what is stuck, device time, many ranks, and worker processes."""

from asyncmon._watchdog.in_flight import InFlight, in_flight
from asyncmon._watchdog.watchdog import watchdog
from asyncmon.training._device_timer import device_timer
from asyncmon.training._ranks.merge import merge_ranks
from asyncmon.training._workers.initializer import worker_initializer

__all__ = [
    "InFlight",
    "device_timer",
    "in_flight",
    "merge_ranks",
    "watchdog",
    "worker_initializer",
]
