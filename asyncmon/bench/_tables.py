"""Several benchmark results side by side."""

from collections.abc import Mapping, Sequence

from asyncmon._text.sections import TextTable
from asyncmon._text.values import format_value
from asyncmon.bench._results import (
    Capacity,
    Comparison,
    Repeats,
    Result,
    Sweep,
    runs_that_passed,
    setting_of,
)
from asyncmon.bench._runs_table import RunsRow, runs_table
from asyncmon.bench._stats import ExecutionStats

Groups = dict[str, Sequence[ExecutionStats]]


def overview(results: Mapping[str, Result]) -> TextTable:
    rows = [RunsRow(label, runs) for label, runs in labelled_groups(results).items()]
    return runs_table("result", rows)


def labelled_groups(results: Mapping[str, Result]) -> Groups:
    """The groups of all these results, each under its result's name and its own words."""
    groups: Groups = {}
    for name, result in results.items():
        for which, runs in groups_of(result).items():
            groups[f"{name} {which}".strip()] = runs
    return groups


def groups_of(result: Result) -> Groups:
    """The runs that stand for a result, under words that say which they are."""
    match result:
        case ExecutionStats():
            return {"": [result]}
        case Sweep():
            return {f"with {setting_of(result.best, result.parameter)}": [result.best]}
        case Repeats():
            return {"in all runs": result.runs}
        case Capacity():
            passed = runs_that_passed(result)
            return {f"at {format_value(result.rate)} a second": passed} if passed else {}
        case Comparison():
            return {"old": result.old.runs, "new": result.new.runs}
