"""Actors and a learner on one event loop, with two planted faults for the watchdog to name.

Run it with `python examples/actor_learner.py [FOLDER]`. It ends by printing the run, with the
queue's depth, tokens a second and memory. For actors in other processes, see
docs/processes.md.
"""

import random
import sys
import time

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from structlog.contextvars import bind_contextvars

import asyncmon as mon
from asyncmon import runs

STEPS, BATCH = 30, 4


async def play(actor: int, episode: int) -> float:
    if (actor, episode) == (2, 3):
        await anyio.sleep_forever()  # planted hang: an environment that never answers
    await anyio.sleep(random.uniform(0.02, 0.06))
    return random.gauss(episode, 1)


def save_checkpoint() -> None:
    time.sleep(0.8)  # planted blocking call: it belongs in anyio.to_thread.run_sync


async def act(actor: int, rewards: MemoryObjectSendStream[float]) -> None:
    for episode in range(STEPS * BATCH):
        bind_contextvars(actor=actor, episode=episode)
        with mon.timer("rollout"):
            reward = await play(actor, episode)
        mon.counter("tokens").inc(random.randint(200, 800))
        await rewards.send(reward)


async def learn(rewards: MemoryObjectReceiveStream[float]) -> None:
    for step in range(STEPS):
        with mon.timer("wait_for_batch"):
            batch = [await rewards.receive() for _ in range(BATCH)]
        mon.get_stat("reward").add_many(batch)
        if step == 10:
            save_checkpoint()
        mon.step(step)


def show_trouble(event: mon.Event) -> None:
    data = event.data
    what = f"{event.name}: {data.get('timer', 'the loop')}"
    if event.name.endswith(".end"):
        print(f"{what} after {data['duration']:.1f} s")
    else:
        print(f"{what} at {data['file']}:{data['line']} {event.context or ''}\n{data['stack']}")


async def main(folder: str = "runs/actor_learner") -> None:
    mon.register_event_handler(show_trouble, match=["asyncmon.stall*", "asyncmon.loop.blocked*"])
    send, receive = anyio.create_memory_object_stream[float](BATCH)
    async with (
        mon.track(folder, window_size="step", stall_after=1.5, blocked_after=0.3),
        send,
        receive,
        anyio.create_task_group() as actors,
    ):
        mon.gauge("queue", lambda: receive.statistics().current_buffer_used)
        for actor in range(4):
            actors.start_soon(act, actor, send, name=f"actor {actor}")
        await learn(receive)
        print("The oldest block in flight:", mon.in_flight()[0])
        actors.cancel_scope.cancel()
    print(runs.load(folder))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
