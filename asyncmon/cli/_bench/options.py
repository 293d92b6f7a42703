"""The options that `bench` and `compare` share."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from asyncmon.cli import _values
from asyncmon.cli._errors import CommandError


class Callers(enum.StrEnum):
    thread = "thread"
    task = "task"
    process = "process"


class Arrivals(enum.StrEnum):
    poisson = "poisson"
    constant = "constant"


def _panel(title: str) -> Callable[..., Any]:
    def option(help: str, metavar: str | None, *names: str, **more: Any) -> Any:
        return Option(*names, help=help, metavar=metavar, rich_help_panel=title, **more)

    return option


model, load, question, output = map(_panel, ("Model and inputs", "Load", "Questions", "Output"))


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """None leaves the choice to the benchmark engine."""

    shapes: Annotated[
        list[str] | None,
        model("A random tensor for the next argument, such as 8x64.", "SHAPE", "--input", "-i"),
    ] = None
    input_file: Annotated[Path | None, model("Tensors from torch.save, or a .npy.", "FILE")] = None
    input_factory: Annotated[
        str | None, model("A function that makes the inputs: file.py:name.", "REF")
    ] = None
    device: Annotated[str | None, model("Move the model and its inputs there.", "NAME")] = None
    grad: Annotated[bool, model("Leave gradients on.", None, "--grad")] = False

    callers: Annotated[
        Callers | None, load("thread, task (the default if async) or process.", "KIND")
    ] = None
    concurrency: Annotated[
        str | None, load("How many callers. A list sweeps: 1,2,4.", "N", "--concurrency", "-c")
    ] = None
    rate: Annotated[str | None, load("Arrivals a second. A list sweeps.", "R", "--rate", "-r")] = (
        None
    )
    intra_op_threads: Annotated[str | None, load("torch's threads. A list sweeps.", "N")] = None
    arrivals: Annotated[Arrivals | None, load("poisson (the default) or constant.", "KIND")] = None
    duration: Annotated[
        str | None, load("The length of each run, such as 10s.", "TIME", "--duration", "-d")
    ] = None
    iters: Annotated[int | None, load("Or its number of calls.", "N", "--iters", "-n", min=1)] = (
        None
    )
    warmup: Annotated[int | None, load("Unmeasured calls by each caller.", "N", min=0)] = None
    latency_limit: Annotated[str | None, load("Slower calls are not goodput.", "TIME")] = None
    max_queue_time: Annotated[str | None, load("A longer wait is overload.", "TIME")] = None
    count_errors: Annotated[
        bool, load("Count failed calls, and go on.", None, "--count-errors")
    ] = False
    seed: Annotated[int | None, load("Fixes inputs and arrivals.", "N", min=0)] = None

    json: Annotated[bool, output("Print only the result, as JSON.", None, "--json")] = False
    save: Annotated[Path | None, output("Write the result there, as JSON.", "FILE")] = None
    log: Annotated[Path | None, output("Append the events, for asyncmon report.", "FILE")] = None
    interval: Annotated[str | None, output("Between progress events.", "TIME")] = None
    traceback: Annotated[bool, output("Show an error's traceback.", None, "--traceback")] = False

    def engine_options(self, usual_seconds: float | None) -> dict[str, Any]:
        """Keywords for `asyncmon.bench`. Runs last `usual_seconds` unless a length is given."""
        if self.iters and self.duration:
            raise CommandError("--iters and --duration both say how long to run; give only one")
        if self.arrivals and not self.rate and usual_seconds:
            raise CommandError("--arrivals says how calls arrive at a rate; add --rate")
        options: dict[str, Any] = {
            "callers": self.callers and self.callers.value,
            "arrivals": self.arrivals and self.arrivals.value,
            "duration": None if self.iters else usual_seconds,
            "num_iters": self.iters,
            "num_warmup_iters": self.warmup,
            "on_error": "count" if self.count_errors else None,
            "seed": self.seed,
        }
        for name in ("duration", "latency_limit", "max_queue_time", "interval"):
            if (text := getattr(self, name)) is not None:
                options[name] = _values.seconds(_flag(name), text)
        for name, keyword, kind in _SWEEPABLE:
            if (text := getattr(self, name)) is not None:
                options[keyword] = _values.numbers(_flag(name), text, kind)
        return {name: value for name, value in options.items() if value is not None}

    def swept(self) -> list[str]:
        return [_flag(name) for name, _, _ in _SWEEPABLE if "," in (getattr(self, name) or "")]

    def given(self) -> list[str]:
        """The flags that were used, among those that only matter to a run."""
        usual = vars(RunOptions(json=self.json, save=self.save, traceback=self.traceback))
        return [_flag(name) for name, value in vars(self).items() if value != usual[name]]


_SWEEPABLE = (
    ("concurrency", "num_calling_threads", int),
    ("rate", "rate", float),
    ("intra_op_threads", "intra_op_threads", int),
)


def _flag(name: str) -> str:
    return "--input" if name == "shapes" else "--" + name.replace("_", "-")


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `RunOptions` in place of the command's parameter `run`."""
    shared = inspect.signature(RunOptions).parameters
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        parameters += shared.values() if parameter.name == "run" else [parameter]

    @functools.wraps(command)
    def spliced(**given: Any) -> None:
        run = RunOptions(**{name: given.pop(name) for name in shared})
        command(run=run, **given)

    spliced.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spliced.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spliced
