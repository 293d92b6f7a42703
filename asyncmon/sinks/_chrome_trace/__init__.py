"""Timed blocks as a trace that Perfetto opens."""
