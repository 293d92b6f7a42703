"""The sections of a comparison of two runs, from the data that `Comparison.to_dict` describes."""

from collections.abc import Iterator

from asyncmon._events.names import REQUEST_TIMER
from asyncmon._sites.places import Place
from asyncmon._text.sections import Paragraph, Section, Sentence, TextTable, as_warnings
from asyncmon._text.values import duration, format_value, signed_duration
from asyncmon.runs._report.config import config_text
from asyncmon.runs._report.rows import Plain

_MOST_FINDINGS = 5
_MOST_ROWS = 20
_MOST_LINES = 8
_LEAST_OF_CHANGE = 1 / 3
_RELATIONS = {
    "slower": "slower than",
    "faster": "faster than",
    "inconclusive": "not told apart from",
}
_MOVES = {"slower": "fell", "faster": "rose", "inconclusive": "went"}


def comparison_sections(comparison: Plain) -> list[Section]:
    sentences = [
        *_verdict(comparison),
        *_cause(comparison),
        *_line(comparison),
        *_new_findings(comparison),
        *as_warnings(comparison["warnings"]),
    ]
    return [
        Paragraph(sentences),
        _lines(comparison).shortened(_MOST_LINES),
        _timers(comparison).shortened(_MOST_ROWS),
        _config(comparison).shortened(_MOST_ROWS),
    ]


def _names(comparison: Plain) -> tuple[str, str]:
    old = comparison["old"]["name"]
    new = comparison["new"]["name"]
    return ("OLD", "NEW") if old == new else (old, new)


def _is_of_requests(comparison: Plain) -> bool:
    return bool(comparison["stat"] == REQUEST_TIMER)


def _verdict(comparison: Plain) -> Iterator[Sentence]:
    old, new = _names(comparison)
    verdict = f"{new} is {_RELATIONS[comparison['verdict']]} {old}"
    ratio, low, high = (f"{comparison[key] - 1:+.1%}" for key in ("ratio", "low", "high"))
    change = f"{ratio} (99% interval {low} to {high})"
    before, after = comparison["step_time"]
    step = f"step takes {duration(after)} against {duration(before)}"
    if not comparison["has_steps"]:
        what = "a request takes" if _is_of_requests(comparison) else "it took"
        yield Sentence(
            f"{verdict}: {what} {duration(after)} against {duration(before)}, {ratio}", "heading"
        )
        yield Sentence("Without steps there is no interval: this is one run of each.", tone="faint")
        return
    if not comparison["throughput"]:
        yield Sentence(f"{verdict}: a {step}, {change}", "heading")
        return
    [(counter, (was, now))] = comparison["throughput"].items()
    yield Sentence(
        f"{verdict}: throughput {_MOVES[comparison['verdict']]} from {format_value(was)} to "
        f"{format_value(now)} {counter} a second, so the time for the same work changed by "
        f"{change}",
        "heading",
    )
    yield Sentence(
        f"A {step}, and has {format_value(now * after)} {counter} against "
        f"{format_value(was * before)}."
    )


def _cause(comparison: Plain) -> Iterator[Sentence]:
    timer = comparison["cause"]
    if timer is None:
        return
    was, now = comparison["timers"][timer]
    before, after = comparison["step_time"]
    if timer == comparison["stat"]:
        timer += " itself"
    part = signed_duration(now - was)
    yield Sentence(f"{timer} accounts for {part} of the {signed_duration(after - before)}.")


def _line(comparison: Plain) -> Iterator[Sentence]:
    before, after = comparison["step_time"]
    if comparison["verdict"] == "inconclusive" or not comparison["lines"] or after == before:
        return
    line = max(comparison["lines"], key=lambda line: (line["new"] - line["old"]) / (after - before))
    change = line["new"] - line["old"]
    if change / (after - before) >= _LEAST_OF_CHANGE:
        whole = signed_duration(after - before)
        yield Sentence(
            f"{_place(line)} accounts for about {signed_duration(change)} of the {whole}."
        )


def _place(line: Plain) -> str:
    place = str(Place(line["file"], line["line"], line["function"]))
    if not line["new"]:
        return f"{place} (old run only)"
    has_moved = line["old_line"] not in (None, line["line"])
    return f"{place} (was line {line['old_line']})" if has_moved else place


def _lines(comparison: Plain) -> TextTable:
    rows = [_row(_place(line), line["old"], line["new"]) for line in comparison["lines"]]
    title = "Lines, a step" if comparison["has_steps"] else "Lines"
    if _is_of_requests(comparison):
        title = "Lines, a request"
    return TextTable(title, [*_names(comparison), "change"], rows)


def _row(name: str, was: float, now: float) -> list[str]:
    return [name, duration(was), duration(now), signed_duration(now - was)]


def _new_findings(comparison: Plain) -> list[Sentence]:
    _, name = _names(comparison)
    known = {(finding["code"], finding["stat"]) for finding in comparison["old"]["findings"]}
    sentences = [
        Sentence(f"Only in {name}, {finding['code']}: {finding['message']}")
        for finding in comparison["new"]["findings"]
        if (finding["code"], finding["stat"]) not in known
    ]
    return sentences[:_MOST_FINDINGS]


def _timers(comparison: Plain) -> TextTable:
    rows = [_row(name, was, now) for name, (was, now) in comparison["timers"].items()]
    title = "Self time a step" if comparison["has_steps"] else "Self time"
    if _is_of_requests(comparison):
        title = "Routes, in the average request"
    return TextTable(title, [*_names(comparison), "change"], rows)


def _config(comparison: Plain) -> TextTable:
    rows = [[key, *map(config_text, values)] for key, values in comparison["config"].items()]
    return TextTable("Config", _names(comparison), rows)
