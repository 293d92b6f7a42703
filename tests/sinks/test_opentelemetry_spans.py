import asyncio
import contextvars
import json

import anyio
import pytest
import structlog

from asyncmon._metrics.timers import blocks
from asyncmon.sinks import OpenTelemetrySpanSink

sdk = pytest.importorskip("opentelemetry.sdk.trace")
export = pytest.importorskip("opentelemetry.sdk.trace.export")
memory = pytest.importorskip("opentelemetry.sdk.trace.export.in_memory_span_exporter")
otlp = pytest.importorskip("opentelemetry.exporter.otlp.proto.common.trace_encoder")


class Traced:
    def __init__(self, bus, **options):
        self.bus, self.exporter = bus, memory.InMemorySpanExporter()
        provider = sdk.TracerProvider(shutdown_on_exit=False, **options)
        provider.add_span_processor(export.SimpleSpanProcessor(self.exporter))
        self.host_span = provider.get_tracer("host").start_as_current_span
        self.handle = bus.register_event_handler(OpenTelemetrySpanSink(provider))

    def spans(self):
        assert self.bus.flush(None)
        return {span.name: span for span in self.exporter.get_finished_spans()}

    def parents(self):
        spans = self.spans().values()
        names = {(x.context.trace_id, x.context.span_id): x.name for x in spans}
        return {x.name: x.parent and names[x.context.trace_id, x.parent.span_id] for x in spans}


@pytest.fixture
def traced(bus):
    return Traced(bus)


@pytest.mark.anyio
async def test_a_span_is_under_its_parent_timer_across_tasks_and_threads(bus, traced):
    async def work(name):
        with bus.timer(name):
            await anyio.to_thread.run_sync(bus.timer(f"{name}/thread")(lambda: None))

    with bus.timer("root"):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work, "a")
            tasks.start_soon(work, "b")
    with bus.timer("next"):
        pass
    expected = {"a": "root", "b": "root", "a/thread": "a", "b/thread": "b"}
    assert traced.parents() == expected | {"root": None, "next": None}


def test_the_inner_of_the_parent_timer_and_the_hosts_span_is_the_parent(bus, traced):
    with traced.host_span("request"), bus.timer("outer"):
        with bus.timer("plain"):
            pass
        with traced.host_span("query"), bus.timer("parse"), bus.timer("row"):
            pass
    parents = traced.parents()
    expected = {"outer": "request", "plain": "outer", "parse": "query", "row": "parse"}
    assert {name: parents[name] for name in expected} == expected


def test_a_block_that_outlives_its_parent_stays_in_its_trace_with_its_own_children(bus, traced):
    with bus.timer("request"):
        leaf = contextvars.copy_context().run(bus.timer("leaf").start)
        branch = (background := contextvars.copy_context()).run(bus.timer("branch").start)
    background.run(bus.timer("twig")(lambda: None))
    leaf.stop()
    branch.stop()
    expected = {"request": None, "leaf": "request", "branch": "request", "twig": "branch"}
    assert traced.parents() == expected


def test_a_block_that_ends_while_its_parent_does_stays_in_its_trace(bus, traced, monkeypatch):
    def end_both(block, now, end=blocks.end):
        self_time = end(block, now)
        if block.name == "parent":
            child.stop()  # as another thread might
        return self_time

    monkeypatch.setattr(blocks, "end", end_both)
    with bus.timer("parent"):
        child = contextvars.copy_context().run(bus.timer("child").start)
    assert traced.parents() == {"child": "parent", "parent": None}


def test_spans_have_the_blocks_times_attributes_and_errors_as_otlp_takes_them(bus, clock, traced):
    bus.step(7)
    with (
        structlog.contextvars.bound_contextvars(user=3, huge=2**70, nested={"a": 1}),
        bus.timer("outer") as outer,
    ):
        clock.advance(1)
        for error in KeyError, asyncio.CancelledError:
            with pytest.raises(error), bus.timer(error.__name__):  # noqa: PT012
                clock.advance(2)
                raise error
        outer.labels["late"] = "\udc80"
    outer, failed, cancelled = map(traced.spans().get, ["outer", "KeyError", "CancelledError"])
    times = [x - outer.start_time for x in (failed.start_time, failed.end_time, outer.end_time)]
    assert times == [1e9, 3e9, 5e9]
    assert [x.status.is_ok for x in (outer, failed, cancelled)] == [True, False, True]
    assert failed.attributes["error.type"] == "KeyError"
    assert [outer.attributes[x] for x in ("late", "user", "asyncmon.step")] == ["\\udc80", 3, 7]
    [resource] = otlp.encode_spans([outer]).resource_spans
    assert len(resource.scope_spans[0].spans[0].attributes) == len(outer.attributes)


@pytest.mark.parametrize(
    ("error", "errors"),
    [(SystemExit(0), 0), (SystemExit(1), 1), (BaseExceptionGroup("", [GeneratorExit()]), 0)],
)
def test_a_span_is_an_error_only_if_its_timer_counts_one(bus, traced, error, errors):
    with pytest.raises(type(error)), bus.timer("block"):
        raise error
    [series] = bus.collect()
    assert len(series.errors) == errors
    assert traced.spans()["block"].status.is_ok == (not errors)


def test_a_trace_is_sampled_whole_or_not_at_all(bus):
    traced = Traced(bus, sampler=sdk.sampling.ParentBasedTraceIdRatio(0.5))
    for number in range(100):
        with bus.timer(f"root {number}"), bus.timer(f"child {number}"):
            pass
    parents = traced.parents()
    roots = [name for name in parents if name.startswith("root")]
    assert 0 < len(roots) < 100
    assert parents == dict.fromkeys(roots) | {x.replace("root", "child"): x for x in roots}


def test_unregistering_ends_the_spans_that_others_are_under(bus, traced):
    with bus.timer("root"), traced.handle, bus.timer("child"):
        pass
    assert traced.parents() == {"child": "root", "root": None}
    assert traced.spans()["root"].attributes["asyncmon.unfinished"] is True


def test_the_last_spans_reach_the_global_provider_before_it_shuts_down_at_exit(run_python):
    done = run_python("""
        import time, asyncmon as mon
        mon._runtime.lifecycle.EXIT_TIMEOUT = 80
        from asyncmon.sinks import OpenTelemetrySpanSink
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        class Slow(OpenTelemetrySpanSink):
            def __call__(self, event):
                time.sleep(0.2)
                super().__call__(event)
        provider = TracerProvider()
        provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(provider)
        mon.register_event_handler(Slow())
        with mon.timer("last"): pass
    """)
    assert (json.loads(done.stdout)["name"], done.stderr) == ("last", "")


@pytest.mark.parametrize("end", ["", "root.cancel()"])
def test_a_parent_that_is_never_recorded_still_reaches_the_provider_at_exit(run_python, end):
    done = run_python(f"""
        import asyncmon as mon
        mon._runtime.lifecycle.EXIT_TIMEOUT = 80
        from asyncmon.sinks import OpenTelemetrySpanSink
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        names = export.ConsoleSpanExporter(formatter=lambda span: span.name + " ")
        provider.add_span_processor(export.SimpleSpanProcessor(names))
        mon.register_event_handler(OpenTelemetrySpanSink(provider))
        root = mon.timer("root").start()
        with mon.timer("child"): pass
        {end}
    """)
    assert (done.stdout, done.stderr) == ("child root ", "")


def test_an_endpoint_is_refused_as_a_provider():
    with pytest.raises(TypeError, match=r"TracerProvider.* not 'collector'"):
        OpenTelemetrySpanSink("collector")


def test_shutting_the_provider_down_gets_the_queued_spans(bus):
    exporter = memory.InMemorySpanExporter()
    provider = sdk.TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    bus.register_event_handler(OpenTelemetrySpanSink(provider))
    for _ in range(300):
        with bus.timer("work"):
            pass
    provider.shutdown()
    assert len(exporter.get_finished_spans()) == 300
