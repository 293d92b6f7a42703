"""Tasks hold a lock while they wait for a write."""

import asyncio


async def store(lock):
    async with lock:  # planted: queueing
        await asyncio.sleep(0.015)


async def work(lock):
    for _ in range(10):
        await asyncio.sleep(0.01)
        await store(lock)


async def main():
    lock = asyncio.Lock()
    await asyncio.gather(*(work(lock) for _ in range(20)))


asyncio.run(main())
