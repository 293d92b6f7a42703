"""Timing a plain torch loop that has no timers of its own."""
