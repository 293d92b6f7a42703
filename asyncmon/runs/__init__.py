"""Runs that explain themselves: load one, ask what is wrong with it, and compare two."""

from asyncmon.runs._breakdown import Timing
from asyncmon.runs._compare import Comparison, compare
from asyncmon.runs._finding import Finding
from asyncmon.runs._reader import RunReader, load
from asyncmon.runs._run import Run
from asyncmon.runs._text import format_value

__all__ = [
    "Comparison",
    "Finding",
    "Run",
    "RunReader",
    "Timing",
    "compare",
    "format_value",
    "load",
]
