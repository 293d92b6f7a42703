"""Thousands wait at the entrance, but it is the inner limit that binds. On uvloop."""

import asyncio

import uvloop


async def embed(model):
    async with model:  # planted: queueing
        await asyncio.sleep(0.01)


async def handle(entrance, model):
    async with entrance:
        await asyncio.sleep(0.002)
        await embed(model)


async def main():
    entrance = asyncio.Semaphore(60)
    model = asyncio.Semaphore(6)
    async with asyncio.TaskGroup() as group:
        for _ in range(2400):
            group.create_task(handle(entrance, model))


uvloop.run(main())
