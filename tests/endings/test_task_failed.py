"""Tasks and threads that die of an error which nobody takes."""

import signal

import pytest

from tests.runs.real import codes

LOOPS = {"asyncio": "asyncio.run", "uvloop": "__import__('uvloop').run"}


@pytest.fixture(params=LOOPS)
def run_main(request):
    pytest.importorskip(request.param)
    return f"{LOOPS[request.param]}(main())"


def test_those_that_are_dropped_are_counted_and_still_reach_the_programs_handler(start, run_main):
    job = start(f"""
        async def work(number):
            return 1 / (number == 0)  # here
        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: print("lost"))
            for number in range(10):
                asyncio.create_task(work(number))
            await asyncio.sleep(0.1)
        with mon.track("run"):
            {run_main}
    """)
    run = job.ended()
    [finding] = [finding for finding in run.findings if finding.code == "task_failed"]
    assert (run.status, finding.line, finding.function) == ("ok", job.marked, "work")
    assert finding.message.startswith("9 tasks died of ZeroDivisionError")
    assert (job.stdout, len(job.told)) == ("lost\n" * 9, 1)


def test_one_that_is_held_counts_once_and_asyncio_still_complains_of_it(start, run_main):
    job = start(f"""
        async def work():
            raise KeyError(1)  # here
        async def main():
            global task
            task = asyncio.create_task(work())
            await asyncio.sleep(1.5)
        with mon.track("run"):
            {run_main}
        del task
    """)
    [finding] = [one for one in job.ended().findings if one.code == "task_failed"]
    assert (finding.line, finding.message.startswith("A task died")) == (job.marked, True)
    assert job.stderr.count("never retrieved") == 1


def test_an_error_that_is_taken_late_and_a_cancellation_are_no_failures(start, run_main):
    job = start(f"""
        async def work():
            raise KeyError(1)
        async def main():
            late = asyncio.create_task(work())
            asyncio.create_task(asyncio.sleep(9)).cancel()
            await asyncio.gather(work(), return_exceptions=True)
            await asyncio.sleep(1.5)
            try:
                await late
            except KeyError:
                pass
        with mon.track("run"):
            {run_main}
            threading.Thread(target=sys.exit).start()
    """)
    assert (codes(job.ended()), job.stderr) == ([], "")


def test_on_trio_an_error_that_waits_in_its_nursery_is_the_cause_of_the_hang(start):
    job = start("""
        import queue, trio
        async def produce(batches):
            await trio.sleep(0.1)
            batches.put({}["missing"])  # here
        async def main():
            batches = queue.Queue()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(produce, batches)
                await trio.to_thread.run_sync(batches.get)
        with mon.track("run", stall_after=2):
            trio.run(main)
    """)
    run = job.until(lambda run: codes(run) == ["hang", "task_failed"])
    assert [finding.line for finding in run.findings[:2]] == [job.marked] * 2
    assert "task_failed" in codes(job.ended(signal.SIGTERM))


def test_a_thread_counts_whenever_it_was_started_and_the_programs_hook_gets_its_error(start):
    job = start("""
        go = threading.Event()
        def work():
            go.wait()
            raise ValueError("bad")  # here
        threads = [threading.Thread(target=work)]
        threads[0].start()
        with mon.track("run"):
            assert threading.excepthook is threading.__excepthook__
            threading.excepthook = lambda seen: os.write(1, f"{seen.exc_value} ".encode())
            threads.append(threading.Thread(target=work))
            threads[1].start()
            go.set()
            for thread in threads:
                thread.join()
    """)
    [finding] = job.ended().findings
    assert (finding.line, job.stdout) == (job.marked, "bad bad ")
    assert finding.message.startswith("2 threads died of ValueError: bad")


def test_a_child_reports_its_own_and_not_those_of_its_parent(start):
    job = start("""
        import multiprocessing
        async def work():
            raise KeyError(1)
        async def main():
            global task
            task = asyncio.create_task(work())
            await asyncio.sleep(0)
        def in_child():
            thread = threading.Thread(target=int, args=["x"])
            thread.start()
            thread.join()
        with mon.track("run"):
            asyncio.run(main())
            child = multiprocessing.get_context("fork").Process(target=in_child)
            child.start()
            child.join()
    """)
    found = sorted(finding.message.partition(":")[0] for finding in job.ended().findings)
    assert found == ["A task died of KeyError", "A thread died of ValueError"]


def test_a_flood_is_counted_exactly_in_a_few_lines(start):
    job = start("""
        async def work(number):
            raise type(f"Error{number % 300}", (Exception,), {})
        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda *_: None)
            for number in range(3000):
                asyncio.create_task(work(number))
                await asyncio.sleep(0)
        with mon.track("run"):
            asyncio.run(main())
    """)
    run = job.ended()
    assert sum(died.death.count for died in run._facts.deaths) == 3000
    assert (codes(run).count("task_failed"), len(job.told)) == (101, 10)


def test_one_in_a_cycle_counts_in_no_fork_and_no_later_run(start):
    job = start("""
        import gc
        class Worker:
            def __init__(self):
                self.task = asyncio.create_task(self.run())
            async def run(self):
                raise KeyError(1)
        async def main():
            workers.append(Worker())
            await asyncio.sleep(0)
        workers = []
        with mon.track("earlier"):
            asyncio.run(main())
        with mon.track("run"):
            workers.clear()
            gc.collect()
    """)
    assert (codes(job.ended()), len(job.told)) == ([], 1)


def test_many_that_are_held_are_counted_redacted_and_turned_into_text_once(start):
    job = start("""
        class Private(Exception):
            def __str__(self):
                os.write(2, b"read\\n")
                return "Jane Doe"
        async def work(depth):
            if depth:
                await work(depth - 1)
            raise Private
        async def main():
            tasks = [asyncio.create_task(work(number % 20)) for number in range(1500)]
            await asyncio.sleep(100)
        mon.configure(redact=["error"])
        with mon.track("run", stall_after=2):
            asyncio.run(main())
    """)
    run = job.until(lambda run: any("tasks died" in line for line in job.told))
    assert "1,500 tasks died of [redacted]" in str(run)
    assert ("Jane" in job.stderr, job.stderr.count("read\n")) == (False, 1)


GATHER = """
    async def fail():
        raise KeyError(1)  # here
    async def work():
        for _ in range(70):
            await asyncio.sleep(0.05)
    async def consume():
        await asyncio.Queue().get()
    async def main():
        await asyncio.wait_for(asyncio.gather(fail(), {other}, return_exceptions=True), 99)
    with mon.track("run", stall_after=1):
        asyncio.run(main())
"""


def test_an_error_that_gather_will_take_is_no_failure_but_can_be_the_cause_of_a_hang(start):
    healthy = start(GATHER.format(other="work()"))
    stuck = start(GATHER.format(other="consume()"))
    assert (codes(healthy.ended()), healthy.stderr) == ([], "")
    run = stuck.until(lambda run: "KeyError" in str(run.findings))
    assert (codes(run), run.findings[0].line) == (["hang"], stuck.marked)


def test_a_task_of_another_library_is_left_alone(start):
    job = start("""
        class Foreign:
            def get_loop(self):
                return None
            def done(self):
                return True
        task = Foreign()
        asyncio._register_task(task)
        with mon.track("run"):
            asyncio.run(asyncio.sleep(0))
    """)
    assert (job.ended().status, job.stderr) == ("ok", "")


def test_the_main_threads_error_is_named_though_another_thread_keeps_the_process(start):
    job = start("""
        import queue
        def work():
            queue.Queue().get()
        mon.track("run", stall_after=2).__enter__()
        threading.Thread(target=work).start()
        raise ValueError("bad")  # here
    """)
    run = job.until(lambda run: codes(run)[:2] == ["hang", "task_failed"])
    assert run.findings[0].line == job.marked
    assert "The main thread died of ValueError: bad" in str(job.ended(signal.SIGTERM))
