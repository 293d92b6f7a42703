"""A loop on another thread is blocked by a call that is not async."""

import asyncio
import threading
import time


async def main():
    for _ in range(2):
        await asyncio.sleep(0.3)
        time.sleep(1.2)  # planted: loop_blocked


thread = threading.Thread(target=asyncio.run, args=[main()])
thread.start()
thread.join()
