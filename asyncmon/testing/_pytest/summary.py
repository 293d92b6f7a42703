"""The guards' closing summary: each line that blocked or leaked, once for the whole suite."""

import json
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncmon._text.values import counted, cut_to, duration, printable
from asyncmon.testing._guards.faults import BLOCK, RUNNING_TASK, Fault
from asyncmon.testing._guards.places import short_place

_SHOWN = 10  # lines that block, and as many that leak
_WIDEST = 100  # characters of code, or of a test's id


class Verdict(NamedTuple):
    """What the guards saw of one test."""

    faults: list[Fault]
    saw_no_loop: bool  # though it had a limit
    was_excused: bool  # by `asyncmon_allow_blocking`
    unplaced: float = 0.0  # seconds, of the longest block of which we cannot know if it was allowed

    def attach_to(self, report: Any) -> None:
        """As ASCII text, since pytest-xdist sends only plain values, and no lone surrogate."""
        faults = [fault._replace(text="") for fault in self.faults]
        report.asyncmon_verdict = json.dumps(self._replace(faults=faults))

    @classmethod
    def of(cls, report: Any) -> "Verdict":
        faults, *others = json.loads(report.asyncmon_verdict)
        return cls([Fault(*fields) for fields in faults], *others)


_ByTest = dict[str, Fault]  # those of one kind at one line


def summarize(reports: list[Any], only_warns: bool, is_whole: bool) -> list[str]:
    """Its lines. Unless it `is_whole`, their number does not grow with the suite."""
    verdicts = {
        report.nodeid: Verdict.of(report)
        for report in reports
        if hasattr(report, "asyncmon_verdict")
    }
    blocks, leaks = _by_line(verdicts)
    shown = None if is_whole else _SHOWN
    lines = [_describe_totals(verdicts, blocks, leaks)]
    lines += _describe_unseen(verdicts, is_whole)
    lines += _list_unplaced(verdicts, shown)
    lines += _list_lines("Blocks", blocks, shown)
    lines += _list_lines("Leaks", leaks, shown)
    kinds = {fault.kind for verdict in verdicts.values() for fault in verdict.faults}
    if kinds:
        lines += ["", *_advise(only_warns, kinds)]
    return [printable(line) for line in lines]


def _by_line(verdicts: dict[str, Verdict]) -> tuple[list[_ByTest], list[_ByTest]]:
    """The blocks and the leaks, those of the most tests first."""
    groups: dict[tuple[str, int, str], _ByTest] = defaultdict(dict)
    for test in sorted(verdicts):
        for fault in verdicts[test].faults:
            groups[fault.file or "", fault.line or 0, fault.kind][test] = fault
    blocks = []
    leaks = []
    for (_, _, kind), group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        if kind == BLOCK:
            blocks.append(group)
        else:
            leaks.append(group)
    return blocks, leaks


def _describe_totals(
    verdicts: dict[str, Verdict], blocks: list[_ByTest], leaks: list[_ByTest]
) -> str:
    text = counted(len(verdicts), "guarded test")
    found = []
    for verb, groups in (("blocked a loop", blocks), ("leaked", leaks)):
        if groups:
            tests = set().union(*groups)
            found.append(f"{len(tests):,} {verb}")
    unplaced = sum(verdict.unplaced > 0 for verdict in verdicts.values())
    if unplaced:
        found.append(f"{unplaced:,} could not be judged")
    return f"{text}: {', '.join(found) or 'nothing was found'}."


def _describe_unseen(verdicts: dict[str, Verdict], is_whole: bool) -> Iterator[str]:
    """The tests whose passing proves less than it seems to."""
    untimed = [test for test, verdict in verdicts.items() if verdict.saw_no_loop]
    if untimed:
        yield f"No loop was timed in {counted(len(untimed), 'test')}."
    if is_whole:
        files = Counter(test.partition("::")[0] for test in untimed)
        for file, count in sorted(files.items()):
            yield f"  {count:,} in {file}"
    excused = sum(verdict.was_excused for verdict in verdicts.values())
    if excused:
        yield f"asyncmon_allow_blocking excused a block in {counted(excused, 'test')}."


def _list_unplaced(verdicts: dict[str, Verdict], shown: int | None) -> Iterator[str]:
    seconds = {test: verdict.unplaced for test, verdict in verdicts.items() if verdict.unplaced}
    if not seconds:
        return
    yield ""
    yield "The guard cannot know where these blocked, so it may have been in allowed code:"
    for test in sorted(seconds, key=lambda test: (-seconds[test], test))[:shown]:
        yield f"  {_shorten(test)}: up to {duration(seconds[test])}"
    if shown is not None and len(seconds) > shown:
        yield f"  And {len(seconds) - shown:,} more, which -vv lists."
    yield "No test failed for these. For a likely line, run one with -o asyncmon_allow_blocking=''."


def _list_lines(title: str, groups: list[_ByTest], shown: int | None) -> Iterator[str]:
    if not groups:
        return
    yield ""
    yield f"{title}, at {counted(len(groups), 'line')}:"
    for group in groups[:shown]:
        yield from _describe_line(group)
    if shown is not None and len(groups) > shown:
        yield f"  And {len(groups) - shown:,} more, which -vv lists."


def _describe_line(group: _ByTest) -> Iterator[str]:
    test = max(group, key=lambda test: group[test].seconds)
    worst = group[test]
    place = "an unknown line"
    code = ""
    if worst.file is not None and worst.line is not None:
        place = short_place(worst.file, worst.line)
        code = linecache.getline(worst.file, worst.line).strip()
    if worst.kind != BLOCK:
        yield f"  {place}: {worst.kind}"
    elif worst.function:
        yield f"  {place}: up to {duration(worst.seconds)}, in {worst.function}"
    else:
        yield f"  near {place}: up to {duration(worst.seconds)}"
    if code:
        yield f"      {cut_to(code, _WIDEST)}"
    if worst.callee:
        yield f"      the time went to {worst.callee}"
    if len(group) == 1:
        yield f"      1 test: {_shorten(test)}"
    else:
        yield f"      {len(group):,} tests, such as {_shorten(test)}"


def _shorten(test: str) -> str:
    """A long id loses its parameters, so that it can still be given to pytest."""
    return test if len(test) <= _WIDEST else test.partition("[")[0]


def _advise(only_warns: bool, kinds: set[str]) -> Iterator[str]:
    if only_warns:
        yield "No test failed for these. For the stacks, run one with --asyncmon-guards=fail."
    if only_warns and RUNNING_TASK in kinds:
        yield "That gives a task a few last turns, so one that was about to end will not fail."
    if BLOCK in kinds:
        yield "To accept a block, add its function to the ini option asyncmon_allow_blocking."
