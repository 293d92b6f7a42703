import copy
import pickle

import pytest

import asyncmon


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
class TestACopyOfAProbeWatchesTheSameBus:
    def test_watchdog(self, duplicate, bus, events, clock):
        with duplicate(asyncmon.watchdog(1, None, bus=bus)), bus.timer("slow"):
            clock.advance(2)
        assert "asyncmon.stall" in [event.name for event in events]

    def test_resources(self, duplicate, bus):
        with duplicate(asyncmon.watch_resources(bus=bus)):
            assert "process/memory" in [series.name for series in bus.collect()]
