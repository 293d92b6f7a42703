"""Blocking reads go through an executor with two threads."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor


def read(key):
    time.sleep(0.05)


async def fetch(pool, key):
    await asyncio.get_running_loop().run_in_executor(pool, read, key)  # planted: queueing


async def main():
    with ThreadPoolExecutor(2) as pool:
        await asyncio.gather(*(fetch(pool, key) for key in range(120)))


asyncio.run(main())
