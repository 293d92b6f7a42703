import pytest

from asyncmon._runtime import native
from tests.runtime.test_interrupts import LIBRARY, interrupt_at

ENTER = compile("with lock: abs(0)", f"{LIBRARY}/entering.py", "exec")


@pytest.mark.parametrize("make", [native.Lock, native.RLock])
@pytest.mark.parametrize("point", range(6))
def test_ctrl_c_at_any_point_of_a_with_leaves_the_lock_free(make, point):
    lock = make()
    interrupt_at(point, lambda: exec(ENTER, {"lock": lock}))
    with pytest.raises(RuntimeError):
        lock.release()


@pytest.mark.skipif("sys.platform == 'win32'", reason="it needs setitimer")
@pytest.mark.parametrize("kind", ["Lock", "RLock"])
def test_a_real_signal_that_raises_leaves_the_lock_free(run_python, kind):
    done = run_python(f"""
        import contextlib, signal
        from asyncmon._runtime import native

        def spin():
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            while True:
                with lock:
                    pass

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        left_held = 0
        for _ in range(200):
            lock = native.{kind}()
            with contextlib.suppress(KeyboardInterrupt):
                spin()
            with contextlib.suppress(RuntimeError):
                lock.release()
                left_held += 1
        print(left_held)
    """)
    assert done.stdout.strip() == "0", done.stderr
