"""Run with `pytest examples/test_order_service.py`. Nothing here sleeps."""

import anyio
import pytest
from order_service import OrderService

# Each test also fails if it holds the event loop for 0.25 s, or leaves a task or a thread behind.
pytestmark = [pytest.mark.anyio, pytest.mark.asyncmon(max_blocking=0.25, no_leaks=True)]


@pytest.fixture
def outages():
    """How long each of the next charges takes to fail."""
    return []


@pytest.fixture
def service(asyncmon_clock, outages):
    async def charge(cents):
        await anyio.lowlevel.checkpoint()
        if outages:
            asyncmon_clock.advance(outages.pop())
            raise ConnectionError
        asyncmon_clock.advance(0.02)

    return OrderService(charge)


async def test_an_order_is_paid_in_the_background(service, asyncmon_events):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(service.place, 7, 1250)
        await asyncmon_events.wait_for("order.paid", order_id=7)
    asyncmon_events.assert_not_logged("payment.retry")


async def test_an_outage_is_retried(service, outages, asyncmon_events):
    outages += [2.0, 2.0]
    assert await service.place(7, 1250)
    asyncmon_events.assert_order(("payment.retry", {"attempt": 2}), ("order.paid", {"attempts": 3}))
    assert asyncmon_events.summary("payment", labels={"outcome": "error"}).sum == 4


async def test_payments_keep_their_latency_budget(service, asyncmon_events):
    for order_id in range(100):
        await service.place(order_id, 100)
    assert asyncmon_events.summary("payment").quantile(0.99) < 0.05


async def test_revenue_is_reported_every_ten_seconds(service, asyncmon_events, asyncmon_clock):
    await service.place(1, 1000)
    await service.place(2, 500)
    asyncmon_events.assert_not_logged("revenue")
    asyncmon_clock.advance(10)
    assert asyncmon_events.assert_logged("revenue").summary.sum == 1500


def test_an_order_can_be_benchmarked(service, asyncmon_bench):
    assert asyncmon_bench(service.place, 1, 100, num_iters=500).latency.count == 500
