"""The children of a tracked process belong to its run, with no further line."""

import importlib.util
import sys

import pytest

from asyncmon.runs import load
from tests.runs.real import codes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and fork")

METHODS = ["fork", "spawn", "forkserver"]


@pytest.mark.parametrize("method", METHODS)
def test_a_pools_samples_and_events_count_once_though_it_is_terminated(run_job, method):
    done, run = run_job(f"""
        def work(number):
            with mon.timer("work"), mon.timer("part"):
                mon.counter("items").inc()
            mon.emit("item", number=number)

        if __name__ == "__main__":
            with mon.track("run"):
                with multiprocessing.get_context("{method}").Pool(2) as pool:
                    pool.map(work, range(100))
                print(mon.counter("items").value)
    """)
    assert (done.stdout, done.stderr) == ("0.0\n", "")  # the parent's own bus is as it was
    assert (run.status, run.attempts, codes(run)) == ("ok", 1, [])
    assert run.summary("items").sum == 100
    assert run.summary("item.number").sum == sum(range(100))
    assert [timing.path for timing in run.breakdown()] == [("work",), ("work", "part")]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_outlives_the_block_gives_it_just_what_was_recorded_inside(run_job, method):
    done, run = run_job(f"""
        def work(number):
            mon.record("value", number)

        if __name__ == "__main__":
            with mon.track("run"):
                pool = multiprocessing.get_context("{method}").Pool(2)
                pool.map(work, [1])
            from asyncmon.runs import load
            print(load("run").summary("value").sum)
            pool.map(work, [100] * 50, chunksize=1)
            pool.close()
            pool.join()
    """)
    assert (done.stdout, done.stderr) == ("1.0\n", "")
    assert (run.summary("value").sum, codes(run)) == (1, [])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_what_a_child_sends_to_its_parent_counts_once(run_job, method):
    _, run = run_job(f"""
        from asyncmon.remote import Outbox, absorb
        from asyncmon.training import worker_initializer

        outbox = Outbox(match="sent")

        def act(number):
            mon.record("sent", 1)
            mon.record("kept", 1)
            mon.step(number)
            return outbox.take()

        def work(number):
            mon.record("initialized", 1)

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            with mon.track("run", window_size="step"):
                with context.Pool(1) as pool:
                    for frame in pool.map(act, range(5)):
                        absorb(frame)
                pool = context.Pool(1, initializer=worker_initializer())
                pool.map(work, range(5))
            pool.terminate()
    """)
    assert [run.summary(name).count for name in ("sent", "kept", "initialized")] == [5, 5, 5]


def test_many_short_children_leave_a_few_files_and_one_series(run_job, tmp_path):
    _, run = run_job("""
        def work(number):
            mon.counter("items").inc()

        with mon.track("run"):
            with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
                pool.map(work, range(100), chunksize=1)
    """)
    assert (run.summary("items").sum, codes(run)) == (100, [])
    assert len(list((tmp_path / "run").iterdir())) <= 7
    assert len(run._contents.processes) <= 5


def test_a_child_that_records_nothing_has_only_the_samplers_thread_no_handler_and_no_file(run_job):
    done, run = run_job("""
        def look():
            status = dict(line.split(":") for line in open("/proc/self/status"))
            print(int(status["Threads"]), int(status["SigCgt"], 16) >> (signal.SIGTERM - 1) & 1)

        with mon.track("run"):
            child = multiprocessing.get_context("fork").Process(target=look)
            child.start()
            child.join()
    """)
    assert (done.stdout, len(run.logs)) == ("2 0\n", 1)


def test_children_that_are_killed_are_counted_and_fail_no_run(run_job):
    _, run = run_job("""
        with mon.track("run"):
            for ending in ("os._exit(0)", "os.kill(os.getpid(), 9)", "os._exit(3)") * 2:
                if not (child := os.fork()):
                    mon.counter("items").inc()
                    eval(ending)
                os.waitpid(child, 0)
    """)
    assert (run.status, codes(run), run.summary("items").sum) == ("ok", ["dropped"], 4)
    assert run.findings[0].message.startswith("2 child processes left no end event")


def test_terminate_ends_a_child_that_is_stuck_in_a_call_which_keeps_the_gil(run_job):
    done, run = run_job("""
        def work(ready):
            mon.record("value", 1)
            ready.send(None)
            sum(range(10**15))

        with mon.track("run"):
            ours, theirs = multiprocessing.Pipe()
            child = multiprocessing.get_context("fork").Process(target=work, args=[theirs])
            child.start()
            ours.recv()
            time.sleep(0.2)
            child.terminate()
            child.join(30)
            print(child.exitcode is not None)
            child.kill()
    """)
    assert (done.stdout, run.status) == ("True\n", "ok")


def test_a_childs_windows_have_its_parents_step_and_add_nothing_to_the_wall_time(run_job):
    _, run = run_job("""
        def work(number):
            with mon.timer("decode"):
                time.sleep(0.01)

        with mon.track("run", window_size="step"):
            for step in range(3):
                with mon.timer("train/step"), multiprocessing.get_context("fork").Pool(1) as pool:
                    pool.map(work, [1])
                mon.step(step + 10)
    """)
    [row] = [row for row in run.to_dict()["stats"] if row["name"] == "decode"]
    assert [step for step, _ in row["trend"]] == [10, 11]
    assert run.breakdown()[0].share > 0.6


def test_a_spawned_child_masks_what_its_parent_does(run_job, tmp_path):
    _, run = run_job("""
        def work():
            mon.emit("login", email="ada@example.org")
            raise ValueError("refused s3cr3t-Pa55w0rd")

        if __name__ == "__main__":
            with mon.track("run", config={"password": "s3cr3t-Pa55w0rd"}):
                mon.configure(redact=["email"])
                child = multiprocessing.get_context("spawn").Process(target=work)
                child.start()
                child.join()
    """)
    logged = "".join(log.read_text() for log in (tmp_path / "run").glob("*.jsonl"))
    assert "ValueError: refused [redacted]" in logged
    assert "s3cr3t" not in logged
    assert "ada@" not in logged
    assert (run.status, run.to_dict()["events"]["login"]) == ("ok", 1)


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="it needs torch")
def test_children_that_join_a_group_are_ranks_and_their_loaders_count(run_script, tmp_path):
    done = run_script("""
        import torch
        from torch.distributed import init_process_group

        class Points(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                mon.counter("items").inc()
                return index

        def work(rank):
            global loader
            init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            loader = torch.utils.data.DataLoader(Points(), num_workers=1, persistent_workers=True)
            for step, _ in enumerate(loader):
                mon.record_many({"loss": rank}, step=step)
            torch.distributed.barrier()
            if rank:
                raise MemoryError

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with mon.track("run", window_size="step"):
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    run = load(tmp_path / "run")
    assert [run.summary("loss", rank=rank).sum for rank in (0, 1)] == [0, 4], done.stderr
    assert run.summary("items").sum == 8
    assert run.findings[0].message.startswith("Rank 1 failed at step 3: MemoryError, script.py:")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_serves_each_run_in_turn_also_after_a_trial_of_its_own(run_job, tmp_path, method):
    _, run = run_job(f"""
        def work(value):
            mon.record("value", value)

        def trial():
            with mon.track("trial"):
                work(1000)

        if __name__ == "__main__":
            with mon.track("first"):
                pool = multiprocessing.get_context("{method}").Pool(1)
                pool.apply(work, [1])
            pool.apply(work, [100])
            with mon.track("run"):
                pool.apply(work, [2])
                pool.apply(trial)
                pool.apply(work, [3])
            pool.terminate()
    """)
    sums = [load(tmp_path / name).summary("value").sum for name in ("first", "run", "trial")]
    assert (sums, run.warnings, codes(run)) == ([1, 5, 1000], [], [])


def test_a_pool_from_before_the_run_is_said_to_be_missing(run_job):
    _, run = run_job("""
        with multiprocessing.get_context("fork").Pool(2) as pool, mon.track("run"):
            pass
    """)
    assert run.warnings[0].startswith("The run has nothing of 2 child processes")


def test_a_worker_that_records_only_on_a_thread_loses_nothing(run_job):
    _, run = run_job("""
        def work(number):
            thread = threading.Thread(target=mon.record, args=["value", 1])
            thread.start()
            thread.join()

        with mon.track("run"), multiprocessing.get_context("fork").Pool(1) as pool:
            pool.map(work, range(10))
    """)
    assert (run.summary("value").count, codes(run)) == (10, [])


def test_sigterm_loses_no_window_that_has_just_closed(run_job):
    _, run = run_job("""
        from asyncmon._metrics.series.publishing import Publisher

        def open_batch(publisher, closing, original=Publisher.open_batch):
            Publisher.open_batch = original
            signal.raise_signal(signal.SIGTERM)  # its handler runs before the batch is queued
            return original(publisher, closing)

        with mon.track("run", window_size="step", resource_interval=None):
            mon.record("loss", 1)
            Publisher.open_batch = open_batch
            mon.step(0)
    """)
    assert (run.status, run.summary("loss").count) == ("terminated", 1)


def test_an_actors_own_steps_do_not_make_a_resume_begin_again(run_job):
    _, run = run_job("""
        def act():
            for episode in range(60):
                mon.record_many({"reward": 1}, step=episode)

        for steps in (range(10), range(10, 20)):
            with mon.track("run", window_size="step"):
                actor = multiprocessing.get_context("fork").Process(target=act)
                actor.start()
                actor.join()
                for step in steps:
                    mon.record_many({"loss": 1}, step=step)
    """)
    assert run.summary("loss").count == 20


def test_a_log_that_the_program_deletes_begins_again_with_its_start(run_job):
    _, run = run_job("""
        import shutil
        with mon.track("run"):
            shutil.rmtree("run")
            train()
    """)
    assert (run.status, run.summary("loss").count) == ("ok", 6)


def test_a_worker_may_enter_its_own_track_just_as_its_parent_leaves(run_script, tmp_path):
    done = run_script("""
        def trial(number, ready):
            mon.record("outer", 1)
            ready.set()
            with mon.track(f"trial{number}", resource_interval=None):
                mon.record("inner", number)

        fork = multiprocessing.get_context("fork")
        for number in range(20):
            with mon.track(f"run{number}", resource_interval=None):
                ready = fork.Event()
                child = fork.Process(target=trial, args=(number, ready))
                child.start()
                ready.wait()
            child.join()
    """)
    assert done.stderr == ""
    for number in range(20):
        assert load(tmp_path / f"trial{number}").summary("inner").sum == number
        assert load(tmp_path / f"run{number}").summary("outer").sum == 1


def test_a_worker_may_enter_its_own_track_while_a_handler_waits_for_it(run_script):
    done = run_script("""
        import threading

        def work(ready):
            lock = threading.RLock()
            handling = threading.Event()

            def handle(event):
                handling.set()
                with lock:
                    pass

            mon.register_event_handler(handle, match="x")
            with lock:
                mon.record("x", 1)
                ready.set()
                while not handling.wait(0.1):
                    mon.record("x", 1)
                with mon.track("trial", resource_interval=None):
                    print("entered", flush=True)

        fork = multiprocessing.get_context("fork")
        with mon.track("run", window_size="step", resource_interval=None):
            ready = fork.Event()
            child = fork.Process(target=work, args=(ready,))
            child.start()
            ready.wait()
            for number in range(200):
                mon.step(number)
                child.join(0.1)
            child.kill()
    """)
    assert done.stdout == "entered\n"
