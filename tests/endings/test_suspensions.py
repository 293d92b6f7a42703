"""No line is to blame for the time in which the whole process was suspended."""

import signal
import time

import pytest

from asyncmon._runtime.native import has_gil

pytestmark = pytest.mark.skipif(not has_gil(), reason="it goes by the waits for the GIL")

PAUSE = 6  # seconds
JOB = """
    from pathlib import Path
    async def main():
        with mon.timer("turn"):
            await asyncio.sleep(0.3)
            print(flush=True)
            {wait}
        await asyncio.sleep(1.5)
    with mon.track("run", stall_after=5, blocked_after=4):
        asyncio.run(main())
"""


def test_a_suspension_is_no_block_no_stall_and_no_lines_time(start):
    job = start(JOB.format(wait="while not Path('go').exists(): await asyncio.sleep(0.01)"))
    job.process.stdout.readline()
    job.process.send_signal(signal.SIGSTOP)
    time.sleep(PAUSE)
    job.process.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    (job.folder.parent / "go").touch()
    run = job.ended()
    assert (run.status, run.findings, job.stderr) == ("ok", [], "")
    turn = run.summary("turn").max
    waited = sum(spot.seconds for spot in run.hotspots(timer="turn") if spot.state == "awaiting")
    assert turn > PAUSE
    assert 0 < waited < turn - PAUSE + 2


def test_a_call_that_sleeps_with_the_gil_is_no_suspension(start):
    wait = f"ctypes.PyDLL(None).sleep({PAUSE}); time.sleep(0.3)  # here"
    job = start(JOB.format(wait=wait))
    [blocked] = [finding for finding in job.ended().findings if finding.code == "loop_blocked"]
    assert blocked.line == job.marked
