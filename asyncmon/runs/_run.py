"""A run that has been read, and the questions that it answers."""

import dataclasses
import difflib
import functools
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from asyncmon._log.format import typed
from asyncmon._metrics.series.labels import label_key
from asyncmon._runtime.checks import brief
from asyncmon._summary.summary import Summary
from asyncmon._text.values import counted, listed
from asyncmon.runs._diagnose import endings as _endings
from asyncmon.runs._diagnose.breakdown import Timing, breakdown
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.rules import diagnose
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.reading import Reading
from asyncmon.runs._read.series import PASS, LoggedSeries, once_each
from asyncmon.runs._read.trail import MOST_PASSES
from asyncmon.runs._report import display as _display
from asyncmon.runs._report import document as _document
from asyncmon.runs._report import notes as _notes
from asyncmon.runs._report.frame import frame_of, require_pandas
from asyncmon.runs._report.rows import summary_of


class Run:
    """What the logs of one run hold. `load` makes it, and `print` shows the main points.

    A later attempt replaces what earlier ones did from its first step on, in every figure.
    """

    __module__ = "asyncmon.runs"

    name: str
    """From its start events. Without those, the name of its log."""
    id: str | None
    """The run's id; None without run events."""
    config: dict[str, Any]
    """That of the last attempt, unless that only evaluated an earlier one."""
    attempts: int
    """How many times it was started; 0 without run events."""
    status: str
    """The worst over the last attempt's processes: "failed", "unfinished" (one has no end event),
    "terminated", "cancelled" or "ok". It is "unknown" without run events."""
    logs: list[str]
    """The files that it was read from."""
    warnings: list[str]
    """Sentences on what its figures lack, such as lines that could not be read."""

    def __init__(self, contents: Contents, reading: Reading) -> None:
        self._contents, self._reading = contents, reading
        self._facts = RunFacts(contents)
        start = (self._facts.last_training[0].start if self._facts.last_training else None) or {}
        self.id, self.logs = contents.run_id, contents.logs
        files = [PurePath(each).name for each in self.logs]
        usual = counted(len(files), "log") if len(files) > 3 or not files else ", ".join(files)
        self.name = typed(start, "name", str) or usual
        self.config = typed(start, "config", dict) or {}
        self.attempts = max(contents.attempts, default=0)
        self.status = _endings.status_of(self._facts.last_attempt)
        self.warnings = _document.warnings(contents)

    def summary(
        self, stat: str, *, labels: Mapping[str, object] | None = None, rank: int | None = None
    ) -> Summary:
        """All samples of a stat, over the labels and ranks that are not named.

        A number in an ordinary event is `<event>.<field>`. Raises `KeyError` for a name that the
        run lacks, or if none of its series has these labels and this rank.
        """
        everything = self._contents.stats(), self._contents.fields()
        named = next(filter(None, ([s for s in kind if s.name == stat] for kind in everything)), [])
        if not named:
            names = sorted({each.name for kind in everything for each in kind})
            similar = difflib.get_close_matches(str(stat), names) or names
            raise KeyError(f"the run has no stat {brief(stat)}; it has {listed(similar) or 'none'}")
        wanted = set(label_key(labels))
        chosen = once_each(named) if rank is None else [s for s in named if s.rank == rank]
        if not (chosen := [each for each in chosen if wanted <= set(each.labels_and_pass)]):
            ranks = sorted({each.rank for each in named if each.rank is not None})
            known = map(dict, dict.fromkeys(each.labels_and_pass for each in named))
            raise KeyError(
                f"{stat!r} has no series with labels={dict(wanted)} and rank={brief(rank)}; its "
                f"labels are {listed(known)}, and its ranks {listed(ranks) or 'unknown'}"
            )
        return summary_of(chosen)

    def frame(self) -> Any:
        """A pandas DataFrame with a row for each window, in order of time. No sample is in two.

        The columns are `stat`, `step`, `time`, `rank`, `attempt`, one for each label, `count`,
        `nonfinite`, `weight`, `sum`, `mean`, `stddev`, `min`, `max`, `p50`, `p90`, `p99`, `last`,
        `seconds` (the window's length), `kind` and `unit`. A label with one of those names gets
        the prefix `label_`. It reads the logs again, and raises `ImportError` without pandas.
        """
        require_pandas()
        reading = self._reading
        selection = dataclasses.replace(reading.selection, keep_windows=True)
        while reading is self._reading or reading.is_stale():
            reading = reading.again(selection)
            try:
                for _ in reading.read(growing=False):
                    pass
            finally:
                reading.close()
            reading.check_not_empty()
        same = [each for each in reading.runs() if each.run_id == self.id]
        return frame_of(once_each(same[0].stats()) if same else [])

    def breakdown(self) -> list[Timing]:
        """The timers as a tree: parents first, and among siblings the largest first."""
        with np.errstate(all="ignore"):
            return breakdown(self._contents.stats())

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """What is wrong with the run, worst first. A healthy run has none."""
        return diagnose(self._facts)

    def to_dict(
        self, *, group_by: Iterable[str] | None = None, charts: bool = False
    ) -> dict[str, Any]:
        """The whole report as strict JSON data, as `asyncmon report --json` prints it.

        A stat has a row for each value of the labels in `group_by`, where "rank" and "pass" count
        as labels. None means all its labels. A few passes are always told apart. `charts` adds
        finer trends, and what else the page draws.
        """
        keys = [group_by] if isinstance(group_by, str) else group_by
        if keys is not None:
            keys = [*keys]
            if _notes.most_passes(self._contents.stats()) <= MOST_PASSES:
                keys.append(PASS)
        with np.errstate(all="ignore"):
            tables = _document.document(self._contents, keys, charts)
        plain: dict[str, Any] = _document.strict(
            {
                "format": "asyncmon.report",
                "version": 1,
                "name": self.name,
                "id": self.id,
                "status": self.status,
                "ending": self._ending(),
                "attempts": self.attempts,
                "abandoned": self._contents.abandoned(),
                "config": self.config,
                "settings": _document.settings(self._contents, self.config),
                "findings": [vars(each) for each in self.findings],
                "breakdown": [vars(each) | {"path": list(each.path)} for each in self.breakdown()],
                **tables,
                "warnings": self.warnings,
            }
        )
        return plain

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.status}, {counted(len(self.findings), 'finding')}>"

    def __str__(self) -> str:
        return _display.as_text(*self._shown())

    def _repr_html_(self) -> str:
        return _display.as_html(*self._shown())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _ending(self) -> str:
        if (shown := self._contents.selection.attempt) is not None:
            ending = _endings.ending(self._facts.last_attempt)
            return f"{ending}, in attempt {shown:,} of {self.attempts:,}"
        attempts = f", after {self.attempts:,} attempts" if self.attempts > 1 else ""
        if self._facts.last_training != self._facts.last_attempt and self.status == "ok":
            return f"{_endings.ending(self._facts.last_training)}, then evaluated{attempts}"
        return _endings.ending(self._facts.last_attempt) + attempts

    def _shown(self) -> tuple[str, list[str], list[_display.Table]]:
        sentences = _display.finding_lines(self.findings)
        sentences += [f"Warning: {each}" for each in self.warnings]
        rows = self.to_dict(group_by=())
        tables = [
            _display.timing_table(self.breakdown()),
            _display.stat_table(rows["stats"] + rows["fields"]),
        ]
        return f"{self.name}: {self._ending()}", sentences, tables


def stats_of(run: Run) -> list[LoggedSeries]:
    return run._contents.stats()  # noqa: SLF001 (this is the file of `Run`)


def status_of_training(run: Run) -> str:
    """Unlike `run.status`, it is not made good by a later evaluation."""
    return _endings.status_of(run._facts.last_training + run._facts.last_attempt)  # noqa: SLF001
