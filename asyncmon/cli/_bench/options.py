"""The options that `bench` and `compare` share."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option

from asyncmon.cli import _values
from asyncmon.cli._bench import loads
from asyncmon.cli._errors import CommandError


class Callers(enum.StrEnum):
    thread = "thread"
    task = "task"
    process = "process"


class Order(enum.StrEnum):
    random = "random"
    sequential = "sequential"


class _Sweepable(NamedTuple):
    """An option that takes a list of values."""

    keyword: str
    """What the engine calls it."""
    kind: type[float]


_SWEEPABLE = {
    "concurrency": _Sweepable("num_calling_threads", int),
    "rate": _Sweepable("rate", float),
    "intra_op_threads": _Sweepable("intra_op_threads", int),
    "batch_size": _Sweepable("batch_size", int),
}
_TIMES = ("duration", "latency_limit", "max_queue_time", "interval", "timeout")
_NEED_NO_RUN = ("json", "save", "html", "traceback")


def _panel(title: str) -> Callable[..., Any]:
    """A maker of options that the help lists under this title."""

    def option(help: str, metavar: str | None, *names: str, **more: Any) -> Any:
        return Option(*names, help=help, metavar=metavar, rich_help_panel=title, **more)

    return option


subject = _panel("Model and inputs")
server = _panel("Servers")
load = _panel("Load")
question = _panel("Questions")
output = _panel("Output")


@dataclasses.dataclass(frozen=True)
class RunOptions:
    """The options as they were typed. None leaves the choice to the benchmark engine."""

    shapes: Annotated[
        list[str] | None,
        subject("A random tensor for the next argument, such as 8x64.", "SHAPE", "--input", "-i"),
    ] = None
    input_file: Annotated[
        Path | None, subject("Tensors: torch.save, .npy, .npz or .safetensors.", "FILE")
    ] = None
    input_factory: Annotated[
        str | None, subject("A function that makes the inputs: file.py:name.", "REF")
    ] = None
    order: Annotated[Order | None, subject("Of the inputs: random or sequential.", "KIND")] = None
    batch_size: Annotated[str | None, subject("Rows in each input. A list sweeps.", "N")] = None
    check: Annotated[str | None, subject("A function that checks each result.", "REF")] = None
    tokens: Annotated[str | None, subject("One that counts a chunk's tokens.", "REF")] = None
    device: Annotated[str | None, subject("Move the model and its inputs there.", "NAME")] = None
    grad: Annotated[bool, subject("Leave gradients on.", None, "--grad")] = False

    openai: Annotated[
        bool, server("Stream from an OpenAI-compatible server.", None, "--openai")
    ] = False
    model: Annotated[str | None, server("The LLM's name on that server.", "NAME")] = None
    input_len: Annotated[int | None, server("Tokens in each random prompt (1024).", "N", min=1)] = (
        None
    )
    output_len: Annotated[int | None, server("Tokens in each answer (128).", "N", min=1)] = None
    prefix_len: Annotated[
        int | None, server("More tokens, which all prompts share.", "N", min=0)
    ] = None
    prompts: Annotated[Path | None, server("Your own: text, CSV, JSON or ShareGPT.", "FILE")] = None
    max_tokens: Annotated[int | None, server("The longest answer.", "N", min=1)] = None
    prefix_cache: Annotated[
        bool, server("Let the server's cache serve a repeated prompt.", None, "--prefix-cache")
    ] = False
    header: Annotated[
        list[str] | None, server("Such as 'X-Api-Key: abc'.", "TEXT", "--header", "-H")
    ] = None
    method: Annotated[str | None, server("GET, or POST if there is a body.", "NAME")] = None
    body: Annotated[
        str | None, server("The body, or @FILE. With --openai, more JSON fields.", "TEXT")
    ] = None

    callers: Annotated[
        Callers | None, load("thread, task (the default if async) or process.", "KIND")
    ] = None
    concurrency: Annotated[
        str | None,
        load("How many callers, or auto. A list sweeps: 1,2,4.", "N", "--concurrency", "-c"),
    ] = None
    rate: Annotated[str | None, load("Arrivals a second. A list sweeps.", "R", "--rate", "-r")] = (
        None
    )
    intra_op_threads: Annotated[str | None, load("torch's threads. A list sweeps.", "N")] = None
    arrivals: Annotated[
        str | None, load("poisson (the default), constant, or a file of times.", "KIND")
    ] = None
    ramp: Annotated[str | None, load("A rate that rises, such as 10:200.", "FROM:TO")] = None
    bursts: Annotated[str | None, load("So many at once, so often: 20:500ms.", "N:TIME")] = None
    duration: Annotated[
        str | None, load("The length of each run, such as 10s.", "TIME", "--duration", "-d")
    ] = None
    iters: Annotated[int | None, load("Or its number of calls.", "N", "--iters", "-n", min=1)] = (
        None
    )
    warmup: Annotated[int | None, load("Unmeasured calls by each caller.", "N", min=0)] = None
    latency_limit: Annotated[str | None, load("Slower calls are not goodput.", "TIME")] = None
    objective: Annotated[
        list[str] | None, load("The same for ttft, tpot or latency: ttft=200ms.", "NAME=TIME")
    ] = None
    timeout: Annotated[str | None, load("A longer call is an error.", "TIME")] = None
    max_queue_time: Annotated[str | None, load("A longer wait is overload.", "TIME")] = None
    count_errors: Annotated[
        bool, load("Count failed calls, and go on.", None, "--count-errors")
    ] = False
    seed: Annotated[int | None, load("Fixes inputs and arrivals.", "N", min=0)] = None

    json: Annotated[bool, output("Print only the result, as JSON.", None, "--json")] = False
    save: Annotated[Path | None, output("Write the result there, as JSON.", "FILE")] = None
    html: Annotated[Path | None, output("Draw the result in one HTML file.", "FILE")] = None
    log: Annotated[Path | None, output("Append the events, for asyncmon report.", "FILE")] = None
    interval: Annotated[str | None, output("Between progress events.", "TIME")] = None
    traceback: Annotated[bool, output("Show an error's traceback.", None, "--traceback")] = False

    def engine_options(
        self, usual_seconds: float | None, *, server: bool, repeated: bool
    ) -> dict[str, Any]:
        """Keywords for `asyncmon.bench`. Runs last `usual_seconds` unless a length is given.

        That is None for a search, which chooses its own lengths and rates.
        """
        if self.iters and self.duration:
            raise CommandError("--iters and --duration both say how long to run; give only one")
        searching = usual_seconds is None
        options = self._typed_options()
        if not (self.iters or searching):
            options.setdefault("duration", usual_seconds)
        if self.openai:
            # An LLM's calls take seconds.
            options.setdefault("num_warmup_iters", 1)
        if self.prompts and not repeated:
            # In order, short repeats would all measure just the first few prompts.
            options.setdefault("order", "sequential")
        if self.count_errors or server:
            options["on_error"] = "count"
        arrivals = self._arrival_options(options.get("duration"), searching=searching)
        options |= arrivals
        scheduled = self.rate or arrivals or searching
        if self.concurrency == "auto" and not scheduled:
            raise CommandError("--concurrency auto adds callers as calls arrive; add --rate")
        if self.concurrency == "auto" or (server and scheduled and not self.concurrency):
            options["num_calling_threads"] = None
        return options

    def _typed_options(self) -> dict[str, Any]:
        """The keywords that a flag gives directly."""
        plain = {"num_iters": self.iters, "num_warmup_iters": self.warmup, "seed": self.seed}
        options: dict[str, Any] = {
            keyword: value for keyword, value in plain.items() if value is not None
        }
        if self.callers:
            options["callers"] = self.callers.value
        if self.order:
            options["order"] = self.order.value
        if self.objective:
            options["objectives"] = loads.objectives(self.objective)
        for name in _TIMES:
            text = getattr(self, name)
            if text is not None:
                options[name] = _values.seconds(_flag(name), text)
        for name, (keyword, kind) in _SWEEPABLE.items():
            text = getattr(self, name)
            is_auto = name == "concurrency" and text == "auto"
            if text is not None and not is_auto:
                options[keyword] = _values.numbers(_flag(name), text, kind)
        return options

    def _arrival_options(self, duration: float | None, *, searching: bool) -> dict[str, Any]:
        if self.arrivals in ("poisson", "constant"):
            self.refuse(("ramp", "bursts"), "and --arrivals both say when calls come; give one")
            if not (self.rate or searching):
                raise CommandError("--arrivals says how calls arrive at a rate; add --rate")
            return {"arrivals": self.arrivals}
        names = ("arrivals", "ramp", "bursts", "rate")
        flags = [_flag(name) for name in names if getattr(self, name)]
        if searching:
            flags.append("--capacity")
        if len(flags) > 1:
            raise CommandError(f"{flags[0]} and {flags[1]} both say when calls come; give one")
        if self.arrivals:
            times = loads.replayed_times(Path(self.arrivals))
            if self.duration:
                return {"arrivals": times}
            return {"arrivals": times, "duration": None}  # The usual length would cut them off.
        if not (self.ramp or self.bursts):
            return {}
        if duration is None:
            raise CommandError(f"{flags[0]} lasts for --duration; drop --iters")
        if self.ramp:
            return {"arrivals": loads.ramp_times(self.ramp, duration, self.seed or 0)}
        return {"arrivals": loads.burst_times(self.bursts or "", duration)}

    def refuse(self, names: Sequence[str], why: str) -> None:
        """Raise if one of these options was given. `why` follows its flag in the message."""
        for flag in map(_flag, names):
            if flag in self.given():
                raise CommandError(f"{flag} {why}")

    def swept(self) -> list[str]:
        """The flags that were given a list."""
        return [_flag(name) for name in _SWEEPABLE if "," in (getattr(self, name) or "")]

    def given(self) -> list[str]:
        """The flags that were used, among those that only matter to a run."""
        flags = []
        for field in dataclasses.fields(self):
            if field.name not in _NEED_NO_RUN and getattr(self, field.name) != field.default:
                flags.append(_flag(field.name))
        return flags


def _flag(name: str) -> str:
    if name == "shapes":
        return "--input"
    return "--" + name.replace("_", "-")


def with_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of `RunOptions` in place of the command's parameter `run`."""
    shared = inspect.signature(RunOptions).parameters
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "run":
            parameters += shared.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def spliced(**given: Any) -> None:
        run = RunOptions(**{name: given.pop(name) for name in shared})
        command(run=run, **given)

    spliced.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spliced.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spliced
