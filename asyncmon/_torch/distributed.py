"""The store of a torch.distributed job, its flight recorder, and what gives a process its group."""

import json
import sys
from typing import Any

MODULE = "torch.distributed.distributed_c10d"
SET_GROUP = "_update_default_pg"  # that module looks it up at each call, unlike the public ones


def default_store() -> Any:
    """The store of the default process group, which must exist."""
    return sys.modules[MODULE]._get_default_store()  # noqa: SLF001 (torch has no public way)


def unfinished_collective() -> tuple[int, bool] | None:
    """The number of one that may not have ended, and whether it is NCCL's. It calls no driver.

    gloo's threads note their ends out of order, so there `name_of_unfinished` has to confirm it.
    """
    for recorder, is_on_gpu in (("_dump_nccl_trace_json", True), ("_dump_fr_trace_json", False)):
        for status in _recorded(recorder, with_entries=False).get("pg_status", {}).values():
            begun = int(status["last_enqueued_collective"])
            ended = int(status["last_completed_collective"])
            if begun > max(ended, 0):
                return (max(ended, 0) + 1 if is_on_gpu else begun), is_on_gpu
    return None


def name_of_unfinished() -> str | None:
    """Of gloo's oldest, such as "all_reduce". None if all have ended."""
    for entry in _recorded("_dump_fr_trace_json", with_entries=True).get("entries", []):
        if not entry["retired"]:
            return str(entry["profiling_name"]).rpartition(":")[2]
    return None


def _recorded(recorder: str, with_entries: bool) -> dict[str, Any]:
    """Empty if this torch has no such recorder."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), recorder, None)
    return {} if dump is None else dict(json.loads(dump(with_entries, False)))
