"""A server on loopback that nobody calls."""

import asyncio
import contextlib


async def main():
    server = await asyncio.start_server(lambda reader, writer: writer.close(), "127.0.0.1", 0)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(server.serve_forever(), 3)


asyncio.run(main())
