"""The sections of a run's report, which the terminal and the page both draw.

To add one, write a function that takes the reports and yields a table or a paragraph, and put it
in `SECTIONS`, at the end of this file. There is a report for each run, as `Run.to_dict` gives it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from asyncmon._events.names import (
    BENCH_EVENTS,
    CHILD_CRASHED,
    LOSS_EVENTS,
    RUN_END,
    RUN_START,
    SLOW_REQUEST,
    TASK_FAILED,
    TRAINING_END,
    TRAINING_STALLED,
    WATCHDOG_EVENTS,
)
from asyncmon._summary.summary import QUANTILES
from asyncmon._text.sections import (
    Marked,
    Paragraph,
    Section,
    Sentence,
    TableCell,
    TextTable,
    Tone,
    as_warnings,
)
from asyncmon._text.values import (
    NOTHING,
    counted,
    duration,
    file_and_line,
    format_value,
    local_time,
    setting,
)
from asyncmon.runs._read.series import RESOURCES
from asyncmon.runs._report import lines, now, requests
from asyncmon.runs._report.rows import Plain
from asyncmon.runs._report.series_table import alarm, series_table
from asyncmon.runs._report.several import event_counts, gathered

Reports = Sequence[Plain]
Builder = Callable[[Reports], Iterable[Section]]

_TOLD_ELSEWHERE = {*BENCH_EVENTS, *WATCHDOG_EVENTS, *LOSS_EVENTS, RUN_START, RUN_END}
_TOLD_ELSEWHERE |= {TRAINING_END, TRAINING_STALLED, TASK_FAILED, CHILD_CRASHED, SLOW_REQUEST}
_DEADLY = ("crashed", "failed", "hang", "unfinished")  # these matter more than the bottleneck
_MOST_EVENTS = 10
_OVERLAP = 1.5


def opening(reports: Reports) -> Iterator[Section]:
    """For each run: how it ended or where it is, what limits it, its findings, and its gaps."""
    for report in reports:
        yield Paragraph(_ending(report))
        yield now.table(report, "Now")
        parts = [Paragraph(_bottleneck(report)), Paragraph(_findings(report))]
        has_died = any(finding["code"] in _DEADLY for finding in report["findings"])
        yield from reversed(parts) if has_died else parts
        yield Paragraph(as_warnings(report["warnings"]))


def _ending(report: Plain) -> list[Sentence]:
    if report["status"] == "unknown":  # a log without run events
        return [Sentence(_extent(report), "heading", lead=report["name"])]
    heading = Sentence(
        report["ending"],
        "heading",
        lead=report["name"],
        tone=_tone_of(report),
    )
    return [heading, Sentence(_extent(report))]


def _tone_of(report: Plain) -> Tone | None:
    if report["status"] == "running":
        return "bad" if any(one["code"] in _DEADLY for one in report["findings"]) else None
    return "good" if report["status"] == "ok" else "bad"


def _extent(report: Plain) -> str:
    facts = [counted(report["count"], "event")]
    if report["first_ns"] is not None:
        when = f"from {local_time(report['first_ns'])}"
        if span_ns := report["last_ns"] - report["first_ns"]:
            when += f" for {duration(span_ns / 1e9)}"
        facts.append(when)
    if report["first_step"] is not None:
        facts.append(f"steps {report['first_step']:,} to {report['last_step']:,}")
    ranks = {rank for row in report["stats"] for rank in row["ranks"]}
    if ranks:
        facts.append(counted(len(ranks), "rank"))
    if report["abandoned"]:
        facts.append(f"less {counted(report['abandoned'], 'replaced window')}")
    return ", ".join(facts)


def _bottleneck(report: Plain) -> list[Sentence]:
    if report["bottleneck"]:
        return [Sentence(report["bottleneck"]["message"], "bottleneck", "Bottleneck")]
    if report["findings"] or not _could_have_findings(report):
        return []
    reason = (
        "it was too short, imports aside"
        if report["sampled"]
        else "it was too short, or was not sampled"
    )
    if report["status"] == "running":
        reason = reason.replace("was", "is")
    return [Sentence(f"No line can be named as its bottleneck: {reason}.", tone="faint")]


def _could_have_findings(report: Plain) -> bool:
    return bool(report["status"] != "unknown" or report["breakdown"])


def _findings(report: Plain) -> list[Sentence]:
    findings = report["findings"]
    if _could_have_findings(report) and not findings:
        return [Sentence("No findings.", tone="good")]
    return [Sentence(finding["message"], "finding", finding["code"]) for finding in findings]


def slow_requests(reports: Reports) -> Iterator[TextTable]:
    for report in reports:
        title = f"Slow routes of {report['name']}" if len(reports) > 1 else "Slow routes"
        yield requests.table(report, title)


def hot_lines(reports: Reports) -> Iterator[TextTable]:
    for report in reports:
        yield lines.table(report, f"Lines of {report['name']}" if len(reports) > 1 else "Lines")


def timers(reports: Reports) -> Iterator[TextTable]:
    """For each run, its tree of timers."""
    for report in reports:
        title = f"Time in {report['name']}" if len(reports) > 1 else "Time"
        columns = ["total", "share", "self", "at once", "each", "count"]
        overlap = any((timing["share"] or 0) > _OVERLAP for timing in report["breakdown"])
        rows = [_timer_row(timing, overlap) for timing in report["breakdown"]]
        table = TextTable(title, columns, rows, spare=["count"])
        yield table.without(["share"] if overlap else ["each"])


def _timer_row(timing: Plain, overlap: bool) -> list[str]:
    """Where many blocks `overlap`, a share of the time is how many there are on average."""
    *parents, name = timing["path"]
    at_once = timing["share"] if overlap else timing["concurrency"]
    return [
        "  " * len(parents) + name,
        duration(timing["total"]),
        NOTHING if timing["share"] is None else f"{timing['share']:.0%}",
        duration(timing["self_time"]),
        NOTHING if at_once is None else f"{at_once:.1f}",
        duration(timing["total"] / timing["count"])
        if timing["total"] and timing["count"]
        else NOTHING,
        f"{timing['count']:,}",
    ]


def stats(reports: Reports) -> Iterator[TextTable]:
    yield series_table("Stats", stat_rows(reports))


def stat_rows(reports: Reports) -> list[Plain]:
    return [row for row in gathered(reports, "stats") if not row["name"].startswith(RESOURCES)]


def resources(reports: Reports) -> Iterator[TextTable]:
    yield series_table("Resources", resource_rows(reports))


def resource_rows(reports: Reports) -> list[Plain]:
    return [row for row in gathered(reports, "stats") if row["name"].startswith(RESOURCES)]


def fields(reports: Reports) -> Iterator[TextTable]:
    yield series_table("Fields", field_rows(reports))


def field_rows(reports: Reports) -> list[Plain]:
    """The numbers in ordinary events, without those that are shown as the config."""
    trimmed = []
    for report in reports:
        rows = [row for row in report["fields"] if row["name"] not in report["settings"]]
        trimmed.append(report | {"fields": rows})
    return gathered(trimmed, "fields")


def config(reports: Reports) -> Iterator[TextTable]:
    """One run's settings, or those in which several runs differ."""
    if len(reports) == 1:
        rows = [[key, value] for key, value in reports[0]["settings"].items()]
        yield TextTable("Config", ["value"], rows, words=["value"])
        return
    rows = []
    for key in dict.fromkeys(key for report in reports for key in report["settings"]):
        values = [report["settings"].get(key, NOTHING) for report in reports]
        if len(set(values)) > 1:
            rows.append([key, *values])
    names = [report["name"] for report in reports]
    yield TextTable("Config differences", names, rows, words=names)


def events(reports: Reports) -> Iterator[TextTable]:
    """How often each event occurs, without those that have a table of their own."""
    counts = event_counts(reports)
    names = sorted(counts.keys() - _TOLD_ELSEWHERE, key=lambda name: (-counts[name], name))
    rows = [[name, f"{counts[name]:,}"] for name in names]
    yield TextTable("Events", ["count"], rows, most_rows=_MOST_EVENTS)


def benchmarks(reports: Reports) -> Iterator[TextTable]:
    times = ["mean", *QUANTILES]
    rows = [
        [
            benchmark_title(run),
            f"{run['latency']['count']:,}",
            format_value(run["throughput"]),
            *(duration(run["latency"][name]) for name in times),
            _outcome(run),
            ", ".join(run["warnings"]),
        ]
        for run in gathered(reports, "benchmarks")
    ]
    yield TextTable(
        "Benchmarks",
        ["calls", "calls/s", *times, "outcome", "warnings"],
        rows,
        words=["outcome", "warnings"],
        spare=["p90", "mean", "warnings", "calls"],
        is_newest_last=True,
    )


def benchmark_title(run: Plain) -> str:
    if run["parameter"] is not None and run["value"] is not None:
        return f"{run['name']} {setting(run['parameter'], run['value'])}"
    load = {"callers": run["callers"], "rate": run["offered_rate"]}
    settings = [setting(name, value) for name, value in load.items() if value]
    return " ".join([run["name"], *settings])


def _outcome(run: Plain) -> TableCell:
    if run["status"] == "ok":
        return Marked("overloaded", "bad") if run["overloaded"] else "ok"
    if run["error"]:
        return Marked(f"{run['status']}: {run['error']}", "bad")
    return Marked(run["status"], "bad")


def stalls(reports: Reports) -> Iterator[TextTable]:
    rows = [_stall_row(stall) for stall in gathered(reports, "stalls")]
    yield TextTable("Stalls", ["count", "not ended", "longest", "at"], rows, words=["at"])


def _stall_row(stall: Plain) -> list[TableCell]:
    longest = duration(stall["longest"])
    if stall["unended"]:
        longest = f"over {longest}"
    place = NOTHING
    if stall["file"]:
        place = file_and_line(stall["file"], stall["line"])
    return [stall_title(stall), f"{stall['count']:,}", alarm(stall["unended"]), longest, place]


def stall_title(stall: Plain) -> str:
    name = "(event loop blocked)" if stall["timer"] is None else stall["timer"]
    return _with_run(name, stall)


def drops(reports: Reports) -> Iterator[TextTable]:
    rows = [
        [_with_run(drop["handler"], drop), alarm(drop["dropped"]), alarm(drop["failed"])]
        for drop in gathered(reports, "drops")
    ]
    yield TextTable("Drops", ["dropped", "failed"], rows)


def _with_run(title: str, row: Plain) -> str:
    return f"{title} in {row['run']}" if "run" in row else title


SECTIONS: list[Builder] = [
    opening,
    slow_requests,
    hot_lines,
    timers,
    stats,
    resources,
    fields,
    config,
    events,
    benchmarks,
    stalls,
    drops,
]
