"""An asyncio job that knows nothing of asyncmon. Try `asyncmon run examples/plain_pipeline.py`."""

import asyncio


async def call_model(prompt: str, model: asyncio.Semaphore) -> str:
    async with model:  # planted: far fewer slots than the model could serve
        await asyncio.sleep(0.05)
    return prompt.upper()


async def evaluate(prompt: str, workers: asyncio.Semaphore, model: asyncio.Semaphore) -> bool:
    async with workers:
        return (await call_model(prompt, model)).isupper()


async def main() -> None:
    workers = asyncio.Semaphore(50)
    model = asyncio.Semaphore(4)
    scores = await asyncio.gather(*(evaluate(f"q{n}", workers, model) for n in range(300)))
    print(f"accuracy {sum(scores) / len(scores):.0%}")


asyncio.run(main())
