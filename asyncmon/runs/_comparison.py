"""The result of comparing two runs, and its forms as data, text and HTML."""

from dataclasses import asdict, dataclass, field
from typing import Any

from asyncmon._text.html import for_a_notebook
from asyncmon._text.plain import as_text
from asyncmon.runs._lines.changes import LineChange
from asyncmon.runs._report.comparison import comparison_sections
from asyncmon.runs._report.document import strict
from asyncmon.runs._run import Run


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two runs side by side. Times are seconds a step, after the warm-up.

    If neither has steps, a server's average request, or else the whole run, counts as one step, and
    there is no interval.
    """

    __module__ = "asyncmon.runs"

    old: Run
    new: Run
    stat: str | None
    """The timer of a step or a request, or None if steps are timed by the clock."""
    step_time: tuple[float, float]
    """The old and the new."""
    ratio: float
    """New over old: of a step's time or, with a `throughput`, of the time for the same work."""
    low: float
    high: float
    """`low` and `high` are the ratio's 99% confidence interval."""
    verdict: str
    """It is "slower" or "faster" if the interval leaves out 1, and else "inconclusive"."""
    timers: dict[str, tuple[float, float]]
    """Each timer's old and new self time, or each route's part. The greatest change comes first."""
    cause: str | None
    """The timer that accounts for most of the change, if one does."""
    config: dict[str, tuple[Any, Any]]
    """The settings that differ. Nested keys join with a dot, and a missing one is None."""
    warnings: list[str]
    throughput: dict[str, tuple[float, float]] = field(default_factory=dict)
    """If the runs' steps do different amounts of work: its counter's old and new rate."""
    lines: list[LineChange] = field(default_factory=list)
    """The lines that account for the change, the greatest first. Each has `file`, `line`,
    `function`, `old_line`, and its `old` and `new` seconds."""
    has_steps: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data, as `asyncmon compare --json` prints it."""
        plain: dict[str, Any] = strict(self._as_data())
        return plain

    def __repr__(self) -> str:
        return f"<Comparison {self.new.name!r} over {self.old.name!r}: {self.ratio:.3f}>"

    def __str__(self) -> str:
        return as_text(comparison_sections(self._as_data()))

    def _repr_html_(self) -> str:
        return for_a_notebook(comparison_sections(self._as_data()))

    def _as_data(self) -> dict[str, Any]:
        """What `to_dict` gives, but with NaN and the infinities as they are."""
        return {
            "format": "asyncmon.runs.comparison",
            "version": 1,
            **vars(self),
            "old": _run_data(self.old),
            "new": _run_data(self.new),
            "step_time": list(self.step_time),
            "timers": {name: list(pair) for name, pair in self.timers.items()},
            "throughput": {name: list(pair) for name, pair in self.throughput.items()},
            "lines": list(map(asdict, self.lines)),
            "config": {key: list(pair) for key, pair in self.config.items()},
        }


def _run_data(run: Run) -> dict[str, Any]:
    return {"name": run.name, "status": run.status, "findings": list(map(asdict, run.findings))}
