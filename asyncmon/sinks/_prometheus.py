"""A bus's totals, as a collector for prometheus_client."""

import bisect
import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from asyncmon._bus import Bus, resolve_bus
from asyncmon._log.text import encodable, printable
from asyncmon._metrics.summary import Summary
from asyncmon._metrics.totals import Series
from asyncmon._runtime.checks import brief, check_name
from asyncmon.sinks._checks import require
from asyncmon.sinks._naming import LOSSES, Namespace

if TYPE_CHECKING:
    from prometheus_client import Metric

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

# All that may follow a stat's name.
_SHARED = ("_nonfinite", "_nonfinite_total")
_OF_TIMERS = (*_SHARED, "_in_flight", *(f"_seconds{x}" for x in ("", "_bucket", "_count", "_sum")))
_OF_OTHERS = (*_SHARED, "", "_count", "_sum", "_last", "_weight", "_weight_total")

_WORD_BREAK = re.compile("(?<=[a-z])(?=[A-Z])|[^a-zA-Z0-9]+")


class PrometheusCollector:
    """Each scrape reads `collect()`. Add it with `prometheus_client.REGISTRY.register(...)`.

    Timers are histograms, whose upper bounds in seconds are `buckets`. Other stats give their sum,
    count and last value. Every name starts with `namespace`, which may be empty.
    """

    __module__ = "asyncmon.sinks"

    def __init__(
        self,
        *,
        buckets: Iterable[float] = _BUCKETS,
        namespace: str = "asyncmon",
        bus: Bus | None = None,
    ) -> None:
        require("prometheus_client", extra="prometheus")
        if not re.fullmatch("([a-zA-Z_][a-zA-Z0-9_]*)?", check_name(namespace, "namespace")):
            raise ValueError(
                f"namespace={brief(namespace)} is no Prometheus name; use one such as 'my_app'"
            )
        self._bounds, self._bus = _check_buckets(buckets), resolve_bus(bus)
        self._prefix = namespace and f"{namespace}_"
        self._losses = {
            name: f"{namespace or 'asyncmon'}_{name.removeprefix('asyncmon.')}_events"
            for name in LOSSES
        }
        own = [name + suffix for name in self._losses.values() for suffix in ("", "_total")]
        self._names = Namespace("Prometheus", own)
        self._label_names: dict[str, Namespace] = {}

    def describe(self) -> list["Metric"]:
        """The names that are known ahead, so that a registry refuses a second collector."""
        return [self._loss(name, []) for name in LOSSES]

    def collect(self) -> Iterator["Metric"]:
        stats: dict[tuple[str, bool], list[Series]] = {(name, False): [] for name in LOSSES}
        for series in self._bus.collect():
            stats.setdefault((series.name, series.timed), []).append(series)
        # A name that needs no change has the first claim.
        for name, timed in sorted(stats, key=lambda key: (_snake(key[0]) != key[0], key)):
            members = self._relabelled(name, stats[name, timed])
            if timed:
                yield from self._timer(name, members)
            elif name in LOSSES:
                yield self._loss(name, members)
            else:
                yield from self._stat(name, members)

    def _loss(self, name: str, members: list[Series]) -> "Metric":
        about = f"Events that were {name.removeprefix('asyncmon.')}, by handler."
        return _family(self._losses[name], "counter", about, members, {"_total": "summary.count"})

    def _timer(self, name: str, members: list[Series]) -> Iterator["Metric"]:
        stem = self._names.claim(name, self._valid(name).removesuffix("_seconds"), _OF_TIMERS)
        about = f"Seconds spent in {name}."
        histogram = _family(f"{stem}_seconds", "histogram", about, [], {})
        for series in members:
            counts = _cumulative_counts(series.summary, self._bounds)
            for bound, count in zip([*map(repr, self._bounds), "+Inf"], counts, strict=True):
                histogram.add_sample(f"{stem}_seconds_bucket", series.labels | {"le": bound}, count)
            histogram.add_sample(f"{stem}_seconds_count", series.labels, counts[-1])
            histogram.add_sample(f"{stem}_seconds_sum", series.labels, series.summary.sum)
        yield histogram
        about = f"Blocks of {name} that are running."
        yield _family(f"{stem}_in_flight", "gauge", about, members, {"": "in_flight"})
        if any(series.summary.nonfinite for series in members):
            yield _nonfinite_family(stem, name, members)

    def _stat(self, name: str, members: list[Series]) -> Iterator["Metric"]:
        # Only a counter may end with "_total", and only a histogram's series with "_bucket".
        wanted = re.sub("_(total|bucket)$", r"_\1_samples", self._valid(name))
        stem = self._names.claim(name, wanted, _OF_OTHERS)
        samples = {"_count": "summary.count", "_sum": "summary.sum"}
        yield _family(stem, "summary", f"Samples of {name}.", members, samples)
        sampled = [series for series in members if series.summary.count]
        about = f"The last finite sample of {name}."
        yield _family(f"{stem}_last", "gauge", about, sampled, {"": "summary.last"})
        yield _nonfinite_family(stem, name, members)
        if any(series.summary.weighted for series in members):
            about = f"The weight of {name}: its sum over this is its mean."
            yield _family(f"{stem}_weight", "counter", about, members, {"_total": "summary.weight"})

    def _valid(self, name: str) -> str:
        return self._prefix + _snake(name) if self._prefix else _lettered(_snake(name), "stat")

    def _relabelled(self, name: str, members: list[Series]) -> list[Series]:
        """The series with labels that Prometheus takes, and no two with the same."""
        keys = self._label_names.setdefault(name, Namespace("Prometheus", ("le", "quantile")))
        found: dict[frozenset[tuple[str, str]], Series] = {}
        for series in members:
            labels = {  # an empty value would be the same as no label
                keys.claim(key, _lettered(_snake(key), "label")): encodable(value) or "(empty)"
                for key, value in series.labels.items()
            }
            summary, in_flight = series.summary, series.in_flight
            if twin := found.get(identity := frozenset(labels.items())):
                summary = Summary.merge([twin.summary, summary])
                in_flight += twin.in_flight
            found[identity] = dataclasses.replace(
                series, labels=labels, summary=summary, in_flight=in_flight
            )
        return list(found.values())


def _family(
    name: str, kind: str, about: str, members: list[Series], samples: dict[str, str]
) -> "Metric":
    """`samples` maps each sample's suffix to the attribute of a series that is its value."""
    from prometheus_client import Metric

    family = Metric(name, printable(about), kind)
    for series in members:
        for suffix, attribute in samples.items():
            family.add_sample(name + suffix, series.labels, attrgetter(attribute)(series))
    return family


def _nonfinite_family(stem: str, name: str, members: list[Series]) -> "Metric":
    about = f"Samples of {name} that were NaN or infinite."
    return _family(f"{stem}_nonfinite", "counter", about, members, {"_total": "summary.nonfinite"})


def _cumulative_counts(summary: Summary, bounds: list[float]) -> list[float]:
    """The weight up to each bound, and then all of it.

    A summary's bucket that straddles a bound counts as under it. That rule does not depend on
    the samples, so no count ever falls.
    """
    scale, negative, zero, positive = summary.buckets
    indexes = [math.ceil(math.log2(bound) * 2**scale) - 1 for bound in bounds]
    counts = [sum(negative.values()) + zero] + [0] * len(bounds)
    for index, weight in positive.items():
        counts[bisect.bisect_left(indexes, index)] += weight
    return list(itertools.accumulate(counts))


def _snake(name: str) -> str:
    return _WORD_BREAK.sub("_", name).strip("_").lower() or "x"


def _lettered(name: str, prefix: str) -> str:
    return f"{prefix}_{name}" if name[0].isdigit() else name


def _check_buckets(buckets: Iterable[float]) -> list[float]:
    bounds: list[Any] = list(buckets) if isinstance(buckets, Iterable) else [None]
    if not all(isinstance(each, numbers.Real) for each in bounds):
        raise TypeError(f"buckets must be seconds, such as [0.1, 1, 10], not {brief(buckets)}")
    finite = [float(each) for each in bounds if each != math.inf]
    if not finite or not all(low < high for low, high in itertools.pairwise([0, *finite])):
        raise ValueError(f"buckets must rise from above 0, as in [0.1, 1], not {brief(bounds)}")
    return finite
