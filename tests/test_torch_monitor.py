"""`import asyncmon as monitor` in place of `from torch import monitor`.

What is kept is tested against both. What is mended would crash or hang torch, so only ours runs.
"""

import datetime as dt
import math
import threading
import time
import types
from decimal import Decimal

import numpy as np
import pytest

import asyncmon

HOUR = dt.timedelta(hours=1)
FOREVER = dt.timedelta(days=36_500)


@pytest.fixture(params=["asyncmon", "torch.monitor"])
def monitor(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def logged(monitor):
    seen = []
    handle = monitor.register_event_handler(callback=seen.append)
    yield seen
    monitor.unregister_event_handler(handler=handle)


def of_stat(logged, name):
    return [event.data for event in logged if any(key.startswith(name) for key in event.data)]


class TestKept:
    def test_the_names(self, monitor):
        for name in ("VALUE", "MEAN", "COUNT", "SUM", "MAX", "MIN"):
            assert getattr(monitor, name) == getattr(monitor.Aggregation, name)
        assert monitor.STAT_EVENT == "torch.monitor.Stat"
        assert monitor.data_value_t is not None
        assert isinstance(monitor.TensorboardEventHandler, type)
        handle = monitor.register_event_handler(id)
        monitor.unregister_event_handler(handle)
        assert isinstance(handle, monitor.EventHandlerHandle)

    def test_the_keywords(self, monitor, logged):
        monitor.log_event(event=monitor.Event(name="e", timestamp=dt.datetime.now(), data={"a": 1}))
        stat = monitor.Stat(name="k", aggregations=[monitor.SUM], window_size=HOUR, max_samples=1)
        stat.add(v=2.0)
        guard = monitor._WaitCounter(key="wait").guard()
        with guard:
            assert isinstance(guard, monitor._WaitCounterTracker)
        assert (stat.name, logged[0].data, of_stat(logged, "k.")) == ("k", {"a": 1}, [{"k.sum": 2}])

    @pytest.mark.parametrize("kind", [list, tuple, set, lambda each: (x for x in each)])
    def test_any_iterable_of_aggregations_and_float_seconds(self, monitor, kind):
        stat = monitor.Stat("s", kind([monitor.SUM, monitor.MAX]), 3600.0)
        assert stat.get() == {monitor.SUM: 0.0, monitor.MAX: 0.0}

    def test_what_add_takes_and_refuses(self, monitor):
        torch = pytest.importorskip("torch")
        stat = monitor.Stat("s", [monitor.SUM], FOREVER, 5)
        for value in ("1", None):
            with pytest.raises(TypeError):
                stat.add(value)
        for value in (True, np.float32(2), np.int64(3), torch.tensor([4.0]), Decimal(5)):
            stat.add(value)
        assert stat.get() == {monitor.SUM: 15}

    def test_windows_are_aligned_to_the_monotonic_clock(self, monitor, logged):
        """Made late in one period, it puts a sample from early in the next into a new window."""
        length = 0.2
        while True:
            logged.clear()
            time.sleep((length * 0.7 - time.monotonic()) % length)
            began = time.monotonic()
            stat = monitor.Stat("aligned", [monitor.SUM], length)
            stat.add(1.0)
            first = time.monotonic()
            time.sleep(length * 1.1 - first % length)
            stat.add(2.0)
            ended = time.monotonic()
            del stat
            asyncmon.flush(60)
            if began // length == first // length and ended - began < length:
                break  # otherwise the machine was too busy for this to prove anything
        sums = sorted(data["aligned.sum"] for data in of_stat(logged, "aligned."))
        assert sums == [1, 2]

    def test_del_logs_what_is_left_and_an_empty_window_nothing(self, monitor, logged):
        stats = [monitor.Stat(name, [monitor.SUM], FOREVER) for name in ("del.full", "del.empty")]
        stats[0].add(3.0)
        del stats
        assert of_stat(logged, "del.") == [{"del.full.sum": 3}]

    def test_max_samples_get_count_and_the_event(self, monitor, logged):
        names = ("MEAN", "COUNT", "SUM", "MAX", "MIN")
        stat = monitor.Stat("m", [getattr(monitor, name) for name in names], FOREVER, 2)
        stat.add(1)
        assert (stat.count, set(stat.get().values()), of_stat(logged, "m.")) == (1, {0.0}, [])
        stat.add(3)
        stat.add(100)
        expected = {"m.mean": 2.0, "m.count": 2.0, "m.sum": 4.0, "m.max": 3.0, "m.min": 1.0}
        assert (stat.count, stat.get()[monitor.SUM], of_stat(logged, "m.")) == (0, 4, [expected])
        assert {type(value) for value in logged[-1].data.values()} == {float}
        assert logged[-1].name == monitor.STAT_EVENT
        assert logged[-1].timestamp.tzinfo is None
        assert abs(logged[-1].timestamp - dt.datetime.now()) < dt.timedelta(minutes=10)

    def test_an_event_copies_its_data_and_is_assignable_and_hashable(self, monitor):
        source, moment = {"raw": b"abc"}, dt.datetime(2030, 1, 2, 3, 4, 5, 6)
        event = monitor.Event("a", dt.datetime.now(), types.MappingProxyType(source))
        source["later"] = 1
        assert event.data == {"raw": "abc"}
        event.name, event.timestamp, event.data = "b", moment, {"x": 1.5}
        assert (event.name, event.timestamp, event.data) == ("b", moment, {"x": 1.5})
        assert event in {event}

    def test_dispatch_is_inline_in_order_with_the_same_object(self, monitor):
        calls, event = [], monitor.Event("e", dt.datetime.now(), {})

        def first(seen):
            calls.append(("first", seen is event, threading.get_ident()))

        def second(seen):
            calls.append(("second", seen is event, threading.get_ident()))

        handles = [monitor.register_event_handler(each) for each in (first, second, first)]
        monitor.log_event(event)
        for handle in handles:
            monitor.unregister_event_handler(handle)
        me = threading.get_ident()
        assert calls == [("first", True, me), ("second", True, me), ("first", True, me)]

    def test_dropping_the_handle_does_not_unregister(self, monitor, run_python):
        done = run_python(f"""
            import datetime, gc, os, {monitor.__name__} as monitor
            monitor.register_event_handler(lambda event: print(event.name, flush=True))
            gc.collect()
            monitor.log_event(monitor.Event("heard", datetime.datetime.now(), {{}}))
            os._exit(0)
        """)
        assert done.stdout == "heard\n"


@pytest.mark.usefixtures("asyncmon_events")
class TestMended:
    """Exit, async handlers and idle windows are in tests/runtime, events and metrics."""

    def test_threads_log_at_once_while_a_handler_logs_registers_and_reads(self, asyncmon_events):
        stat, both_inside = asyncmon.Stat("s", [asyncmon.SUM], FOREVER, 1), threading.Barrier(2)

        def handler(event):
            both_inside.wait(60)
            asyncmon.unregister_event_handler(asyncmon.register_event_handler(id))
            asyncmon.emit("inner", count=stat.count, sums=len(stat.get()))

        asyncmon.register_event_handler(handler, match=["outer", "s"])
        other = threading.Thread(target=asyncmon.emit, args=("outer",))
        other.start()
        stat.add(1)
        other.join()
        assert [event.name for event in asyncmon_events].count("inner") == 2

    def test_unregistering_twice_removes_no_other_handler(self):
        seen = []
        handle = asyncmon.register_event_handler(seen.append)
        asyncmon.unregister_event_handler(handle)
        asyncmon.register_event_handler(seen.append)
        asyncmon.unregister_event_handler(handle)
        asyncmon.emit("e")
        assert len(seen) == 1

    def test_a_raising_handler_loses_no_sample(self, bus, events):
        bus.register_event_handler(lambda event: 1 / 0)
        stat = asyncmon.Stat("s", [asyncmon.SUM], FOREVER, 1, bus=bus)
        stat.add(2)
        assert (stat.get(), events[0].data) == ({asyncmon.SUM: 2}, {"s.sum": 2})

    def test_value_is_the_last_and_a_leading_nan_poisons_nothing(self, asyncmon_events):
        stat = asyncmon.Stat("s", [asyncmon.VALUE, asyncmon.MIN, asyncmon.MAX], FOREVER, 3)
        for value in (math.nan, 5, 2):
            stat.add(value)
        assert asyncmon_events[0].data == {"s.value": 2, "s.min": 2, "s.max": 5, "s.nonfinite": 1}

    @pytest.mark.parametrize(
        ("window", "max_samples"), [(dt.timedelta(microseconds=999), 1), (-HOUR, 1), (HOUR, 0)]
    )
    def test_impossible_windows_are_refused(self, window, max_samples):
        with pytest.raises(ValueError, match=r"window_size|max_samples"):
            asyncmon.Stat("s", [asyncmon.SUM], window, max_samples)

    def test_booleans_time_zones_and_item_assignment_are_kept(self, asyncmon_events):
        moment = dt.datetime(2030, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=9)))
        event = asyncmon.Event("e", moment, {"flag": True})
        event.data["added"] = 1
        asyncmon.log_event(event)
        assert asyncmon_events[0].data["flag"] is True
        assert asyncmon_events[0].data["added"] == 1
        assert asyncmon_events[0].timestamp.utcoffset() == dt.timedelta(hours=9)

    def test_a_wait_counter_has_statistics_and_events(self, asyncmon_events, asyncmon_clock):
        counter = asyncmon._WaitCounter("wait")
        with counter.guard():
            asyncmon_clock.advance(2)
        asyncmon_clock.advance(8)
        assert counter.statistics().total_time == 2
        asyncmon_events.assert_logged("wait", **{"wait.sum": 2})
