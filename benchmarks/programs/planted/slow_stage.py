"""The middle one of three stages is slow, and the others wait at their queues."""

import asyncio


async def read(texts):
    for number in range(100):
        await asyncio.sleep(0.005)
        await texts.put(number)


async def translate(texts, results):
    while True:
        text = await texts.get()
        await asyncio.sleep(0.03)  # planted: waiting
        await results.put(text)
        texts.task_done()


async def write(results):
    while True:
        await results.get()
        await asyncio.sleep(0.04)
        results.task_done()


async def main():
    texts = asyncio.Queue(4)
    results = asyncio.Queue(4)
    workers = [asyncio.create_task(write(results)) for _ in range(8)]
    workers.append(asyncio.create_task(translate(texts, results)))
    await read(texts)
    await texts.join()
    await results.join()


asyncio.run(main())
