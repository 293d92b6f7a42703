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
from asyncmon._text.html import for_a_notebook
from asyncmon._text.plain import as_text
from asyncmon._text.values import counted, listed
from asyncmon.runs._diagnose.bottleneck import bottleneck_of
from asyncmon.runs._diagnose.breakdown import Timing, breakdown
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.headline import headline
from asyncmon.runs._diagnose.rules import diagnose
from asyncmon.runs._lines.hotspots import Hotspot, hotspots_of, times_of
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.groups import once_each
from asyncmon.runs._read.reading import Reading
from asyncmon.runs._read.series import PASS, LoggedSeries
from asyncmon.runs._read.trail import MOST_PASSES
from asyncmon.runs._report import document, lines, notes, now, views
from asyncmon.runs._report.frame import frame_of, require_pandas
from asyncmon.runs._report.rows import summary_of

_MOST_NAMED_LOGS = 3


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
    """It is "running" while a process of the last attempt is. Then the worst over them: "failed",
    "unfinished" (one is gone without a word), "terminated", "cancelled" or "ok". It is "unknown"
    without run events."""
    logs: list[str]
    """The files that it was read from."""
    warnings: list[str]
    """Sentences on what its figures lack, such as lines that could not be read."""

    def __init__(self, contents: Contents, reading: Reading) -> None:
        self._contents = contents
        self._reading = reading  # so that `frame` can read the same logs again
        self._facts = RunFacts(contents)
        start: dict[str, Any] = {}
        if self._facts.last_training:
            start = self._facts.last_training[0].start or {}
        self.id = contents.run_id
        self.logs = contents.logs
        self.name = typed(start, "name", str) or _name_from(self.logs)
        self.config = typed(start, "config", dict) or {}
        self.attempts = max(contents.attempts, default=0)
        self.status = self._facts.status
        self.warnings = notes.warnings_of(contents)

    def summary(
        self, stat: str, *, labels: Mapping[str, object] | None = None, rank: int | None = None
    ) -> Summary:
        """All samples of a stat, over the labels and ranks that are not named.

        A number in an ordinary event is `<event>.<field>`. Raises `KeyError` for a name that the
        run lacks, or if none of its series has these labels and this rank.
        """
        named = self._series_named(stat)
        if rank is None:
            chosen = once_each(named)
        else:
            chosen = [series for series in named if series.rank == rank]
        wanted = set(label_key(labels))
        chosen = [series for series in chosen if wanted <= set(series.labels_and_pass)]
        if not chosen:
            ranks = sorted({series.rank for series in named if series.rank is not None})
            known = map(dict, dict.fromkeys(series.labels_and_pass for series in named))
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
        same = [contents for contents in reading.runs() if contents.run_id == self.id]
        return frame_of(once_each(same[0].stats()) if same else [])

    def breakdown(self) -> list[Timing]:
        """The timers as a tree: parents first, and among siblings the largest first."""
        with np.errstate(all="ignore"):
            return breakdown(self._contents.stats(), not self._contents.selection.is_narrow)

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """What is wrong with the run, worst first. A healthy run has none."""
        return diagnose(self._facts)

    @functools.cached_property
    def bottleneck(self) -> Finding | None:
        """What limits the run, healthy or not: its code is "computing", "waiting" or "queueing".

        It follows each wait to its cause, and leaves out imports and the warm-up. None if the run
        was too short to tell, or has no samples of stacks.
        """
        return bottleneck_of(self._facts)

    def hotspots(self, *, timer: str | None = None, rank: int | None = None) -> list[Hotspot]:
        """Where threads ran and waited, and where tasks awaited, by line. The largest is first.

        `timer` keeps the time whose innermost timer that is, and `rank` that of one rank and its
        children. A loop or a worker that has no work is left out.
        """
        ranks = self._facts.ranks
        chosen = [process for process, own in ranks.items() if rank in (None, own)]
        return hotspots_of(item for item in times_of(chosen) if timer in (None, item[0].timer))

    def to_dict(
        self, *, group_by: Iterable[str] | None = None, charts: bool = False
    ) -> dict[str, Any]:
        """The whole report as strict JSON data, as `asyncmon report --json` prints it.

        A stat has a row for each value of the labels in `group_by`, where "rank" and "pass" count
        as labels. None means all its labels. A few passes are always told apart. `charts` adds
        finer trends, and what else the page draws.
        """
        keys = None
        if group_by is not None:
            keys = [group_by] if isinstance(group_by, str) else list(group_by)
            if notes.most_passes(self._contents.stats()) <= MOST_PASSES:
                keys.append(PASS)
        with np.errstate(all="ignore"):
            tables = document.document(self._contents, keys, charts)
        timings = [vars(timing) | {"path": list(timing.path)} for timing in self.breakdown()]
        plain: dict[str, Any] = document.strict(
            {
                "format": "asyncmon.report",
                "version": 1,
                "name": self.name,
                "id": self.id,
                "status": self.status,
                "ending": self._ending(),
                "now": now.document(self._facts),
                "attempts": self.attempts,
                "abandoned": self._contents.abandoned(),
                "config": self.config,
                "settings": document.settings(self._contents, self.config),
                "findings": [vars(finding) for finding in self.findings],
                "bottleneck": self.bottleneck and vars(self.bottleneck),
                **lines.document(self._facts, charts),
                "breakdown": timings,
                **tables,
                "warnings": self.warnings,
            }
        )
        return plain

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {self.status}, {counted(len(self.findings), 'finding')}>"

    def __str__(self) -> str:
        return as_text(views.printed(self.to_dict(group_by=())))

    def _repr_html_(self) -> str:
        return for_a_notebook(views.printed(self.to_dict(group_by=())))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _series_named(self, stat: str) -> list[LoggedSeries]:
        """Those of a stat, or else of an event's field."""
        stats = self._contents.stats()
        fields = self._contents.fields()
        for kind in (stats, fields):
            if named := [series for series in kind if series.name == stat]:
                return named
        names = sorted({series.name for series in (*stats, *fields)})
        similar = difflib.get_close_matches(str(stat), names) or names
        raise KeyError(f"the run has no stat {brief(stat)}; it has {listed(similar) or 'none'}")

    def _ending(self) -> str:
        facts = self._facts
        ending = headline(facts.last_attempt, facts.hang is not None)
        shown = self._contents.selection.attempt
        if shown is not None:
            return f"{ending}, in attempt {shown:,} of {self.attempts:,}"
        if facts.last_training != facts.last_attempt and self.status == "ok":
            ending = f"{headline(facts.last_training)}, then evaluated"
        if self.attempts > 1:
            ending += f", after {self.attempts:,} attempts"
        return ending


def _name_from(logs: list[str]) -> str:
    if 0 < len(logs) <= _MOST_NAMED_LOGS:
        return ", ".join(PurePath(log).name for log in logs)
    return counted(len(logs), "log")
