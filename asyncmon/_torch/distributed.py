"""The store of a torch.distributed job."""

from typing import Any

import torch.distributed as dist


def default_store() -> Any:
    """The store of the default process group, which must exist."""
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001 (torch has no public way)
