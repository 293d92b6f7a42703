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
from asyncmon._bus import core_of
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, PathTotals, summarise
from asyncmon.remote._frame import Frame, Header, Step, encode
from asyncmon.remote._ranks.rank_zero import RankZero
from asyncmon.remote._ranks.store import StoreReceiver, StoreSender
from asyncmon.remote._table import Table, from_table, to_table

STATS = 50
FRAMES = 8192  # at each size, so that both meet as much noise and garbage collection
TARGETS = {1: 3e-6, 100: 8e-6}  # seconds for a rank's window, by the samples in it
IDLE_SECONDS = 2.0


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def loopback_store() -> TCPStore:
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    return TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=server.detach())


def windows(seed: int, samples: int) -> Table:
    """One rank's step. All are timers inside another, as under `track`: the costliest kind."""
    entries = []
    rows = np.random.default_rng(seed).lognormal(size=(STATS, samples))
    for index, row in enumerate(rows):
        info = SeriesInfo(f"train/stat_{index}", kind="timer", unit="s")
        path = PathTotals(("train/step", info.name), samples, row.sum(), row.sum())
        entries.append((info, Aggregate(asyncmon.Summary.of(row), None, [path])))
    return to_table(entries, [10**9] * STATS)


def one_by_one(tables: list[Table]) -> float:
    """The peer: seconds for each window if it is unpacked and merged as a `Summary`."""
    start = time.process_time()
    for series in zip(*map(from_table, tables), strict=True):
        summarise([samples for _, samples in series])
    return (time.process_time() - start) / len(tables) / STATS


def merge(store: TCPStore, ranks: int, samples: int) -> float:
    """The ranks post a step to a real store. Rank 0 is timed from there to its handler.

    The time is this process's CPU time, so it holds that of the store's server too.
    """
    bus = asyncmon.Bus()
    core = core_of(bus)
    prefix = f"{ranks}x{samples}"
    seen = []
    bus.register_event_handler(lambda event: seen.append(event.summary.count))
    counts = core.new_counts("benchmark")
    senders = [StoreSender(store, prefix, rank, ranks) for rank in range(ranks)]
    zero = RankZero(core, StoreReceiver(store, prefix, ranks), ranks, 10**12, counts)
    zero.poll()
    tables = [windows(seed, samples) for seed in range(64)]
    seconds = []
    for step in range(FRAMES // ranks):
        header = Header(step=Step(("*",), (0, step, 0), 0))
        frames = [encode(Frame(header, table)) for table in tables]
        for rank, sender in enumerate(senders):
            sender.put(frames[rank % len(frames)])
            sender.send()
        store.check([prefix])  # so that the store has taken them all
        start = time.process_time()
        zero.poll()
        bus.flush()
        seconds.append(time.process_time() - start)
    assert seen == [ranks * samples] * STATS * len(seconds)
    step_time = statistics.median(seconds)
    size = len(frames[0])
    window_time = step_time / ranks / STATS
    print(
        f"{ranks:5} ranks, {samples:3} samples a window: {step_time * 1e3:6.1f} ms and "
        f"{size * ranks / 1e6:5.2f} MB a step; "
        f"{window_time * 1e6:4.1f} us and {size / STATS:4.0f} bytes a rank's window, "
        f"{window_time / one_by_one(tables):.2f}x merging them one by one"
    )
    return window_time


async def idle_share(sleep: Callable[[float], Awaitable[None]], blocked_after: float) -> float:
    with asyncmon.watchdog(blocked_after=blocked_after):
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
    for samples, target in TARGETS.items():
        few = merge(store, 64, samples)
        many = merge(store, 1024, samples)
        print(
            f"  1,024 ranks: {many * 1e6:.1f} us (target {target * 1e6:.0f} us: "
            f"{verdict(many <= target)}); {many / few:.2f}x the cost of a rank among 64 "
            f"(linear to 1.5x: {verdict(many < 1.5 * few)})"
        )


if __name__ == "__main__":
    main()
