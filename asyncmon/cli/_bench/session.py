"""What surrounds a command's runs: the model, torch's state, the events and the output."""

import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout

from asyncmon import Bus
from asyncmon._events.secrets import mask
from asyncmon.bench import ThroughputBenchmark
from asyncmon.bench._callers.workload import Input
from asyncmon.bench._results import Result
from asyncmon.cli._bench import inputs
from asyncmon.cli._bench.failures import explained, require_torch
from asyncmon.cli._bench.importing import find
from asyncmon.cli._bench.models import load_model
from asyncmon.cli._bench.options import RunOptions
from asyncmon.cli._bench.progress import showing_progress
from asyncmon.cli._bench.servers import LLM_OPTIONS, is_url, load_target
from asyncmon.cli._errors import CommandError, check_writable
from asyncmon.cli._render.bench_page import check_page, write_page
from asyncmon.cli._render.bench_terminal import as_text
from asyncmon.cli._render.terminal import new_console
from asyncmon.sinks import JsonlSink

_SERVER_OPTIONS = ("openai", *LLM_OPTIONS, "header", "method", "body")


def check_outputs(run: RunOptions) -> None:
    check_writable(run.save, "--save")
    check_writable(run.log, "--log")
    check_page(run.html)


@contextmanager
def measuring(
    run: RunOptions, *targets: str, name: str | None = None
) -> Iterator[list[ThroughputBenchmark]]:
    """A benchmark for each target. Whatever fails in the block becomes one line."""
    check_outputs(run)
    if not any(map(is_url, targets)):
        run.refuse(_SERVER_OPTIONS, "is for a URL, such as http://localhost:8000; give one")
    bus = Bus()
    with ExitStack() as stack:
        if run.traceback:
            stack.enter_context(_showing_tracebacks())
        if run.json:
            stack.enter_context(_stdout_to_stderr())
        benchmarks = [_benchmark(target, name, run, bus) for target in targets]
        if run.log:
            stack.enter_context(bus.register_event_handler(JsonlSink(run.log)))
        torch = sys.modules.get("torch")
        if torch and not run.grad:
            stack.enter_context(torch.inference_mode())
        with showing_progress(bus), explained("the benchmark failed", calls_model=True):
            yield benchmarks


def deliver(result: Result, run: RunOptions) -> None:
    """Print the result, and then save and draw it, so that a failure to save loses nothing."""
    if run.json:
        print(json.dumps(result.to_dict(), allow_nan=False))
    else:
        console = new_console()
        console.print(as_text(result, console))
    if run.save:
        result.save(run.save)
    if run.html:
        write_page(run.html, {run.html.stem: result})


def _benchmark(target: str, name: str | None, run: RunOptions, bus: Bus) -> ThroughputBenchmark:
    model: object
    if is_url(target):  # The target names itself, without the URL's secrets.
        run.refuse(("shapes", "input_file", "device"), "is for a model, and not for a URL")
        model, calls = load_target(target, run)
        if run.input_factory:
            calls = inputs.from_factory(run.input_factory)
    else:
        model, calls = _model_and_calls(target, run)
        name = name or target
    check = find(run.check) if run.check else None
    tokens = find(run.tokens) if run.tokens else None
    with explained(f"cannot benchmark {name or 'the URL'}", calls_model=True):
        benchmark = ThroughputBenchmark(model, name=name, bus=bus, check=check, tokens=tokens)
        if run.device:
            calls = inputs.moved(calls, run.device)
        for args, kwargs in calls:
            benchmark.add_input(*args, **kwargs)
    return benchmark


def _model_and_calls(target: str, run: RunOptions) -> tuple[object, list[Input]]:
    sources = [source for source in (run.shapes, run.input_file, run.input_factory) if source]
    if len(sources) > 1:
        raise CommandError("give only one of --input, --input-file and --input-factory")
    calls = None
    if run.shapes:
        calls = inputs.from_shapes(run.shapes, run.seed or 0)
    elif run.input_file:
        calls = inputs.from_file(run.input_file)
    if run.device:
        require_torch("--device")
    model = load_model(target, run.device)
    if run.input_factory:
        calls = inputs.from_factory(run.input_factory)
    elif calls is None:
        calls = inputs.of_export(model)
    return model, calls


@contextmanager
def _showing_tracebacks() -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        lines = traceback.format_exception(error.__cause__ or error)
        sys.stderr.write(mask("".join(lines)))
        raise


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send what the model prints to stderr, also from C or from a process caller."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
