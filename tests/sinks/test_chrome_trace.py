import contextvars
import json
import math
import sys
import threading

import anyio
import pytest
import structlog

from asyncmon.sinks import ChromeTraceSink


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def load(path):
    """The spans in the order they ended, each with the name of its track."""
    records = json.loads(path.read_text(), parse_constant=pytest.fail)["traceEvents"]
    tracks = {x["tid"]: x["args"]["name"] for x in records if x["name"] == "thread_name"}
    return [x | {"track": tracks[x["tid"]]} for x in records if x["ph"] == "X"]


@pytest.mark.anyio
async def test_overlapping_tasks_and_threads_get_tracks_of_their_own(bus, clock, path):
    async def work(name):
        with bus.timer(name):
            await release.wait()

    release = anyio.Event()
    async with (
        bus.register_event_handler(ChromeTraceSink(path)),
        anyio.create_task_group() as tasks,
    ):
        for name in "ab":
            tasks.start_soon(work, name, name=f"task {name}")
            await anyio.wait_all_tasks_blocked()
            clock.advance(1)
        thread = threading.Thread(target=bus.timer("c")(lambda: None), name="loader")
        thread.start()
        thread.join()
        release.set()
    a, b, c = sorted(load(path), key=lambda span: span["name"])
    assert [x["track"] for x in (a, b, c)] == ["task a", "task b", "loader"]
    assert (a["dur"], b["dur"], b["ts"] - a["ts"]) == pytest.approx((2e6, 1e6, 1e6))


def test_nested_blocks_share_a_track_and_crossing_ones_do_not(bus, clock, path):
    with bus.register_event_handler(ChromeTraceSink(path)):
        with bus.timer("outer"):
            for _ in range(600):
                with bus.timer("inner"):
                    clock.advance(0.001)
        first = bus.timer("first").__enter__()
        clock.advance(1)
        with bus.timer("crossing"):
            clock.advance(1)
            first.__exit__(None, None, None)
            clock.advance(1)
    *nested, crossing = load(path)
    assert [each["tid"] for each in nested] == [1] * 602
    assert crossing["tid"] == 2


def test_a_span_names_its_parent_and_an_arrow_leads_to_it_from_another_track(bus, clock, path):
    def in_thread(function):
        thread = threading.Thread(target=contextvars.copy_context().run, args=[function])
        thread.start()
        thread.join()

    late = bus.timer("late")
    with bus.register_event_handler(ChromeTraceSink(path)):
        with bus.timer("root"):
            for run in in_thread, lambda function: function():
                clock.advance(1)
                run(bus.timer("child")(lambda: clock.advance(1)))
            with bus.timer("middle"):
                in_thread(late.start)
                clock.advance(1)
        clock.advance(1)
        late.stop()
    spans = load(path)
    assert [x["args"].get("parent") for x in spans] == ["root", "root", "root", None, "middle"]
    names = {(x["tid"], x["ts"]): x["name"] for x in spans}
    records = json.loads(path.read_text())["traceEvents"]
    ends = {(x["id"], x["ph"]): names[x["tid"], x["ts"]] for x in records if x["ph"] in "sf"}
    arrows = [(ends[key, "s"], ends[key, "f"]) for key, end in ends if end == "s"]
    assert arrows == [("root", "child"), ("middle", "late")]


def test_the_file_is_strict_json_at_any_flush_with_labels_context_and_error(bus, path):
    with bus.register_event_handler(ChromeTraceSink(path)):
        assert load(path) == []
        with (
            structlog.contextvars.bound_contextvars(loss=math.nan),
            pytest.raises(KeyError),
            bus.timer('"損"\n', labels={"a": "\udc80"}),
        ):
            raise KeyError
        assert bus.flush(None)
        [span] = load(path)
    expected = {"labels": {"a": "\\udc80"}, "context": {"loss": "NaN"}, "error": "KeyError"}
    assert (span["name"], span["args"]) == ('"損"\n', expected)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and limits")
def test_a_fork_writes_its_own_file_and_a_full_disk_spoils_none(run_python, path):
    run_python("""
        import multiprocessing, os, resource, asyncmon as mon
        from asyncmon.sinks import ChromeTraceSink
        def work(name):
            with mon.timer(name): pass
            mon.flush(None)
        mon.register_event_handler(ChromeTraceSink("trace.json"))
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("trace.json") + 9, usual[1]))
        work("lost")
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        work("parent")
        multiprocessing.get_context("fork").Process(target=work, args=["child"]).start()
    """)
    [childs] = path.parent.glob("trace.*.json")
    assert [[x["name"] for x in load(each)] for each in (path, childs)] == [["parent"], ["child"]]


def test_a_spawned_worker_that_runs_the_script_again_writes_its_own_file(run_python, path):
    run_python("""
        import multiprocessing, asyncmon as mon
        from asyncmon.sinks import ChromeTraceSink
        def work(name):
            with mon.timer(name): pass
            mon.flush(None)
        mon.register_event_handler(ChromeTraceSink("trace.json"))
        if __name__ == "__main__":
            work("parent")
            multiprocessing.get_context("spawn").Process(target=work, args=["child"]).start()
    """)
    [childs] = path.parent.glob("trace.*.json")
    assert [[x["name"] for x in load(each)] for each in (path, childs)] == [["parent"], ["child"]]
