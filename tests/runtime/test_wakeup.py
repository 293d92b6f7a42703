import os

import pytest

from asyncmon._runtime.native import Doorbell


def test_a_wait_ends_even_if_its_time_out_passes_as_it_begins(run_python):
    """With a `SimpleQueue` before Python 3.13, one in some thousands of these never ended."""
    source = """
        from asyncmon._runtime.clock import Deadline
        from asyncmon._runtime.wakeup import Flag

        Deadline.left = 1e-9
        assert not any(Flag().wait(1) for _ in range(20_000))
    """
    run_python(source, timeout=60)


def test_many_rings_end_one_wait():
    doorbell = Doorbell()
    for _ in range(3):
        doorbell.ring()
    assert doorbell.wait(None)
    assert not doorbell.wait(0)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it must share one core")
def test_a_signal_early_in_a_wait_is_handled_on_a_busy_core(run_python):
    """Without the GIL, a lock missed nearly all of these. Any wait can miss one as it begins."""
    source = """
        import os, signal, subprocess, sys, time
        from asyncmon._runtime.native import Doorbell

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        spin = f"import os\\nprint(flush=True)\\nwhile os.getppid() == {os.getpid()}: pass"
        signal.signal(signal.SIGALRM, lambda *_: doorbell.ring())
        heard = 0
        with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as rival:
            rival.stdout.readline()
            for _ in range(10):
                doorbell = Doorbell()
                time.sleep(0.001)  # so that the wait begins on a new slice of the core
                signal.setitimer(signal.ITIMER_REAL, 0.005)
                heard += doorbell.wait(1)
            rival.kill()
        assert heard >= 5, heard
    """
    run_python(source, timeout=60)
