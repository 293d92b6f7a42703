"""Python 3.11 can crash if a collection lets another thread run while its frames are read."""

import gc
import sys
import threading

import pytest

from asyncmon._probes import stacks

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only in Python")


def test_no_collection_starts_while_callers_are_read():
    def wait(depth):
        if depth:
            return wait(depth - 1)
        is_deep.set()
        return may_end.wait()

    is_deep, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=wait, args=[800])
    thread.start()
    is_deep.wait()
    innermost = stacks.innermost_frames()[thread.ident]
    thresholds = gc.get_threshold()
    gc.set_threshold(10, 10**6, 10**6)
    before = gc.get_stats()[0]["collections"]
    try:
        frames = stacks.frames_up_from(innermost)
        collections = gc.get_stats()[0]["collections"] - before
    finally:
        gc.set_threshold(*thresholds)
        may_end.set()
        thread.join()
    assert (len(frames) > 800, collections < 40) == (True, True)  # 73, with the collector on


def test_the_collector_is_on_again_after_a_reading_that_raises():
    with pytest.raises(AttributeError):
        stacks.variables_of(object())
    assert gc.isenabled()
