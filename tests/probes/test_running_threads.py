"""Looking at threads and tasks as they run. Without the GIL, a careless look crashes."""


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
