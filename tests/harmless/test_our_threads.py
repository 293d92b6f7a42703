"""The library's threads take no signal, and the host's `threading` does not know them."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PRELUDE = """
        import logging, os, pathlib, signal, subprocess, threading
        import asyncmon as mon

        def blocked(status):
            return int(status.split("SigBlk:")[1].split()[0], 16)
"""


def test_only_the_hosts_own_threads_can_take_a_signal(run_python):
    done = run_python(f"""{PRELUDE}
        from asyncmon.training import worker_initializer
        with mon.track("run"), mon.register_event_handler(lambda event: None, threaded=True):
            worker_initializer()
            mon.emit("e")
            mon.flush()
            files = pathlib.Path("/proc/self/task").glob("*/status")
            masks = [blocked(file.read_text()) for file in files]
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGCHLD):
            assert sum(not mask >> (number - 1) & 1 for mask in masks) == 1
        print(len(masks))
    """)
    assert int(done.stdout) > 4


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run(command)",
        "subprocess.run(command, close_fds=False)",
        "os.spawnv(os.P_WAIT, command[0], command)",
        "os.waitpid(os.posix_spawn(command[0], command, {}), 0)",
        "os.waitpid(os.posix_spawnp('grep', command, {}), 0)",
        "os.system(' '.join(command))",
    ],
)
def test_a_process_that_a_threaded_handler_starts_can_be_signalled(run_python, start):
    done = run_python(f"""{PRELUDE}
        command = ["/bin/grep", "SigBlk", "/proc/self/status"]
        mon.register_event_handler(lambda event: {start}, threaded=True)
        mon.emit("e")
    """)
    assert done.stdout.split() == ["SigBlk:", "0" * 16]


def test_a_handler_that_logs_has_its_threads_name_and_leaves_no_thread_listed(run_python):
    done = run_python(f"""{PRELUDE}
        logging.basicConfig(format="%(threadName)s")
        def handler(event):
            logging.warning("hello")
            with mon.watchdog(), mon.timer("inside"):
                assert mon.in_flight()[0].thread == threading.current_thread().name
        mon.register_event_handler(handler, threaded=True, match="e")
        mon.emit("e")
        mon.flush()
        print(threading.enumerate() == [threading.main_thread()])
    """)
    assert done.stdout == "True\n"
    assert [line[:8] for line in done.stderr.splitlines()] == ["asyncmon"]
