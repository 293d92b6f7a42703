"""How much of a run's report each place shows. The page shows all of it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from asyncmon._events.names import OWN_PREFIX
from asyncmon._summary.summary import QUANTILES
from asyncmon._text.sections import Paragraph, Section, Sentence, TextTable
from asyncmon._text.values import counted
from asyncmon.runs._report import lines, sections
from asyncmon.runs._report.rows import Plain

_MOST_OF_A_CODE = 3
_MOST_PRINTED_ROWS = 20
_MOST_PRINTED_FINDINGS = 8
_MOST_PRINTED_LINES = 4
_UNPRINTED_COLUMNS = (*QUANTILES, "total", "slowest", "trend")


def whole(reports: Sequence[Plain]) -> list[Section]:
    return [section for build in sections.SECTIONS for section in build(reports)]


def on_a_terminal(parts: Iterable[Section], most: int | None = None) -> list[Section]:
    """For `asyncmon report`. `most` limits the findings and each table's rows further."""
    shown: list[Section] = []
    for part in parts:
        if isinstance(part, TextTable):
            shown.append(part.shortened(most))
        else:
            shown.append(_with_fewer_findings(part, most, remark="; --json has all"))
    return shown


def summary(report: Plain) -> list[Section]:
    """For the end of `asyncmon run`."""
    shown: list[Section] = []
    for part in sections.opening([report]):
        if isinstance(part, TextTable):
            shown.append(part.shortened())
        else:
            shown.append(_with_fewer_findings(part, _MOST_PRINTED_FINDINGS))
    for table in sections.slow_requests([report]):
        shown.append(table.shortened(_MOST_PRINTED_ROWS))
    shown.append(lines.table(report, "Lines", _MOST_PRINTED_LINES))
    for table in sections.timers([report]):
        shown.append(table.shortened(_MOST_PRINTED_ROWS))
    return shown


def printed(report: Plain) -> list[Section]:
    """For `print(run)` and a notebook: the summary, and the main figures of the other series."""
    others = {key: list(filter(_is_printed, report[key])) for key in ("stats", "fields")}
    others["settings"] = []  # it has no table of them, so they stay among the fields
    shown = summary(report)
    for build in (sections.stats, sections.resources, sections.fields):
        for table in build([report | others]):
            shown.append(table.shortened(_MOST_PRINTED_ROWS).without(_UNPRINTED_COLUMNS))
    return shown


def _is_printed(row: Plain) -> bool:
    return row["kind"] != "timer" and not row["name"].startswith(OWN_PREFIX)


def _with_fewer_findings(paragraph: Paragraph, most: int | None, remark: str = "") -> Paragraph:
    """Keep the first few of each code, up to `most` in all, and count the rest."""
    kept: list[Sentence] = []
    seen: Counter[str | None] = Counter()
    hidden = 0
    for sentence in paragraph.sentences:
        if sentence.kind == "finding":
            seen[sentence.lead] += 1
            if seen[sentence.lead] > _MOST_OF_A_CODE or len(kept) == most:
                hidden += 1
                continue
        kept.append(sentence)
    if hidden:
        kept.append(Sentence(f"And {counted(hidden, 'more finding')}{remark}.", tone="faint"))
    return Paragraph(kept)
