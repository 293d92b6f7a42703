"""Fifty tasks parse on the loop, in turns of under a millisecond."""

import asyncio
import json

BODY = json.dumps([{"id": number, "tag": "a"} for number in range(1000)])


async def work():
    for _ in range(100):
        await asyncio.sleep(0.001)
        rows = json.loads(BODY)  # planted: loop_saturated
        max(row["id"] for row in rows[:200])


async def main():
    await asyncio.gather(*(work() for _ in range(50)))


asyncio.run(main())
