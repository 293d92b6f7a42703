"""Calls that could overlap are awaited one after another, beside idle listeners."""

import asyncio


async def look_up():
    await asyncio.sleep(0.03)  # planted: waiting


async def listen():
    await asyncio.sleep(3600)


async def main():
    listeners = [asyncio.create_task(listen()) for _ in range(100)]
    for _ in range(80):
        await look_up()
        await asyncio.sleep(0.005)
    for listener in listeners:
        listener.cancel()


asyncio.run(main())
