"""Runs that explain themselves: load one, ask what is wrong with it, and compare two."""

from asyncmon._text.values import format_value
from asyncmon.runs._compare import compare
from asyncmon.runs._comparison import Comparison
from asyncmon.runs._diagnose.breakdown import Timing
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._lines.hotspots import Hotspot
from asyncmon.runs._reader import RunReader, load
from asyncmon.runs._run import Run

__all__ = [
    "Comparison",
    "Finding",
    "Hotspot",
    "Run",
    "RunReader",
    "Timing",
    "compare",
    "format_value",
    "load",
]
