"""The options that say when calls arrive and what they must meet, as people type them."""

import re
from collections.abc import Sequence
from pathlib import Path

from asyncmon.bench import bursts, ramp
from asyncmon.cli import _values
from asyncmon.cli._errors import CommandError

_NUMBER = r"\d+(?:\.\d+)?"


def time_with_unit(option: str, text: str) -> float:
    """A limit, in seconds. A bare 200 that was meant as milliseconds would let every call pass."""
    if text.strip()[-1:].isdigit():
        raise CommandError(f"{option} {text.strip()!r} needs a unit; write 50ms or 2s")
    return _values.seconds(option, text)


def objectives(texts: Sequence[str]) -> dict[str, float]:
    found = {}
    for text in ",".join(texts).split(","):
        parts = re.fullmatch(r"\s*(ttft|tpot|latency)\s*(?:<=|[=:<])(.+)", text.lower())
        if not parts:
            raise CommandError(
                f"--objective {text!r} is none; write ttft=200ms, tpot=20ms or latency=5s"
            )
        name, limit = parts.groups()
        found[name] = time_with_unit(f"--objective {name}", limit)
    return found


def ramp_times(text: str, duration: float, seed: int) -> list[float]:
    rates = re.fullmatch(rf"({_NUMBER}):({_NUMBER})", text.strip())
    if not rates:
        raise CommandError(f"--ramp {text!r} is no pair of rates; write 10:200")
    start, end = rates.groups()
    try:
        return ramp(float(start), float(end), duration, seed=seed)
    except ValueError as error:
        raise CommandError(f"--ramp {text}: {error}") from None


def burst_times(text: str, duration: float) -> list[float]:
    parts = re.fullmatch(r"(\d{1,18}):(.+)", text.strip())
    if not parts:
        raise CommandError(f"--bursts {text!r} is no size and period; write 20:500ms")
    size, period = parts.groups()
    try:
        return bursts(int(size), _values.seconds("--bursts", period), duration)
    except ValueError as error:
        raise CommandError(f"--bursts {text}: {error}") from None


def replayed_times(path: Path) -> list[float]:
    """The times in a file that has one number of seconds on each line."""
    if not path.exists():
        raise CommandError(f"--arrivals {path}: give poisson, constant, or a file of times")
    times: list[float] = []
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        where = f"{path}, line {number}: {line[:40]!r}"
        try:
            time = float(line)
        except ValueError:
            raise CommandError(
                f"{where} is no time; put one number of seconds, such as 0.25, on each line of a "
                "UTF-8 file"
            ) from None
        if times and time < times[-1]:
            raise CommandError(f"{where} is before the one above; give times, not gaps, in order")
        times.append(time)
    return times
