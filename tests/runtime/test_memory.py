def test_memory_is_flat_over_ten_million_events_and_samples(run_python):
    """Five million of each. Every tenth event has a new name, and one handler never returns."""
    done = run_python("""
        import asyncmon as mon, os, sys, threading
        mon.register_event_handler(lambda event: threading.Event().wait(), threaded=True)
        mon.configure(window_size=1.5)
        for million in range(5):
            for n in range(million * 100_000, (million + 1) * 100_000):
                mon.emit(f"name{n}")
                for _ in range(9):
                    mon.emit("e")
                    mon.record("x", n * 0.5)
                mon.record(f"name{n}", 1.0)
            print(sys.getallocatedblocks(), flush=True)
        os._exit(0)
    """)
    blocks = [int(line) for line in done.stdout.split()]
    assert max(blocks[2:]) < blocks[1] + 200_000
    assert "is dropping events" in done.stderr
