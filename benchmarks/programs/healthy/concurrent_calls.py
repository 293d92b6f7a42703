"""Many calls overlap, each with a time-out that never strikes."""

import asyncio


async def work():
    for _ in range(30):
        await asyncio.wait_for(asyncio.sleep(0.1), 5)


async def main():
    await asyncio.gather(*(work() for _ in range(200)))


asyncio.run(main())
