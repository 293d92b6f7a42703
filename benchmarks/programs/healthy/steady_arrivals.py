"""Tasks arrive steadily, and end as fast."""

import asyncio


async def handle():
    await asyncio.sleep(1)


async def main():
    async with asyncio.TaskGroup() as group:
        for _ in range(1200):
            group.create_task(handle())
            await asyncio.sleep(0.002)


asyncio.run(main())
