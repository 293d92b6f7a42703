"""The store of a torch.distributed job."""

from typing import Any

import torch.distributed as dist


def current_job() -> tuple[Any, int, int] | None:
    """The default group's store, this process's rank and the number of ranks."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()  # noqa: SLF001 (torch has no public way)
    return store, dist.get_rank(), dist.get_world_size()
