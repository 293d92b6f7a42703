"""The Chrome trace of a profiled run."""

import gzip
import json
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from asyncmon._events.names import BENCH_CALL
from asyncmon.bench._callers.workload import require_torch
from asyncmon.bench._config import BenchmarkConfig


def check_traceable(path: str | os.PathLike[str]) -> None:
    """Raise now, rather than after the run, if no trace can be taken or written there."""
    require_torch("profiler_output_path")
    from asyncmon._torch.profiler import check_idle

    existed = os.path.lexists(path)
    try:
        open(path, "ab").close()
    except OSError as error:
        message = f"cannot write profiler_output_path ({error.strerror})"
        raise type(error)(error.errno, message, path) from None
    if not existed:
        os.unlink(path)
    check_idle()


def call_marker(config: BenchmarkConfig) -> Callable[[], AbstractContextManager[object]]:
    """What marks one call in the trace, if there is one."""
    if not config.profiler_output_path:
        return nullcontext
    from asyncmon._torch.profiler import marker

    return partial(marker, BENCH_CALL)


class Trace:
    """What the profiler sees in one process. Start and stop it while no caller is in a call."""

    def __init__(self) -> None:
        from asyncmon._torch.profiler import AllThreadsProfile

        self._profiler = AllThreadsProfile(record_shapes=True)
        self._names: dict[int, str] = {}  # by the system's id of each thread
        self.start = self._profiler.start
        self.stop = self._profiler.stop

    def name_this_thread(self, name: str) -> None:
        self._names[threading.get_native_id()] = name

    def document(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(file))
            document: dict[str, Any] = json.loads(file.read_bytes(), strict=False)
        # torch labels threads by number, and forgets some.
        label = {"ph": "M", "name": "thread_name", "pid": os.getpid()}
        events = []
        for thread_id, name in self._names.items():
            events.append(label | {"tid": thread_id, "args": {"name": name}})
        for event in document["traceEvents"]:
            is_replaced = event.get("name") == "thread_name" and event.get("tid") in self._names
            if not is_replaced:
                events.append(event)
        return document | {"traceEvents": events}


def write_trace(path: str | os.PathLike[str], documents: Sequence[dict[str, Any]]) -> None:
    """Join the documents of one or more processes, whose times count from the same base."""
    events = [event for document in documents for event in document["traceEvents"]]
    name = os.fspath(path)
    joined = documents[0] | {"traceName": name, "traceEvents": events}
    opener = gzip.open if name.endswith(".gz") else open
    with opener(path, "wt", encoding="utf-8") as file:
        file.write(json.dumps(joined))
