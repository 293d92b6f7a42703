"""Looking at threads and tasks as they run. Without the GIL, a careless look crashes."""

from asyncmon._probes import stacks


def test_frames_that_come_and_go_can_be_read_from_another_thread(run_python):
    done = run_python("""
        import asyncio, threading, time
        import asyncmon

        def descend(depth):
            return depth and descend(depth - 1)

        async def suspend(depth):
            await (suspend(depth - 1) if depth else asyncio.sleep(0))

        def in_thread():
            with asyncmon.timer("thread"):
                while time.monotonic() < end:
                    descend(400)

        async def in_task():
            with asyncmon.timer("task"):
                while time.monotonic() < end:
                    await suspend(30)

        end = time.monotonic() + 1
        functions = set()
        with asyncmon.watchdog():
            threading.Thread(target=in_thread).start()
            threading.Thread(target=asyncio.run, args=[in_task()]).start()
            while time.monotonic() < end:
                functions.update(block.timer for block in asyncmon.in_flight() if block.line)
        print(*sorted(functions))
    """)
    assert (done.stdout, done.stderr) == ("task thread\n", "")


def test_an_audit_hook_that_takes_a_lock_is_never_called_while_its_holder_is_stopped(run_python):
    done = run_python("""
        import sys, threading, time
        import asyncmon

        lock = threading.RLock()

        def hook(event, args):
            with lock:
                pass

        def hold():
            with asyncmon.timer("hold"):
                while time.monotonic() < end:
                    with lock:
                        sum(range(1000))

        sys.addaudithook(hook)
        end = time.monotonic() + 0.5
        with asyncmon.watchdog():
            threading.Thread(target=hold).start()
            while time.monotonic() < end:
                asyncmon.in_flight()
        print("ended")
    """)
    assert (done.stdout, done.stderr) == ("ended\n", "")


def test_a_thread_that_has_ended_has_no_frames():
    assert stacks.thread_frames(1) == []
