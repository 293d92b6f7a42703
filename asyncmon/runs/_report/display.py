"""A run as plain text and as HTML for a notebook, with no extra installed."""

import html
import json
from collections.abc import Sequence
from typing import Any

from asyncmon._text.values import columns, counted, duration, format_value
from asyncmon.runs._diagnose.breakdown import Timing
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._read.series import PASS

Table = list[list[str]]

_MOST_ROWS = 20
_MOST_FINDINGS = 8


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys join with a dot."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def setting(value: Any) -> str:
    return format_value(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def finding_lines(findings: Sequence[Finding]) -> list[str]:
    lines = [str(each) for each in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        lines.append(f"And {counted(len(findings) - _MOST_FINDINGS, 'more finding')}.")
    return lines or ["No findings."]


def timing_table(timings: Sequence[Timing]) -> Table:
    return [["Time", "count", "total", "share", "self", "at once"]] + [
        [
            "  " * (len(each.path) - 1) + format_value(each.path[-1]),
            f"{each.count:,}",
            duration(each.total),
            f"{each.share:.0%}",
            duration(each.self_time),
            f"{each.concurrency:.1f}",
        ]
        for each in timings
    ]


def stat_table(rows: Sequence[dict[str, Any]]) -> Table:
    figures = ("mean", "min", "max", "last")
    return [["Stats", "count", *figures, "rate"]] + [
        [
            format_value(_stat_title(row)),
            "-" if row["kind"] == "gauge" else f"{row['count']:,}",
            *(format_value(row[name], row["unit"]) for name in figures),
            f"{format_value(row['rate'], row['unit'])}/s" if "rate_trend" in row else "-",
        ]
        for row in rows
        if row["kind"] != "timer" and not row["name"].startswith("asyncmon.")
    ]


def _stat_title(row: dict[str, Any]) -> str:
    if PASS in row["labels"]:
        return f"{row['name']} {{{PASS}={row['labels'][PASS]}}}"
    return str(row["name"])


def as_text(headline: str, sentences: Sequence[str], tables: Sequence[Table]) -> str:
    parts = ["\n".join(map(format_value, [headline, *sentences]))]
    parts += ["\n".join(columns(_shortened(table))) for table in tables if len(table) > 1]
    return "\n\n".join(parts)


def as_html(headline: str, sentences: Sequence[str], tables: Sequence[Table]) -> str:
    def text(words: str) -> str:
        return html.escape(format_value(words))

    def row(tag: str, cells: Sequence[str]) -> str:
        first = f'<{tag} style="text-align:left;white-space:pre">{text(cells[0])}</{tag}>'
        return f"<tr>{first}{''.join(f'<{tag}>{text(each)}</{tag}>' for each in cells[1:])}</tr>"

    parts = [f"<p><b>{text(headline)}</b></p>", *(f"<p>{text(each)}</p>" for each in sentences)]
    for heading, *rows in (_shortened(table) for table in tables if len(table) > 1):
        body = "".join(row("td", cells) for cells in rows)
        parts.append(f"<table><thead>{row('th', heading)}</thead><tbody>{body}</tbody></table>")
    # The classes keep a notebook from reading `$` in a name as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _shortened(table: Table) -> Table:
    heading, *rows = table
    if len(rows) <= _MOST_ROWS:
        return table
    return [[f"{heading[0]} ({_MOST_ROWS} of {len(rows):,})", *heading[1:]], *rows[:_MOST_ROWS]]
