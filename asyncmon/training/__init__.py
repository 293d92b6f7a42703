"""For training loops: what is stuck, many ranks, and worker processes."""

from asyncmon.training._in_flight import InFlight, in_flight
from asyncmon.training._watchdog import watchdog

__all__ = ["InFlight", "in_flight", "watchdog"]
