import pytest


@pytest.mark.timeout(300)
def test_memory_is_flat_over_ten_million_events_and_samples(run_python):
    """A million events with new names, to a stuck handler, and nine million samples.

    benchmarks/footprint.py does it with ten million of each.
    """
    source = """
        import asyncmon as mon, os, sys, threading
        mon.register_event_handler(lambda event: threading.Event().wait(), threaded=True)
        mon.configure(window_size=1.5)
        for fifth in range(5):
            for n in range(fifth * 100_000, (fifth + 1) * 100_000):
                mon.emit(f"name{n}")
                mon.emit(f"other{n}")
                mon.record(f"name{n}", 1.0)
                for _ in range(17):
                    mon.record("x", n * 0.5)
            print(sys.getallocatedblocks(), flush=True)
        os._exit(0)
    """
    done = run_python(source, timeout=280)
    blocks = [int(line) for line in done.stdout.split()]
    assert max(blocks[2:]) < blocks[1] + 200_000
    assert "is dropping events" in done.stderr
