"""Timed blocks: which are in flight, and inside which."""
