"""A small async service that reports through asyncmon. test_order_service.py tests it."""

from collections.abc import Awaitable, Callable

import anyio
import structlog

import asyncmon as mon

Charge = Callable[[int], Awaitable[None]]


class OrderService:
    def __init__(self, charge: Charge, attempts: int = 3) -> None:
        self._charge = charge
        self._attempts = attempts

    async def place(self, order_id: int, cents: int) -> bool:
        with structlog.contextvars.bound_contextvars(order_id=order_id):
            mon.emit("order.received", cents=cents)
            for attempt in range(1, self._attempts + 1):
                if await self._try_to_charge(cents):
                    mon.record("revenue", cents)
                    mon.emit("order.paid", attempts=attempt)
                    return True
                mon.emit("payment.retry", attempt=attempt)
            mon.emit("order.failed")
            return False

    async def _try_to_charge(self, cents: int) -> bool:
        with mon.timer("payment", labels={"outcome": "ok"}) as timer:
            try:
                await self._charge(cents)
            except ConnectionError:
                timer.labels["outcome"] = "error"
                return False
        return True


async def main() -> None:
    async def charge(cents: int) -> None:
        await anyio.sleep(0.01)

    mon.register_event_handler(print)
    async with mon.running(), anyio.create_task_group() as tasks:
        for order_id in range(3):
            tasks.start_soon(OrderService(charge).place, order_id, 1250)


if __name__ == "__main__":
    anyio.run(main)
