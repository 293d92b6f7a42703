"""Two hundred calls, of which a semaphore lets only four run at once."""

import asyncio


async def call(slots):
    async with slots:  # planted: queueing
        await asyncio.sleep(0.06)


async def heartbeat():
    while True:
        await asyncio.sleep(0.5)


async def main():
    slots = asyncio.Semaphore(4)
    beat = asyncio.create_task(heartbeat())
    await asyncio.gather(*(call(slots) for _ in range(200)))
    beat.cancel()


asyncio.run(main())
