"""A stand-in for an LLM server: it speaks OpenAI's streaming API, and only waits.

    python examples/bench_llm_server.py [--port 8000] [--ttft 0.1] [--tpot 0.01] [--batch 8]

It listens on loopback and prints its URL. Needs asyncmon's 'http' extra.
"""

import argparse
import asyncio
import contextlib
import json
import math
import subprocess
import sys
from collections.abc import Iterator

from aiohttp import web


def event(choice: dict[str, object] | None, **more: object) -> bytes:
    choices = [{"index": 0, **choice}] if choice else []
    chunk = {"id": "1", "object": "chat.completion.chunk", "choices": choices, **more}
    return f"data: {json.dumps(chunk)}\n\n".encode()


ROLE = event({"delta": {"role": "assistant", "content": ""}})
TOKEN = event({"delta": {"content": " word"}})
STOP = event({"delta": {}, "finish_reason": "length"})


class Server:
    """With more than `batch` streams at once, all their tokens come slower in proportion."""

    def __init__(self, ttft: float, tpot: float, batch: float) -> None:
        self.ttft, self.tpot, self.batch = ttft, tpot, batch
        self.streams = 0

    async def chat(self, request: web.Request) -> web.StreamResponse:
        loop = asyncio.get_running_loop()
        due = loop.time() + self.ttft
        body = await request.json()
        tokens = body.get("max_tokens") or body.get("max_completion_tokens") or 20
        words = sum(len(str(message["content"]).split()) for message in body["messages"])
        usage = {
            "prompt_tokens": words,
            "completion_tokens": tokens,
            "total_tokens": words + tokens,
        }
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.streams += 1
        try:
            await response.prepare(request)
            await response.write(ROLE)
            for _ in range(tokens):
                await asyncio.sleep(due - loop.time())
                await response.write(TOKEN)
                due += self.tpot * max(1, self.streams / self.batch)
            await response.write_eof(STOP + event(None, usage=usage) + b"data: [DONE]\n\n")
        except ConnectionError:  # The client has left.
            pass
        finally:
            self.streams -= 1
        return response

    async def serve(self, port: int) -> None:
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self.chat)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
        print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
        await asyncio.Event().wait()


@contextlib.contextmanager
def running(*flags: str) -> Iterator[str]:
    """Start the server in a process of its own, and give its URL."""
    command = [sys.executable, __file__, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--ttft", type=float, default=0.1, help="seconds to the first token")
    parser.add_argument("--tpot", type=float, default=0.01, help="seconds for each further one")
    parser.add_argument("--batch", type=float, default=math.inf, help="streams at full speed")
    given = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(Server(given.ttft, given.tpot, given.batch).serve(given.port))
