"""Gives each Prometheus family a type that OpenMetrics allows for its names and values."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from asyncmon._text.values import printable

if TYPE_CHECKING:
    from prometheus_client import Metric

# What follows a family's name in the names that OpenMetrics keeps for it.
_RESERVED = {
    "counter": ("", "_total", "_created"),
    "summary": ("", "_count", "_sum", "_created"),
    "histogram": ("", "_bucket", "_count", "_sum", "_created"),
    "gauge": ("",),
    "unknown": ("",),
}


class Sample(NamedTuple):
    suffix: str
    labels: dict[str, str]
    value: float


class MetricFamily(NamedTuple):
    name: str
    type: str
    about: str
    samples: list[Sample]
    fits_type: bool = True  # false for a sum that can fall, or for buckets that hold weights


def as_metrics(families: list[MetricFamily]) -> Iterator["Metric"]:
    """The families as prometheus_client's metrics.

    One that cannot have its type becomes untyped series of the same names, as a strict parser
    would otherwise refuse the whole page.
    """
    # Counters give way first, so that a timer's first error leaves a stat "db/errors" its type.
    families = list(_untype(families, ["counter"]))
    return map(_metric, _untype(families, ["summary", "histogram"]))


def _untype(families: list[MetricFamily], types: list[str]) -> Iterator[MetricFamily]:
    """The families, in which those of these types are untyped if they must be."""
    uses = Counter(itertools.chain.from_iterable(map(_reserved_names, families)))
    for family in families:
        is_alone = all(uses[name] == 1 for name in _reserved_names(family))
        if family.type not in types or (family.fits_type and is_alone):
            yield family
            continue
        by_name: dict[str, list[Sample]] = {}
        for suffix, labels, value in family.samples:
            by_name.setdefault(family.name + suffix, []).append(Sample("", labels, value))
        for name, samples in by_name.items():
            yield MetricFamily(name, "unknown", family.about, samples)


def _reserved_names(family: MetricFamily) -> list[str]:
    return [family.name + suffix for suffix in _RESERVED[family.type]]


def _metric(family: MetricFamily) -> "Metric":
    from prometheus_client import Metric

    metric = Metric(family.name, printable(family.about), family.type)
    for suffix, labels, value in family.samples:
        metric.add_sample(family.name + suffix, labels, value)
    return metric
