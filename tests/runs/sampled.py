"""Logs of sampled stacks, written from a short notation."""

from tests.runs.planted import event

LIBRARY = {
    "acquire": ("asyncio.locks", "Semaphore.acquire"),
    "get": ("asyncio.queues", "Queue.get"),
    "put": ("asyncio.queues", "Queue.put"),
    "read": ("asyncio.streams", "StreamReader.read"),
    "sleep": ("asyncio.tasks", "sleep"),
    "event": ("threading", "Event.wait"),
    "select": ("selectors", "EpollSelector.select"),
    "result": ("concurrent.futures._base", "Future.result"),
    "loader": ("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter._get_data"),
    "worker": ("torch.utils.data._utils.worker", "_worker_loop"),
    "all_reduce": ("torch.distributed.distributed_c10d", "all_reduce"),
    "communicate": ("asyncio.subprocess", "Process.communicate"),
    "greenlet": ("sqlalchemy.util.concurrency", "greenlet_spawn"),
    "httpx pool": ("httpcore._async.connection_pool", "AsyncPoolRequest.wait_for_connection"),
    "httpx2 pool": ("httpcore2._async.connection_pool", "AsyncPoolRequest.wait_for_connection"),
    "httpx lock": ("httpcore._synchronization", "AsyncLock.__aenter__"),
    "http2": ("httpcore._async.http2", "AsyncHTTP2Connection._receive_events"),
    "flag": ("asyncio.locks", "Event.wait"),
    "lock": ("anyio._backends._asyncio", "Lock.acquire"),
    "recv": ("websockets.client", "Connection.recv"),
}


def own(function, line, file="/job/job.py", **source):
    """A frame of the user's."""
    return (file, "__main__"), line, function, {"digest": line} | source


def sample(state, actor, share, *frames, end="", timer=None, on_loop=False):
    """`share` is of its window. A frame is `own(...)`, or a key of `LIBRARY`."""
    return state, actor, share, frames, end, on_loop, timer


def running(share, *frames, actor="main thread", **more):
    return sample("running", actor, share, *frames, **more)


def waiting(share, *frames, actor="main thread", **more):
    return sample("waiting", actor, share, *frames, **more)


def awaiting(count, *frames, actor="task", **more):
    return sample("awaiting", actor, count, *frames, **more)


IDLE_LOOP = waiting(1, own("<module>", 99, call="asyncio.run"), "select", end="loop", on_loop=True)
GATHERING = awaiting(1, own("main", 90), actor="main task", end="tasks")


def stacks(end, *samples, seconds=1.0, steps=(None, None), **fields):
    """The event of a window that ends so many seconds into the run."""
    files = []
    frames = []
    rows = []
    for state, actor, share, stack, *rest in samples:
        indexes = []
        for frame in stack:
            if isinstance(frame, str):
                module, function = LIBRARY[frame]
                frame = (f"/lib/{module}.py", module), 1, function, None
            files.append(frame[0])
            frames.append([len(files) - 1, *frame[1:]])
            indexes.append(len(frames) - 1)
        rows.append([state, actor, share * seconds, indexes, *rest])
    tables = {"files": files, "frames": frames, "samples": rows}
    step_before, step = steps
    return event(
        "asyncmon.stacks", end, step, seconds=seconds, step_before=step_before, **tables, **fields
    )
