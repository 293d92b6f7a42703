"""Samples from other processes, as bytes that travel over any queue or remote call."""

from asyncmon.remote._absorb import absorb
from asyncmon.remote._outbox import Outbox

__all__ = ["Outbox", "absorb"]
