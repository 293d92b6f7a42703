"""Tasks are made five times as fast as they can end."""

import asyncio


async def deliver(slots):
    async with slots:
        await asyncio.sleep(0.02)


async def main():
    slots = asyncio.Semaphore(2)
    tasks = set()
    for _ in range(3000):
        task = asyncio.create_task(deliver(slots))  # planted: tasks_growing
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        await asyncio.sleep(0.001)


asyncio.run(main())
