import json
import math
import os
import random
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from collections import defaultdict

import pytest

import asyncmon as mon
from asyncmon.sinks import EventProcessor, PrometheusCollector

client = pytest.importorskip("prometheus_client")
parser = pytest.importorskip("prometheus_client.parser")
strict_parser = pytest.importorskip("prometheus_client.openmetrics.parser")
openmetrics = pytest.importorskip("prometheus_client.openmetrics.exposition")

TEXT = 'a\n"b" \\n \x1b 損'


def tool(name):
    if not (found := shutil.which(name)):
        give_up = pytest.fail if os.environ.get("ASYNCMON_REQUIRE_TOOLS") else pytest.skip
        give_up(f"{name} is not installed; Debian's prometheus package has it")
    return found


@pytest.fixture
def registry(bus):
    registry = client.CollectorRegistry()
    registry.register(PrometheusCollector(buckets=[0.1, 1], bus=bus))
    return registry


@pytest.fixture
def busy(bus, clock):
    for seconds in (0.05, 0.1, 0.5, 3):
        with bus.timer("http/request", labels={"route": TEXT}):
            clock.advance(seconds)
    for value in (1, math.nan, -5):
        bus.record("train/loss.ema", value)
    bus.record("accuracy", 0.5, weight=4)
    for name in ("損失", "精度", "9lives", "camelCase", "tokens_total", "x:y", "x.y", "x.y.count"):
        bus.record(name, 1, labels={"le": "x", "__name__": "y", "1": "\udc80", "a.b": 1, "a/b": 2})
    bus.counter("tokens/seen").inc(25)
    bus.gauge("queue").set(-2)
    bus.get_stat("size", aggregations=[mon.Aggregation.P99]).add(700)
    with pytest.raises(KeyError), bus.timer("db"):
        raise KeyError
    bus.record("sparse", 1)
    bus.record("sparse", 2, labels={"key": ""})
    with bus.timer("http/request", labels={"route": "/open"}):
        yield


def types(registry):
    """Each family's type, from the parser that refuses all that OpenMetrics forbids."""
    page = openmetrics.generate_latest(registry).decode()
    return {each.name: each.type for each in strict_parser.text_string_to_metric_families(page)}


def scrape(registry):
    """Each sample's value, after checking the rules that Prometheus itself lets pass."""
    kinds = types(registry)
    families = list(
        parser.text_string_to_metric_families(client.generate_latest(registry).decode())
    )
    assert len({each.name for each in families}) == len(families)
    values, histograms = {}, defaultdict(list)
    for name, labels, value, *_ in (sample for each in families for sample in each.samples):
        key = name, *sorted(pair for pair in labels.items() if pair[1])
        assert key not in values
        values[key] = value
        if bound := labels.pop("le", None):
            count_key = name.removesuffix("bucket") + "count", *sorted(labels.items())
            histograms[count_key].append((float(bound), value))
    for count_key, buckets in histograms.items():
        bounds, counts = map(list, zip(*buckets, strict=True))
        assert (bounds, counts) == (sorted(set(bounds)), sorted(counts))
        assert bounds[-1] == math.inf
        assert counts[-1] == values[count_key] or kinds[count_key[0]] == "unknown"
    return values


def test_timers_are_histograms_and_other_stats_give_sum_count_and_last(registry, busy):
    values, route = scrape(registry), ("route", TEXT)
    bucket = "asyncmon_http_request_seconds_bucket"
    assert [values[bucket, ("le", le), route] for le in ("0.1", "1.0", "+Inf")] == [2, 3, 4]
    assert values["asyncmon_http_request_seconds_sum", route] == pytest.approx(3.65)
    assert values["asyncmon_http_request_in_flight", ("route", "/open")] == 1
    suffixes = ("sum", "count", "last", "nonfinite_total")
    assert [values[f"asyncmon_train_loss_ema_{x}",] for x in suffixes] == [-4, 2, -5, 1]
    assert (values["asyncmon_accuracy_sum",], values["asyncmon_accuracy_weight_total",]) == (2, 4)


def test_counters_gauges_and_errors_have_their_types_and_a_counter_starts_at_0(bus, registry, busy):
    bus.counter("unused_total")
    bus.gauge("unset")
    values, kinds = scrape(registry), types(registry)
    plain = [values[f"asyncmon_{x}",] for x in ("tokens_seen_total", "unused_total", "queue")]
    assert plain == [25, 0, -2]
    assert values["asyncmon_db_errors_total", ("error_type", "KeyError")] == 1
    names = "tokens_seen", "db_errors", "queue", "unset"
    assert [kinds.get(f"asyncmon_{x}") for x in names] == ["counter", "counter", "gauge", None]


def test_a_sum_that_can_fall_keeps_its_name_and_loses_its_type(bus, registry):
    bus.timer("t")
    for name in ("reward", "t"):
        bus.record(name, 1)
    assert {"asyncmon_reward": "summary"}.items() < types(registry).items()
    for name in ("reward", "t"):
        bus.record(name, -3)
    values, kinds = scrape(registry), types(registry)
    for name in ("asyncmon_reward_sum", "asyncmon_t_seconds_sum"):
        assert (values[name,], kinds[name]) == (-2, "unknown")


def test_names_that_only_openmetrics_reserves_are_kept(bus, registry):
    bus.record("jobs", 1)
    bus.record("jobs_created", 2)
    bus.gauge("tasks").set(3)
    bus.counter("tasks_total").inc(4)
    bus.counter("jobs_total").inc(5)
    values = scrape(registry)
    names = ["jobs_sum", "jobs_created_sum", "tasks", "tasks_total", "jobs_total"]
    assert [values[f"asyncmon_{name}",] for name in names] == [1, 2, 3, 4, 5]


def test_a_timers_first_error_leaves_the_type_of_a_stat_that_counts_its_errors(bus, registry):
    bus.record("db/errors", 2)
    with pytest.raises(KeyError), bus.timer("db"):
        raise KeyError
    assert scrape(registry)["asyncmon_db_errors_total", ("error_type", "KeyError")] == 1
    assert types(registry)["asyncmon_db_errors"] == "summary"


def test_quantiles_seconds_and_named_bounds_each_make_a_histogram(bus):
    registry = client.CollectorRegistry()
    registry.register(PrometheusCollector(buckets={"rl/*": [-1, 0, 2], "t": [7]}, bus=bus))
    bus.get_stat("size", aggregations=[mon.Aggregation.P99]).add_many([700, 3e6])
    bus.get_stat("wait", unit="s").add_many([0.2, 4])
    bus.get_stat("rl/reward").add_many([-5, -1, -0.5, 0, 2, 3])
    bus.record("plain", 1)
    bus.timer("t")
    bus.record("t", 6)
    values, kinds = scrape(registry), types(registry)

    def under(name, *bounds):
        return [values[f"asyncmon_{name}_bucket", ("le", str(bound))] for bound in bounds]

    assert under("size", 500.0, 1000.0, 5e6) == [0, 1, 2]
    assert under("wait", 0.1, 0.25, 5.0) == [0, 1, 2]
    assert under("rl_reward", -1.0, 0.0, 2.0, "+Inf") == [2, 4, 5, 6]
    assert under("t_seconds", 7.0) == [1]
    assert (values["asyncmon_size_sum",], values["asyncmon_wait_count",]) == (3000700, 2)
    expected = ["histogram", "histogram", "summary"]
    assert [kinds[f"asyncmon_{name}"] for name in ("size", "wait", "plain")] == expected


def test_rounding_never_makes_a_total_fall(bus, registry):
    numbers = random.Random(0)
    counters = [bus.counter("c", labels={"n": n}) for n in range(20)]
    for counter in counters:
        for _ in range(48):  # one more, and they are added up in another order
            counter.inc(numbers.random())
    before = scrape(registry)
    for counter in counters:
        counter.inc(0.0)
    assert all(value >= before[key] for key, value in scrape(registry).items())


WORDS = ["a", "A", "b", "total", "created", "sum", "count", "bucket", "seconds", "errors", "last"]
WORDS += ["weight", "nonfinite", "in_flight", "9", "損", "", TEXT, "\udc80", "le", "error_type"]
VALUES = [0, 1, -1, 0.25, -7.5, 1e-300, 1e308, -1e308, math.nan, math.inf]


@pytest.mark.parametrize("seed", range(30))
def test_any_names_signs_and_weights_give_valid_openmetrics_and_lose_no_error(bus, registry, seed):
    pick = random.Random(seed).choice
    stem, recorded = pick(WORDS), 0
    for turn in range(60):
        name = pick("_./ ").join([stem, *[pick(WORDS) for _ in range(pick([0, 1, 1, 1, 2]))]])
        labels = {pick(WORDS) or "k": pick(WORDS) for _ in range(pick([0, 1, 2]))}
        value, kind = pick(VALUES), pick(["samples", "quantile", "timer", "counter", "gauge"])
        try:
            if kind == "counter":
                bus.counter(name, labels=labels).inc(abs(value))
            elif kind == "gauge":
                bus.gauge(name, labels=labels).set(value)
            else:
                if kind == "timer":
                    with pytest.raises(KeyError), bus.timer(name, labels=labels):
                        raise KeyError
                    recorded += 1
                elif kind == "quantile":
                    bus.get_stat(name, labels=labels, aggregations=[mon.Aggregation.P50])
                bus.record(name, value, labels=labels, weight=pick([1, 1, 1, 3, 0.3]))
        except ValueError:  # the name has another kind, or a counter refuses the amount
            pass
        if turn % 30 == 29:
            values = scrape(registry)
    errors = [n for key, n in values.items() if any(pair[1] == "KeyError" for pair in key[1:])]
    assert sum(errors) == recorded


def test_a_logged_duration_is_a_histogram_once_its_name_is_a_timers(bus, registry):
    bus.timer("took")
    EventProcessor(stats=["took"], labels=["event"], bus=bus)(
        None, "info", {"event": "e", "took": 1}
    )
    assert scrape(registry)["asyncmon_took_seconds_bucket", ("event", "e"), ("le", "1.0")] == 1


def test_colliding_names_are_reported_and_stay_apart(bus, registry, caplog):
    bus.record("x.y", 1)
    scrape(registry)
    bus.record("x_y", 2)
    bus.record("x_y_last", 3)
    sums = {key[0]: value for key, value in scrape(registry).items() if key[0].endswith("_sum")}
    assert sorted(sums.values()) == [1, 2, 3]
    assert sums["asyncmon_x_y_sum"] == 1
    assert "'x_y' is 'asyncmon_x_y_" in caplog.text


def test_the_buss_own_drops_are_counted(bus, registry, paused):
    bus.register_event_handler(paused, capacity=1)
    bus.emit("taken")
    paused.entered.wait()
    for _ in range(4):
        bus.emit("e")
    [(key, count)] = scrape(registry).items()
    assert (key[0], count) == ("asyncmon_dropped_events_total", 3)


def test_a_registry_refuses_a_second_collector_of_the_same_namespace(registry):
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(PrometheusCollector())


@pytest.mark.parametrize(
    "buckets", [[], [1, 1], [2, 1], [0], [math.nan], "1", 5, {"s": 1}, {"s": [1, 1]}]
)
def test_bad_buckets_are_refused(buckets):
    with pytest.raises((TypeError, ValueError), match="buckets must"):
        PrometheusCollector(buckets=buckets)


def test_promtool_finds_nothing_to_object_to(registry, busy):
    command, text = [tool("promtool"), "check", "metrics"], client.generate_latest(registry)
    done = subprocess.run(command, input=text, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")


def test_a_real_server_scrapes_it_beside_the_applications_metrics(bus, registry, busy, tmp_path):
    command = [tool("prometheus"), "--config.file=config", "--web.listen-address=127.0.0.1:0"]
    command.append("--storage.tsdb.path=data")  # Debian's default is a folder that all runs share
    client.Counter("application", "Its own.", registry=registry).inc(7)
    endpoint, _ = client.start_http_server(0, "127.0.0.1", registry)
    job = {"job_name": "j", "static_configs": [{"targets": [f"127.0.0.1:{endpoint.server_port}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "config").write_text(json.dumps(config))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    when = {}

    def query(promql):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': promql} | when)}"
        with direct.open(url) as reply:
            return json.load(reply)["data"]["result"]

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            address, ready = None, False
            while not (address and ready):
                line = server.stderr.readline()
                assert line, "prometheus stopped"
                address = address or "".join(re.findall(r'"Listening on" address=(\S+)', line))
                ready |= "ready to receive web requests" in line
            while not (scraped := query("timestamp(up) and up == 1")):
                time.sleep(0.1)
            when["time"] = scraped[0]["value"][1]  # a later scrape may time out
            [p75] = query("histogram_quantile(0.75, asyncmon_http_request_seconds_bucket) > 0")
            assert (p75["metric"]["route"], p75["value"][1]) == (TEXT, "1")
            [mean] = query("asyncmon_train_loss_ema_sum / asyncmon_train_loss_ema_count")
            assert (mean["value"][1], query("application_total")[0]["value"][1]) == ("-2", "7")
            assert len(query("asyncmon_sparse_sum")) == 2
            bus.counter("tokens/seen").inc(100)
            bus.get_stat("size").add_many([1] * 4)
            bus.get_stat("train/loss.ema").add_many([-1, -2])
            when.clear()
            loss = "asyncmon_train_loss_ema"
            total = f"{loss}_count + asyncmon_size_count + asyncmon_tokens_seen_total"
            while not (scraped := query(f"timestamp({loss}_count) and {total} == 134")):
                time.sleep(0.1)
            when["time"] = scraped[0]["value"][1]
            [each] = query("rate(asyncmon_tokens_seen_total[5m]) / rate(asyncmon_size_count[5m])")
            assert float(each["value"][1]) == pytest.approx(25)
            [mean] = query(f"delta({loss}_sum[5m]) / delta({loss}_count[5m])")
            assert float(mean["value"][1]) == pytest.approx(-1.5)
        finally:
            server.kill()
            endpoint.shutdown()
            endpoint.server_close()
