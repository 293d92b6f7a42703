def test_a_wait_ends_even_if_its_time_out_passes_as_it_begins(run_python):
    """With Python 3.11's `SimpleQueue`, one in some thousands of these waits never ended."""
    source = """
        from asyncmon._runtime.clock import Deadline
        from asyncmon._runtime.wakeup import Flag

        Deadline.left = 1e-9
        assert not any(Flag().wait(1) for _ in range(20_000))
    """
    run_python(source, timeout=60)
