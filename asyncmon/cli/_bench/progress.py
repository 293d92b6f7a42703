"""A progress bar that knows nothing but the benchmark's events."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import Progress

from asyncmon import Bus, Event
from asyncmon._events.names import BENCH_LATENCY, BENCH_START
from asyncmon._text.tables import counted, number, setting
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
        self._done, self._runs, self._errors = 0, 1, 0

    def __call__(self, event: Event) -> None:
        shown = self._start(event.data) if event.name == BENCH_START else self._go(event.data)
        self._bar.update(self._task, **shown, refresh=True)

    def _start(self, data: dict[str, Any]) -> dict[str, Any]:
        count = data.get("run_count")  # unknown in a search, where the bar is for one run
        self._done, self._runs = (data["run_index"], count) if count else (0, 1)
        self._errors, title = 0, "Measuring"
        if "parameter" in data:
            place = f"{data['run_index'] + 1}" + (f"/{count}" if count else "")
            title = f"Run {place} {setting(data['parameter'], data['value'])}"
        return {"description": title, "completed": self._done / self._runs, "detail": "starting"}

    def _go(self, data: dict[str, Any]) -> dict[str, Any]:
        detail = f"{number(data['rate'])}/s, p99 {number(data['p99'], 's')}"
        if data["ttft_p50"] is not None:
            detail += (
                f", ttft {number(data['ttft_p50'], 's')}, tpot {number(data['tpot_p50'], 's')}"
            )
        if data["tokens_per_second"]:
            detail += f", {number(data['tokens_per_second'])} tokens/s"
        self._errors += data["errors"]
        if self._errors:
            detail += f", {counted(self._errors, 'error')}"
        return {"completed": (self._done + data["progress"]) / self._runs, "detail": detail}
