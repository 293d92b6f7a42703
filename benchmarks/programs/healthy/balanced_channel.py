"""A producer and a consumer on one of trio's channels."""

import trio


async def produce(channel):
    async with channel:
        for number in range(250):
            await trio.sleep(0.01)
            await channel.send(number)


async def main():
    send, receive = trio.open_memory_channel(4)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce, send)
        async for _ in receive:
            await trio.sleep(0.008)


trio.run(main)
