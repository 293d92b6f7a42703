"""Assert on events and stats, and move time by hand. The pytest fixtures are built on these."""

from asyncmon.testing._capture import Capture, capture
from asyncmon.testing._clock import ManualClock, manual_clock

__all__ = ["Capture", "ManualClock", "capture", "manual_clock"]
