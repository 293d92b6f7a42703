"""Calls fail twice, and each retry waits long. On trio."""

import trio


async def call(attempt):
    await trio.sleep(0.01)
    if attempt < 2:
        raise ConnectionError


async def with_retries():
    for attempt in range(3):
        try:
            return await call(attempt)
        except ConnectionError:
            await trio.sleep(0.1 * 2**attempt)  # planted: waiting
    return None


async def work():
    for _ in range(9):
        await with_retries()


async def main():
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(work)


trio.run(main)
