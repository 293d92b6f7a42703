"""What it costs rank 0 to merge many ranks, and what an idle watchdog costs."""

import asyncio
import socket
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np
import trio
from torch.distributed import TCPStore

import asyncmon
from asyncmon._events.accounting import DeliveryCounts
from asyncmon.training import watchdog
from asyncmon.training._hub import Hub
from asyncmon.training._post import Inbox, Outbox
from asyncmon.training._reports import Report, Step, Window, encode

STATS = 50
REPORTS = 2048  # at each size, so that both meet as much noise and garbage collection
AGGREGATIONS = asyncmon.MEAN, asyncmon.COUNT, asyncmon.Aggregation.P99
IDLE_SECONDS = 2.0


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def loopback_store() -> TCPStore:
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    return TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())


def windows(seed: int, samples: int) -> list[Window]:
    values = np.random.default_rng(seed).lognormal(size=(STATS, samples))
    return [
        Window((f"train/stat_{index}", ()), "s", AGGREGATIONS, 1, 1, asyncmon.Summary.of(row))
        for index, row in enumerate(values)
    ]


def merge(store: TCPStore, ranks: int, samples: int) -> float:
    """The ranks post a step to a real store. Rank 0 is timed from there to its handler."""
    bus, prefix, counts = asyncmon.Bus(), f"{ranks}x{samples}", []
    bus.register_event_handler(lambda event: counts.append(event.summary.count))
    counts = DeliveryCounts("benchmark", bus._router.losses)
    hub = Hub(bus._registry, Inbox(store, prefix, ranks), ranks, 10**12, counts)
    outboxes = [Outbox(store, prefix, rank, ranks) for rank in range(ranks)]
    kinds = [windows(seed, samples) for seed in range(16)]
    seconds = []
    for step in range(REPORTS // ranks):
        lines = [encode(Report(Step(("*",), (0, step, 0), 0), kind)) for kind in kinds]
        for rank, outbox in enumerate(outboxes):
            outbox.put(lines[rank % len(lines)])
            outbox.send()
        start = time.perf_counter()
        hub.poll()
        bus.flush()
        seconds.append(time.perf_counter() - start)
    assert counts == [ranks * samples] * STATS * len(seconds)
    mean = statistics.fmean(seconds)
    print(
        f"{ranks:5} ranks, {samples:3} samples a window: {mean * 1e3:7.1f} ms and "
        f"{len(lines[0]) * ranks / 1e6:5.2f} MB a step; {mean / ranks / STATS * 1e6:5.1f} us and "
        f"{len(lines[0]) / STATS:4.0f} bytes a rank's window"
    )
    return mean / ranks


async def idle_share(sleep: Callable[[float], Awaitable[None]], blocked_after: float) -> float:
    with watchdog(blocked_after=blocked_after):
        await sleep(0.3)
        start = time.process_time()
        await sleep(IDLE_SECONDS)
        return (time.process_time() - start) / IDLE_SECONDS


def main() -> None:
    for limit in (0.5, 0.1):
        shares = {
            "asyncio": asyncio.run(idle_share(asyncio.sleep, limit)),
            "trio": trio.run(idle_share, trio.sleep, limit),
        }
        for loop, share in shares.items():
            print(
                f"idle watchdog on {loop}, blocked_after={limit}: {share:.2%} of a core "
                f"(target under 1%: {verdict(share < 0.01)})"
            )
    store = loopback_store()
    for samples in (1, 100):
        few, many = merge(store, 64, samples), merge(store, 1024, samples)
        ratio = many / few
        print(f"  cost a rank, 1,024 to 64: {ratio:.2f}x (linear to 1.5x: {verdict(ratio < 1.5)})")


if __name__ == "__main__":
    main()
