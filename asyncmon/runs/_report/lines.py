"""A run's samples of stacks in its report: the hot lines, and the stacks of a flame graph."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._sites.places import Place, site_of
from asyncmon._sites.stack import Stack
from asyncmon._text.sections import TextTable
from asyncmon._text.values import NOTHING, duration, file_and_line, printable
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._lines.hotspots import has_no_work, hotspots_of, times_of
from asyncmon.runs._read.groups import grouped
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.stacks import seconds_in
from asyncmon.runs._report.rows import Plain

_MOST_HOTSPOTS = 100
_MOST_DRAWN = 5000  # stacks
_SMALLEST = 0.02  # of the run's time, for a row of the table
_MOST_ROWS = 10  # of threads, and as many of tasks


def document(run: RunFacts, charts: bool) -> Plain:
    """The report's keys."""
    processes = run.contents.processes
    hotspots = hotspots_of(times_of(processes))
    sampled = _seconds_sampled(processes)
    plain: Plain = {"sampled": sampled, "hotspots": list(map(vars, hotspots[:_MOST_HOTSPOTS]))}
    if charts:
        plain["stacks"] = _drawn(list(_stack_rows(run)))
    return plain


def _seconds_sampled(processes: Iterable[Process]) -> float:
    """Those in which any was. Hosts' clocks may differ, so an attempt's longest host counts."""
    sampled = [process for process in processes if process.samples.periods]
    seconds = 0.0
    for attempt in grouped(sampled, lambda process: process.attempt).values():
        hosts = grouped(attempt, lambda process: str((process.start or {}).get("host")))
        seconds += max(map(_seconds_covered, hosts.values()))
    return seconds


def _seconds_covered(processes: Iterable[Process]) -> float:
    """Processes run side by side, or one after another."""
    owns = [process.samples.periods for process in processes]
    seconds = 0.0
    covered_until = -math.inf
    for start, length in sorted((own[0].start_ns / 1e9, seconds_in(own)) for own in owns):
        overlap = max(covered_until - start, 0)
        seconds += max(length - overlap, 0)
        covered_until = max(covered_until, start + length)
    return seconds


def _stack_rows(run: RunFacts) -> Iterator[Plain]:
    for process, rank in run.ranks.items():
        pid = (process.start or {}).get("pid")
        name = "main" if pid is None else f"pid {pid}"
        if process.is_helper:  # short-lived ones share a log, so its pid is just the last one's
            name = f"workers of pid {(process.start or {}).get('parent')}"
        for stack, seconds in times_of([process]):
            if not has_no_work(stack):
                row = {"state": stack.state, "timer": stack.timer, "rank": rank, "process": name}
                yield row | {"frames": _frame_names(stack), "seconds": seconds}


def collapsed(run: RunFacts, run_name: str | None = None) -> Iterator[str]:
    """Lines as flamegraph.pl and speedscope read them, with milliseconds for counts."""
    totals: dict[str, float] = defaultdict(float)
    for row in _stack_rows(run):
        rank = None if row["rank"] is None else f"rank {row['rank']}"
        roots = filter(None, [row["state"], run_name, rank, row["timer"]])
        names = [printable(name).replace(";", ",") for name in (*roots, *row["frames"])]
        totals[";".join(names)] += row["seconds"]
    for names_of_stack, seconds in sorted(totals.items()):
        if milliseconds := round(seconds * 1000):
            yield f"{names_of_stack} {milliseconds}\n"


def table(report: Plain, title: str, most_rows: int = _MOST_ROWS) -> TextTable:
    """The largest lines of threads, and then of tasks, whose seconds add up to far more."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    callees: dict[tuple[str, str], str | None] = {}  # the largest of each
    for hotspot in report["hotspots"]:
        if hotspot["callee"] != "import":
            place = str(Place(hotspot["file"], hotspot["line"], hotspot["function"]))
            seconds[place, hotspot["state"]] += hotspot["seconds"]
            callees.setdefault((place, hotspot["state"]), hotspot["callee"])
    sampled = report["sampled"]
    notable = [line for line in seconds if seconds[line] >= _SMALLEST * sampled > 0]
    notable.sort(key=lambda line: -seconds[line])
    threads = [(place, state) for place, state in notable if state != "awaiting"]
    tasks = [(place, state) for place, state in notable if state == "awaiting"]
    rows = []
    for place, state in threads[:most_rows] + tasks[:most_rows]:
        time = seconds[place, state]
        callee = callees[place, state] or NOTHING
        rows.append([place, callee, state, duration(time), f"{time / sampled:,.1f}"])
    columns = ["in", "state", "total", "at once"]
    return TextTable(title, columns, rows, words=["in", "state"], spare=["at once", "in"])


def _drawn(rows: list[Plain]) -> list[Plain]:
    """The largest. The time of the others stays, under one frame."""
    rows.sort(key=lambda row: -row["seconds"])
    rest: dict[str, float] = defaultdict(float)
    for row in rows[_MOST_DRAWN:]:
        rest[row["state"]] += row["seconds"]
    nobody = {"timer": None, "rank": None, "process": "others", "frames": ["(small stacks)"]}
    others = [nobody | {"state": state, "seconds": seconds} for state, seconds in rest.items()]
    return rows[:_MOST_DRAWN] + others


def _frame_names(stack: Stack) -> list[str]:
    names = list(map(_frame_name, stack.lines))
    site = site_of(stack)
    if site.callee and (
        not site.below or stack.end in ("compile", "earlier", "gil", "import", "turn")
    ):
        names.append(site.callee)
    return names or ["(small stacks)"]


def _frame_name(line: CodeLine) -> str:
    return f"{line.qualified_name} ({file_and_line(line.file, line.number)})"
