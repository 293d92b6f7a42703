"""Assert on events and stats, move time by hand, and catch a blocked loop or a leaked task.

The pytest fixtures and the marker are built on these.
"""

from asyncmon.testing._capture import Capture, capture
from asyncmon.testing._clock import ManualClock, manual_clock
from asyncmon.testing._guards.allowance import allow_blocking
from asyncmon.testing._guards.guard import guard

__all__ = ["Capture", "ManualClock", "allow_blocking", "capture", "guard", "manual_clock"]
