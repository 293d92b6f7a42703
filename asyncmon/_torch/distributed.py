"""The store of a torch.distributed job, and the function that gives a process its group."""

import sys
from typing import Any

MODULE = "torch.distributed.distributed_c10d"
SET_GROUP = "_update_default_pg"  # that module looks it up at each call, unlike the public ones


def default_store() -> Any:
    """The store of the default process group, which must exist."""
    return sys.modules[MODULE]._get_default_store()  # noqa: SLF001 (torch has no public way)
