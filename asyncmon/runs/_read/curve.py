"""A series' windows, pooled into a bounded number of bins along its steps or times."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from asyncmon._numpy import Floats
from asyncmon.runs._read.pile import Columns

Axis = Literal["step", "time", "line"]

MOST_BINS = 256

# The rows of a curve's table. Bins join by adding the first group, by the least of the second,
# and by the greatest of the third. SELF_TIME is SUM without the time of nested timers, SECONDS
# the windows' length, AT the place on the axis, and START and END are nanoseconds.
COUNT, NONFINITE, WEIGHT, SUM, SQUARES, SELF_TIME, SECONDS = range(7)
AT, MIN, START = range(7, 10)
MAX, END, STEP = range(10, 13)
ROWS = 13


class Curve:
    """A table with a column for each bin that is in use, in order. It never changes.

    A bin's `width` is a power of two and its edges are multiples of that, so the bins of any two
    curves nest, and the order in which windows come makes no difference.
    """

    def __init__(self, table: Floats, width: float = 1, most: int | None = None) -> None:
        """`table` may have a column for each window, in any order."""
        table = table[:, np.argsort(table[AT], kind="stable")]
        while True:
            keys = np.floor(table[AT] / width)
            firsts = np.flatnonzero(np.diff(keys, prepend=-np.inf))
            if most is None or len(firsts) <= most:
                break
            width *= 2
        if len(firsts) < len(keys):
            sums = np.add.reduceat(table[:AT], firsts, axis=1)
            minima = np.fmin.reduceat(table[AT:MAX], firsts, axis=1)
            maxima = np.fmax.reduceat(table[MAX:], firsts, axis=1)
            table = np.concatenate([sums, minima, maxima])
        self.table: Floats = table
        self.keys: Floats = keys[firsts]
        """Each bin's place on the axis, in widths."""
        self.width = width

    @staticmethod
    def join(curves: Iterable["Curve"], width: float = 1, most: int | None = None) -> "Curve":
        """The windows of them all, in bins of at least `width`."""
        curves = list(curves)
        tables = [np.empty((ROWS, 0)), *(curve.table for curve in curves)]
        widths = [width, *(curve.width for curve in curves)]
        return Curve(np.concatenate(tables, axis=1), max(widths), most)

    def on(self, keys: Floats) -> Floats:
        """Its table with a column for each of `keys`. One without windows holds 0 or NaN."""
        table = np.zeros((ROWS, len(keys)))
        table[AT:] = np.nan
        _, ours, theirs = np.intersect1d(self.keys, keys, assume_unique=True, return_indices=True)
        table[:, theirs] = self.table[:, ours]
        return table

    def means(self) -> Floats:
        table = self.table
        means: Floats = np.clip(table[SUM] / table[WEIGHT], table[MIN], table[MAX])
        return means


def table_of(columns: Columns, began_ns: int) -> Floats:
    """A curve's table with a column for each window. Its row `AT` is yet to be set."""
    ends = columns.end_ns
    # A first window may have opened long before its process's start event, as at the import.
    starts = np.where(ends > began_ns, np.maximum(columns.start_ns, began_ns), columns.start_ns)
    total = np.where(columns.samples > 0, columns.sum, 0)
    squares = columns.m2 + total * total / columns.weight
    table = np.zeros((ROWS, len(ends)))
    table[COUNT] = columns.samples
    table[NONFINITE] = columns.nonfinite
    table[WEIGHT] = columns.weight
    table[SUM] = total
    table[SQUARES] = np.where(columns.weight > 0, squares, 0)
    table[SELF_TIME] = total - columns.nested
    table[SECONDS] = np.maximum(ends - starts, 1) / 1e9
    table[MIN] = columns.min
    table[START] = starts
    table[MAX] = columns.max
    table[END] = ends
    table[STEP] = columns.step
    return table


def greatest(values: Floats | Sequence[float]) -> float:
    """NaN is left out, and is the result if there is nothing else."""
    return float(np.fmax.reduce(values, initial=np.nan))


def least(values: Floats | Sequence[float]) -> float:
    return float(np.fmin.reduce(values, initial=np.nan))
