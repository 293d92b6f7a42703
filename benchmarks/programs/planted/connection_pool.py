"""A client's connector allows three connections to its own server on loopback."""

import asyncio

import aiohttp
from aiohttp import web


async def answer(request):
    await asyncio.sleep(0.05)
    return web.json_response({"label": "yes"})


async def call_model(session, url, slots):
    async with slots:
        response = await session.get(url)  # planted: queueing
        return await response.json()


async def main():
    app = web.Application()
    app.router.add_get("/", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/"
    slots = asyncio.Semaphore(50)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=3)) as session:
        await asyncio.gather(*(call_model(session, url, slots) for _ in range(200)))
    await runner.cleanup()


asyncio.run(main())
