"""What a worker and its parent say to each other.

A worker connects and sends a `Greeting`, which the parent answers with the stall limits of its
watchdogs. From then on the parent sends requests, each a `NUMBER`. The worker sends frames, each
after the number of the request that it answers.
"""

import os
import socket
import struct
import sys
from typing import Any, NamedTuple

import msgspec

NUMBER = struct.Struct("<q")
UNASKED, GOODBYE = 0, -1

PATIENCE = 2.0  # seconds that either side waits for the other, when the worker is ending


class Address(NamedTuple):
    """Any local process can connect, but only those that know the secret are listened to."""

    family: int
    name: Any
    secret: bytes


class Greeting(msgspec.Struct):
    secret: bytes
    pid: int
    bus_token: bytes | None  # without one, the connection only tells of a SIGTERM


def listen() -> tuple[socket.socket, Address]:
    """It makes no file, so it works with any `TMPDIR`, and a killed parent leaves nothing."""
    if sys.platform == "linux":
        name = f"\0asyncmon-{os.urandom(16).hex()}"
        listener = socket.create_server(name, family=socket.AF_UNIX, backlog=1024)
    else:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    return listener, Address(listener.family, listener.getsockname(), os.urandom(16))
