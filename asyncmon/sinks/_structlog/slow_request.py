"""A slow request, for people who read a console."""

from typing import Any

from asyncmon._text.values import duration, file_and_line

_DETAILS = ("lines", "timers", "looks", "slow_after")


def headings_of(data: dict[str, Any]) -> list[str]:
    """The fields that stay on the entry's own line."""
    return [key for key, value in data.items() if key not in _DETAILS and value]


def explained(data: dict[str, Any]) -> str:
    """Its lines, and then its timers. Empty if the program has logged this event in its own way."""
    try:
        rows = [(line["seconds"], _described(line)) for line in data["lines"]]
        rows = rows or [(data["duration"], "not seen")]
        rows += [(timer["total"], _named(timer)) for timer in data["timers"][1:]]
        return "\n".join(f"{duration(seconds):>10}  {text}" for seconds, text in rows)
    except (LookupError, TypeError, ValueError):
        return ""


def _described(line: dict[str, Any]) -> str:
    text = f"{line['state']} at {file_and_line(line['file'], line['line'])} in {line['function']}"
    return f"{text} ({line['callee']})" if line["callee"] else text


def _named(timer: dict[str, Any]) -> str:
    text = f"timer {' > '.join(timer['path'][1:])}"
    return text if timer["count"] == 1 else f"{text}, {timer['count']:,} times"
