"""A progress bar that knows nothing but the benchmark's events."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import Progress

from asyncmon import Bus, Event
from asyncmon._events.names import BENCH_LATENCY, BENCH_START
from asyncmon._text.values import counted, format_value, setting
from asyncmon.cli._render.terminal import progress_bar


@contextmanager
def showing_progress(bus: Bus) -> Iterator[None]:
    with progress_bar() as bar:
        if bar.disable:
            yield
            return
        with bus.register_event_handler(_BarUpdater(bar), match=[BENCH_START, BENCH_LATENCY]):
            yield


class _BarUpdater:
    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=1, detail="")
        self._runs = 1  # how many the bar stands for
        self._done = 0  # of those
        self._errors = 0  # in the current run

    def __call__(self, event: Event) -> None:
        if event.name == BENCH_START:
            self._show_start(event.data)
        else:
            self._show_interval(event.data)

    def _show_start(self, data: dict[str, Any]) -> None:
        count = data.get("run_count")  # unknown in a search, where the bar is for one run
        self._runs = count or 1
        self._done = data["run_index"] if count else 0
        self._errors = 0
        title = "Measuring"
        if "parameter" in data:
            place = str(data["run_index"] + 1)
            if count:
                place += f"/{count}"
            title = f"Run {place} {setting(data['parameter'], data['value'])}"
        completed = self._done / self._runs
        self._bar.update(
            self._task, description=title, completed=completed, detail="starting", refresh=True
        )

    def _show_interval(self, data: dict[str, Any]) -> None:
        self._errors += data["errors"]
        details = [f"{format_value(data['rate'])}/s"]
        details.append(f"p99 {format_value(data['p99'], 's')}")
        if data["ttft_p50"] is not None:
            details.append(f"ttft {format_value(data['ttft_p50'], 's')}")
            details.append(f"tpot {format_value(data['tpot_p50'], 's')}")
        if data["tokens_per_second"]:
            details.append(f"{format_value(data['tokens_per_second'])} tokens/s")
        if self._errors:
            details.append(counted(self._errors, "error"))
        completed = (self._done + data["progress"]) / self._runs
        self._bar.update(self._task, completed=completed, detail=", ".join(details), refresh=True)
