import threading

from asyncmon._runtime.periodic import Periodic


def test_it_comes_round_until_there_is_no_next_time(clock):
    calls = []
    waits = iter([1, 2, None])
    Periodic(lambda: calls.append("call"), lambda: next(waits), follows_clock=True).start()
    counts = []
    for _ in range(5):
        clock.advance(1)
        counts.append(len(calls))
    assert counts == [1, 1, 2, 2, 2]


def test_starting_it_again_neither_doubles_nor_delays_it(clock):
    calls = []
    periodic = Periodic(lambda: calls.append("call"), lambda: 2, follows_clock=True)
    periodic.start()
    clock.advance(1)
    periodic.start()
    clock.advance(1)
    assert len(calls) == 1
    clock.advance(1)
    assert len(calls) == 1


def test_once_stopped_it_makes_no_call(clock):
    calls = []
    periodic = Periodic(lambda: calls.append("call"), lambda: 1, follows_clock=True)
    periodic.start()
    periodic.stop()
    clock.advance(5)
    assert calls == []


def test_real_time_passes_while_a_manual_clock_stands(clock):
    called = threading.Event()
    Periodic(called.set, lambda: None if called.is_set() else 0.001).start()
    assert called.wait(60)
