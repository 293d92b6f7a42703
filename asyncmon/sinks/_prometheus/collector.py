"""A bus's totals, as a collector for prometheus_client."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import TYPE_CHECKING

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._events.names import LOSS_EVENTS, OWN_PREFIX
from asyncmon._log.text import encodable
from asyncmon._metrics.series.totals import Series
from asyncmon._runtime.checks import StrPath, brief, check_name, require
from asyncmon._summary.aggregation import Kind
from asyncmon._summary.summary import Summary
from asyncmon.remote._shared_dir.sharing import share
from asyncmon.sinks._naming import Namespace
from asyncmon.sinks._prometheus.bounds import FOR_SECONDS, Bounds, BucketsOption, cumulative_counts
from asyncmon.sinks._prometheus.openmetrics import MetricFamily, Sample, as_metrics
from asyncmon.sinks._rising import RisingSums

if TYPE_CHECKING:
    from prometheus_client import Metric

# All that may follow a stat's name.
_SHARED = ("_nonfinite", "_nonfinite_total")
_OF_TIMERS = (
    *_SHARED,
    "_in_flight",
    "_seconds",
    "_seconds_bucket",
    "_seconds_count",
    "_seconds_sum",
)
_OF_SAMPLES = (*_SHARED, "", "_bucket", "_count", "_sum", "_last", "_weight", "_weight_total")
_OF_COUNTERS = ("_total", "_invalid_total")

_WORD_BREAK = re.compile("(?<=[a-z])(?=[A-Z])|[^a-zA-Z0-9]+")


class PrometheusCollector:
    """Shows a bus's totals at each scrape. Add it with `prometheus_client.REGISTRY.register(...)`.

    Timers, and stats that are in seconds or declare a quantile, are histograms. `buckets` has
    their upper bounds: a list for all that are in seconds, or a dict from a stat's name or a glob
    to a list. Every name starts with `namespace`, which may be empty.

    With `shared_dir`, a scrape shows all processes that have a collector with that folder, and
    those forked from them. The folder is made if it is missing. `PermissionError` is raised if
    another user could write to it.
    """

    __module__ = "asyncmon.sinks"

    def __init__(
        self,
        *,
        buckets: BucketsOption = FOR_SECONDS,
        namespace: str = "asyncmon",
        shared_dir: StrPath | None = None,
        bus: Bus | None = None,
    ) -> None:
        require("prometheus_client", extra="prometheus")
        if not re.fullmatch("([a-zA-Z_][a-zA-Z0-9_]*)?", check_name(namespace, "namespace")):
            raise ValueError(
                f"namespace={brief(namespace)} is no Prometheus name; use one such as 'my_app'"
            )
        self._bounds = Bounds(buckets)
        self._bus = resolve_bus(bus)
        self._prefix = f"{namespace}_" if namespace else ""
        self._losses: dict[str, str] = {}  # the metric for each kind of loss
        reserved = []
        for name in LOSS_EVENTS:
            metric = f"{namespace or 'asyncmon'}_{_how_lost(name)}_events"
            self._losses[name] = metric
            reserved += [metric, f"{metric}_total"]
        self._names = Namespace("Prometheus", reserved)
        self._label_names: dict[str, Namespace] = {}  # by stat
        self._sums = RisingSums()
        self._shown_empty: set[object] = set()  # timers, before their first block
        self._sharing = None if shared_dir is None else share(core_of(self._bus), shared_dir)

    def describe(self) -> list["Metric"]:
        """The names that are known ahead, so that a registry refuses a second collector."""
        return list(as_metrics([self._loss(name, []) for name in LOSS_EVENTS]))

    def collect(self) -> Iterator["Metric"]:
        """The metrics of one scrape. With `shared_dir`, it reads and writes files."""
        stats: dict[tuple[str, Kind], list[Series]] = {
            (name, "samples"): [] for name in LOSS_EVENTS
        }
        for series in self._series():
            stats.setdefault((series.name, series.kind), []).append(series)
        families: list[MetricFamily] = []
        for (name, kind), members in stats.items():
            families += self._families(name, kind, self._relabelled(name, members))
        yield from as_metrics(families)

    def flush(self) -> None:
        """Write this process's latest samples to `shared_dir`, if there is one.

        That happens once a second and at exit. Call it before the process dies of a signal.
        """
        if self._sharing is not None:
            self._sharing.write()

    def _series(self) -> list[Series]:
        """All, in the order in which they claim names, which must be the same in every worker."""
        if self._sharing is not None:
            return self._sharing.collect()
        return sorted(core_of(self._bus).collect_for_export(), key=_claiming_order)

    def _families(self, name: str, kind: Kind, members: list[Series]) -> Iterator[MetricFamily]:
        if kind == "timer":
            yield from self._timer(name, members)
        elif kind == "counter":
            yield from self._counter(name, members)
        elif kind == "gauge":
            yield from self._gauge(name, members)
        elif name in LOSS_EVENTS:
            yield self._loss(name, members)
        else:
            yield from self._stat(name, members)

    def _loss(self, name: str, members: list[Series]) -> MetricFamily:
        about = f"Events that were {_how_lost(name)}, by handler."
        return _family(self._losses[name], "counter", about, members, "summary.count")

    def _gauge(self, name: str, members: list[Series]) -> Iterator[MetricFamily]:
        stem = self._names.claim(name, self._valid(name))
        known = [series for series in members if series.value is not None]
        if known:
            yield _family(stem, "gauge", f"The value of {_with_unit(known)}.", known, "value")

    def _counter(self, name: str, members: list[Series]) -> Iterator[MetricFamily]:
        stem = self._names.claim(name, self._valid(name).removesuffix("_total"), _OF_COUNTERS)
        about = f"The total of {_with_unit(members)}."
        yield self._steady(_family(stem, "counter", about, members, "summary.sum"))
        if any(series.summary.nonfinite for series in members):
            about = f"Tensors that were left out of {name}, as they were negative or not finite."
            yield _family(f"{stem}_invalid", "counter", about, members, "summary.nonfinite")

    def _timer(self, name: str, members: list[Series]) -> Iterator[MetricFamily]:
        stem = self._names.claim(name, self._valid(name).removesuffix("_seconds"), _OF_TIMERS)
        if settled := list(filter(self._has_histogram, members)):
            yield self._distribution(f"{stem}_seconds", f"Seconds spent in {name}.", settled)
        about = f"Blocks of {name} that are running."
        yield _family(f"{stem}_in_flight", "gauge", about, members, "in_flight")
        # It is claimed before the first error, so that all workers claim in one order.
        errors = self._names.claim(name, f"{stem}_errors", ("_total",))
        if any(series.errors for series in members):
            yield _error_family(errors, members)
        if any(series.summary.nonfinite for series in members):
            yield _nonfinite_family(stem, members)

    def _has_histogram(self, series: Series) -> bool:
        """Blocks in flight may lack some labels, as a request lacks its status."""
        if series.summary.count:
            return True
        key = series.name, *series.labels.items()
        if not series.in_flight:
            self._shown_empty.add(key)
        return key in self._shown_empty

    def _stat(self, name: str, members: list[Series]) -> Iterator[MetricFamily]:
        # Only a counter may end with "_total", and only a histogram's series with "_bucket".
        wanted = re.sub("_(total|bucket)$", r"_\1_samples", self._valid(name))
        stem = self._names.claim(name, wanted, _OF_SAMPLES)
        yield self._distribution(stem, f"Samples of {_with_unit(members)}.", members)
        sampled = [series for series in members if series.summary.count]
        about = f"The last finite sample of {name}."
        yield _family(f"{stem}_last", "gauge", about, sampled, "summary.last")
        yield _nonfinite_family(stem, members)
        if any(series.summary.weighted for series in members):
            about = f"The weight of {name}: its sum over this is its mean."
            weight = _family(f"{stem}_weight", "counter", about, members, "summary.weight")
            yield self._steady(weight)

    def _distribution(self, stem: str, about: str, members: list[Series]) -> MetricFamily:
        """`_count` and `_sum` and, for a histogram, `_bucket`."""
        bounds = self._bounds.of(members)
        # OpenMetrics allows these types no negative value, and a histogram only whole counts.
        fits_type = not any(series.summary.min < 0 for series in members)
        if bounds and bounds[0] < 0:
            fits_type = False
        samples = []
        for series in members:
            summary = series.summary
            labels = series.labels
            count: float = summary.count
            if bounds:
                counts = cumulative_counts(summary, bounds)
                for bound, under in zip([*map(repr, bounds), "+Inf"], counts, strict=True):
                    samples.append(Sample("_bucket", labels | {"le": bound}, under))
                if series.timed:
                    count = counts[-1]
                if count != counts[-1] or not all(map(float.is_integer, counts)):
                    fits_type = False
            samples.append(Sample("_count", labels, count))
            samples.append(Sample("_sum", labels, summary.sum))
        kind = "histogram" if bounds else "summary"
        return self._steady(MetricFamily(stem, kind, about, samples, fits_type))

    def _steady(self, family: MetricFamily) -> MetricFamily:
        """The family, with its sums kept from falling by rounding."""
        for place, (suffix, labels, value) in enumerate(family.samples):
            if suffix in ("_sum", "_total"):
                value = self._sums.steady((family.name, *labels.items()), value)
                family.samples[place] = Sample(suffix, labels, value)
        return family

    def _valid(self, name: str) -> str:
        if self._prefix:
            return self._prefix + _snake(name)
        return _lettered(_snake(name), "stat")

    def _relabelled(self, name: str, members: list[Series]) -> list[Series]:
        """The series with labels that Prometheus takes, and no two with the same."""
        keys = self._label_names.setdefault(name, Namespace("Prometheus", ("le", "quantile")))

        @functools.cache
        def valid(key: str) -> str:
            return keys.claim(key, _lettered(_snake(key), "label"))

        found: dict[frozenset[tuple[str, str]], Series] = {}
        for series in members:
            labels = {valid(key): _label_text(value) for key, value in series.labels.items()}
            identity = frozenset(labels.items())
            if twin := found.get(identity):
                series = _together(twin, series)
            found[identity] = dataclasses.replace(series, labels=labels)
        return list(found.values())


def _claiming_order(series: Series) -> tuple[bool, str, bool]:
    """A sort key. A name that needs no change has the first claim."""
    needs_change = _snake(series.name) != series.name
    return needs_change, series.name, series.timed


def _how_lost(loss_event: str) -> str:
    return loss_event.removeprefix(OWN_PREFIX)


def _together(first: Series, second: Series) -> Series:
    values = [series.value for series in (first, second) if series.value is not None]
    return dataclasses.replace(
        second,
        summary=Summary.merge([first.summary, second.summary]),
        in_flight=first.in_flight + second.in_flight,
        value=sum(values) if values else None,
        errors=Counter(first.errors) + Counter(second.errors),
    )


def _family(
    name: str, kind: str, about: str, members: list[Series], attribute: str
) -> MetricFamily:
    """A counter or a gauge, whose values are that attribute of each series."""
    suffix = "_total" if kind == "counter" else ""
    read = attrgetter(attribute)
    samples = [Sample(suffix, series.labels, read(series)) for series in members]
    return MetricFamily(name, kind, about, samples)


def _nonfinite_family(stem: str, members: list[Series]) -> MetricFamily:
    about = f"Samples of {members[0].name} that were NaN or infinite."
    return _family(f"{stem}_nonfinite", "counter", about, members, "summary.nonfinite")


def _error_family(name: str, members: list[Series]) -> MetricFamily:
    samples = []
    for series in members:
        key = "error_type_" if "error_type" in series.labels else "error_type"
        for error, count in series.errors.items():
            samples.append(Sample("_total", series.labels | {key: _label_text(error)}, count))
    return MetricFamily(name, "counter", f"Blocks of {members[0].name} that raised.", samples)


def _with_unit(members: list[Series]) -> str:
    series = members[0]
    if series.unit:
        return f"{series.name}, in {series.unit}"
    return series.name


def _label_text(value: str) -> str:
    return encodable(value) or "(empty)"  # an empty value would be the same as no label


def _snake(name: str) -> str:
    return _WORD_BREAK.sub("_", name).strip("_").lower() or "x"


def _lettered(name: str, prefix: str) -> str:
    return f"{prefix}_{name}" if name[0].isdigit() else name
