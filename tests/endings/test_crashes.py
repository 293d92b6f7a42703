"""A crash is written down, and the program's own handling of one is as it would be without us."""

import signal
import subprocess
import sys

import pytest

from asyncmon._probes import stacks
from asyncmon._state.dumps import crashes_in
from tests.runs.real import codes

HOSTS = {
    "before": "faulthandler.enable()\nwith mon.track('run'):\n",
    "inside": "with mon.track('run'):\n    faulthandler.enable()\n",
    "if off": "with mon.track('run'):\n    faulthandler.is_enabled() or faulthandler.enable()\n",
    "after the run": "with mon.track('run'):\n    faulthandler.enable()\nif True:\n",
    "by an old name": "on = faulthandler.enable\nwith mon.track('run'):\n    on()\nif True:\n",
}


@pytest.mark.parametrize("host", HOSTS)
def test_a_program_that_uses_faulthandler_keeps_it(start, host):
    job = start(f"{HOSTS[host]}    ctypes.string_at(0)")
    job.ended()
    assert job.process.returncode == -signal.SIGSEGV
    assert "Fatal Python error: Segmentation fault" in job.stderr


def test_a_crash_that_the_program_has_reported_is_not_called_a_kill(start):
    job = start("faulthandler.enable()\nwith mon.track('run'):\n    time.sleep(1.5); os.abort()")
    assert "It may also have crashed" in job.ended().findings[0].message


def test_once_the_program_has_turned_it_off_again_a_crash_is_ours_and_prints_nothing(start):
    job = start("""
        with mon.track("run"):
            faulthandler.enable()
            print(faulthandler.disable(), faulthandler.disable(), flush=True)
            ctypes.string_at(0)  # here
    """)
    run = job.ended()
    assert (job.stdout, job.stderr) == ("True False\n", "")
    assert (run.status, codes(run), run.findings[0].line) == ("failed", ["crashed"], job.marked)


@pytest.mark.parametrize("is_before", [True, False])
def test_the_programs_own_handler_is_called_inside_a_run_and_after_it(start, is_before):
    handle = "signal.signal(signal.SIGABRT, lambda *_: print('handled'))"
    job = start(f"""
        {handle if is_before else ""}
        with mon.track("run"):
            {"" if is_before else handle}
            signal.raise_signal(signal.SIGABRT)
        signal.raise_signal(signal.SIGABRT)
        print(faulthandler.is_enabled())
    """)
    assert (job.ended().status, job.stdout) == ("ok", "handled\nhandled\nFalse\n")


def test_a_forks_crash_is_not_its_parents(start):
    job = start("""
        with mon.track("run"):
            for _ in range(3):
                if not os.fork():
                    os.abort()  # here
                os.wait()
    """)
    run = job.ended()
    [finding] = run.findings
    assert (run.status, finding.code, finding.line) == ("ok", "crashed", job.marked)
    assert finding.message.startswith("3 child processes crashed with SIGABRT")


@pytest.mark.skipif(not stacks.can_look_often(), reason="faulthandler then lists no other thread")
def test_a_crash_in_a_thread_of_native_code_gives_the_main_threads_line(start):
    job = start("""
        libc = ctypes.CDLL(None)
        with mon.track("run"):
            libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None); time.sleep(9)  # here
    """)  # noqa: E501
    first = job.ended().findings[0]
    assert (first.code, "runs no Python" in first.message) == ("crashed", True)
    assert first.line == job.marked


def test_among_too_many_threads_a_crash_is_put_down_to_no_other_line(start):
    job = start("""
        def idle():
            time.sleep(100)
        with mon.track("run"):
            for _ in range(120):
                threading.Thread(target=idle).start()
            os.abort()
    """)
    first = job.ended().findings[0]
    assert (first.code, first.function == "idle") == ("crashed", False)


def test_a_files_name_comes_back_from_faulthandlers_escapes(tmp_path):
    script = tmp_path / 'é 日本 "𝔸".py'
    script.write_text(
        "import json, os\ndef größe(text): os.abort()\njson.loads('1', parse_int=größe)"
    )
    done = subprocess.run([sys.executable, "-X", "faulthandler", script], capture_output=True)
    [crash] = crashes_in(done.stderr, ())
    assert (crash.signal, crash.line[:3]) == ("SIGABRT", (str(script), 2, "größe"))


def test_a_dump_that_gives_up_at_a_starting_thread_names_no_other_threads_line():
    dump = (
        b"Fatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n"
        b'  File "job.py", line 3 in idle\n\n<freed thread state>\n'
    )
    [crash] = crashes_in(dump, ())
    assert (crash.signal, crash.line) == ("SIGABRT", None)


def test_a_gpus_figures_come_with_its_out_of_memory_error(start):
    job = start("""
        import types
        held = {"all": {"current": 2**30, "peak": 2**31}}
        reserved = {"all": {"current": 7 * 2**30, "peak": 7 * 2**30}}
        sys.modules["torch.cuda"] = types.SimpleNamespace(
            is_initialized=lambda: True,
            device_count=lambda: 1,
            memory_stats_as_nested_dict=lambda _: dict(allocated_bytes=held, reserved_bytes=reserved),
            get_device_properties=lambda _: types.SimpleNamespace(total_memory=8 * 2**30, uuid=""),
        )
        class OutOfMemoryError(RuntimeError):
            pass
        with mon.track("run"):
            raise OutOfMemoryError("CUDA out of memory")
    """)  # noqa: E501
    message = job.ended().findings[0].message
    assert "On cuda:0, tensors held 1.00 GiB, and 2.00 GiB at most" in message
    assert "reserved 7.00 GiB of 8.00 GiB" in message
    assert "expandable_segments" in message


ADVICE = {
    "raise MemoryError": ("failed", "batch"),
    "os.kill(os.getpid(), signal.SIGTERM); time.sleep(9)": ("terminated", "preempt"),
}


@pytest.mark.parametrize("line", ADVICE)
def test_there_is_no_advice_without_evidence(start, line):
    code, advice = ADVICE[line]
    [finding] = start(f"with mon.track('run'):\n    {line}").ended().findings
    assert (finding.code, advice in finding.message) == (code, False)


ANSWERS = {
    "KeyboardInterrupt": ("cancelled", []),
    "RuntimeError('aborted') from KeyboardInterrupt()": ("cancelled", []),
    "KeyError('lr')": ("failed", ["KeyError: 'lr'"]),
}


@pytest.mark.parametrize("raised", ANSWERS)
def test_an_exit_stands_for_what_it_answers(start, raised):
    job = start(f"""
        with mon.track("run"):
            try:
                raise {raised}
            except BaseException:
                sys.exit(1)
    """)
    run = job.ended()
    errors = [finding.message.partition(": ")[2].partition(",")[0] for finding in run.findings]
    assert (run.status, errors) == ANSWERS[raised]


def test_a_pools_worker_from_an_earlier_run_crashes_into_the_present_one(start):
    job = start("""
        import concurrent.futures, multiprocessing
        def crash():
            os.abort()  # here
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        with mon.track("earlier"):
            pool.submit(int).result()
        with mon.track("run"):
            time.sleep(1.5)
            pool.submit(crash).exception()
    """)
    assert [(one.code, one.line) for one in job.ended().findings][:1] == [("crashed", job.marked)]
