"""The store of torchrun's agent, which is there before any process group is."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed

dist: Any = torch.distributed  # whose annotations leave the stores out

_TIMEOUT = timedelta(seconds=30)


def agent_store() -> Any:
    """A new connection to it. Raises `RuntimeError` if it does not answer."""
    host = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    return dist.TCPStore(host, port, is_master=False, timeout=_TIMEOUT)


def with_prefix(store: Any, prefix: str) -> Any:
    return dist.PrefixStore(prefix, store)
