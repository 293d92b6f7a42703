"""The program stops where it would have stopped, though its log is still being completed."""

import subprocess
import sys

import pytest

from asyncmon.runs import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals and fork")


def test_an_exit_from_a_thread_stops_the_main_thread(run_job):
    done, run = run_job("""
        exiting = threading.Event()
        def slow(event):
            exiting.set()
            time.sleep(1)
        mon.register_event_handler(slow, threaded=True, match="asyncmon.run.end")
        with mon.track("run"):
            threading.Thread(target=os._exit, args=[3]).start()
            exiting.wait()
            print("went on", flush=True)
    """)
    assert (done.returncode, done.stdout, run.status) == (3, "", "failed")


def test_no_thread_forks_once_sigterm_has_come(run_job):
    """As a pool's would, to replace the workers that a signal to the whole group has killed."""
    done, run = run_job("""
        mon.register_event_handler(lambda _: time.sleep(1), threaded=True, match="*.run.end")
        def replace_worker():
            signal.raise_signal(signal.SIGTERM)
            if os.fork() == 0:
                os.write(1, b"orphan")
                os._exit(0)
        with mon.track("run"):
            threading.Thread(target=replace_worker).start()
            time.sleep(60)
    """)
    assert (done.stdout, run.status) == ("", "terminated")


def test_no_thread_spawns_a_worker_once_sigterm_has_come(run_job):
    done, run = run_job("""
        def replace_worker():
            signal.raise_signal(signal.SIGTERM)
            multiprocessing.get_context("spawn").Process(target=os.write, args=[1, b"new"]).start()
        if __name__ == "__main__":
            mon.register_event_handler(lambda _: time.sleep(1), threaded=True, match="*.run.end")
            with mon.track("run"):
                threading.Thread(target=replace_worker).start()
                time.sleep(60)
    """)
    assert (done.stdout, run.status) == ("", "terminated")


def test_a_second_run_leaves_a_handler_that_c_code_set_in_the_first(run_script):
    pytest.importorskip("gevent")
    done = run_script("""
        import gevent.event
        stopped = gevent.event.Event()
        with mon.track("first"):
            handler = gevent.signal_handler(signal.SIGTERM, stopped.set)
        with mon.track("second"):
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        print(stopped.wait(60), signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
    """)
    assert (done.returncode, done.stdout) == (0, "True True\n")


def test_a_task_that_is_left_inside_its_block_was_cancelled(run_job):
    done, run = run_job("""
        import asyncio
        async def main():
            async with mon.track("run"):
                loop.stop()
                await asyncio.sleep(60)
        loop = asyncio.new_event_loop()
        task = loop.create_task(main())
        loop.run_forever()
    """)
    assert (done.returncode, run.status) == (0, "cancelled")


def test_ctrl_c_while_leaving_on_trio_cancels_the_run(run_job):
    pytest.importorskip("trio")
    done, run = run_job("""
        import trio
        def interrupt(event):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.5)
        mon.register_event_handler(interrupt, threaded=True, match="loss")
        async def main():
            async with mon.track("run", window_size=1000):
                mon.record("loss", 1)
        try:
            trio.run(main)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (done.stdout, run.status) == ("interrupted\n", "cancelled")


def test_the_closing_summary_flushes_nothing_that_python_would_lose(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    (tmp_path / "t.py").write_text("import os; print('unflushed'); os._exit(0)")
    command = [sys.executable, "-m", "asyncmon", "run", "--dir", "run", "t.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout, load(tmp_path / "run").status) == ("", "ok")
    assert "Stored in run" in done.stderr
