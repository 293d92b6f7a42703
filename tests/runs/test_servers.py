"""The runs of servers: how two compare, and what a report cannot know."""

import pytest

from asyncmon import runs
from asyncmon.runs._gate import reason_to_fail
from tests.runs.planted import end, event, start, timer, write
from tests.runs.sampled import awaiting, own, stacks, waiting


def requests(route, seconds, status="200"):
    labels = {"method": "GET", "route": route, "status": status}
    return timer("http/request", seconds, labels=labels)


def server(folder, *lines, uptime=10, status="terminated"):
    write(folder / "log.jsonl", [start(), *lines, end(uptime, status=status)])
    return runs.load(folder)


def test_servers_are_compared_by_their_requests_and_not_by_their_uptime(tmp_path):
    def version(name, each, uptime):
        query = awaiting(100 * each / 4, own("query", 35), "read", timer="http/request")
        lines = requests("/db", [each] * 100), stacks(4, query, seconds=4)
        return server(tmp_path / name, *lines, uptime=uptime)

    old, new = version("old", 0.01, uptime=60), version("new", 0.03, uptime=5)
    found = runs.compare(old, new)
    assert (found.verdict, found.cause, found.warnings) == ("slower", "GET /db", [])
    assert found.step_time == pytest.approx((0.01, 0.03))
    [line] = found.lines
    assert (line.line, line.old, line.new) == pytest.approx((35, 0.01, 0.03))
    assert "a request takes 30.0 ms against 10.0 ms, +200.0%" in str(found)
    assert reason_to_fail(found, 0.05) == "NEW's requests take over 5% longer than OLD's"
    assert reason_to_fail(runs.compare(old, old), 0.05) is None


def test_another_mix_of_requests_and_quick_errors_change_nothing(tmp_path):
    old = server(tmp_path / "old", requests("/a", [0.01] * 90), requests("/b", [1] * 10))
    mix = requests("/a", [0.01] * 10), requests("/b", [1] * 90), requests("/b", [0.001] * 5, "500")
    found = runs.compare(old, server(tmp_path / "new", *mix))
    assert (found.verdict, found.ratio) == ("inconclusive", pytest.approx(1))
    assert found.warnings == ["Left out, as only r has such: 5 requests of GET /b (500)."]


@pytest.mark.parametrize("count", [4, 50])
def test_a_route_that_has_begun_to_fail_does_not_pass(tmp_path, count):
    health = requests("/health", [0.001] * 50)
    old = server(tmp_path / "old", health, requests("/order", [0.1] * count))
    new = server(tmp_path / "new", health, requests("/order", [0.001] * count, "500"))
    assert "more of GET /order with an error" in reason_to_fail(runs.compare(old, new), 0.05)
    assert reason_to_fail(runs.compare(new, old), 0.05) is None


@pytest.mark.parametrize("how", [{"actor": "worker"}, {"timer": "refresh"}])
def test_work_in_the_background_is_no_part_of_a_request(tmp_path, how):
    def version(name, at_once):
        refresh = waiting(at_once, own("refresh", 9), **how)
        return server(tmp_path / name, requests("/a", [0.01] * 50), stacks(4, refresh, seconds=4))

    assert runs.compare(version("old", 0.1), version("new", 1)).lines == []


def test_the_latest_attempt_counts_though_only_an_earlier_one_has_samples(tmp_path):
    query = awaiting(0.25, own("query", 35), "read", timer="http/request")
    first = requests("/db", [0.01] * 100), stacks(4, query, seconds=4)
    old = server(tmp_path / "old", *first)
    write(tmp_path / "new/2.jsonl", [start(20, attempt=2), requests("/db", [0.02] * 100), end(30)])
    found = runs.compare(old, server(tmp_path / "new", *first))
    assert (found.ratio, found.lines) == (pytest.approx(2), [])


def test_errors_that_differ_by_chance_pass(tmp_path):
    def version(name, failed):
        answers = requests("/a", [0.01] * (100 - failed)), requests("/a", [0.01] * failed, "404")
        return server(tmp_path / name, *answers)

    assert reason_to_fail(runs.compare(version("old", 16), version("new", 24)), 0.05) is None
    old = server(tmp_path / "many", requests("/a", [0.01] * 100))
    new = server(tmp_path / "few", requests("/a", [0.01] * 14), requests("/a", [0.01], "499"))
    assert reason_to_fail(runs.compare(old, new), 0.05) is None


def test_a_threads_line_is_left_out_of_both_runs_if_one_cannot_tell(tmp_path):
    def version(name, *background):
        waits = awaiting(0.25, own("route", 5), end="executor", timer="http/request")
        works = waiting(0.25, own("query", 11), actor="worker")
        sampled = stacks(4, waits, works, *background, seconds=4)
        return server(tmp_path / name, requests("/a", [0.01] * 100), sampled)

    old = version("old")
    longer = version("longer", waiting(0.1, own("query", 11), actor="worker"))
    assert [line.line for line in runs.compare(old, longer).lines] == [11]
    found = runs.compare(old, version("new", waiting(1, own("mail", 20), actor="worker")))
    assert (found.lines, "worked in the background" in found.warnings[0]) == ([], True)


def test_one_outlier_is_no_verdict(tmp_path):
    old = server(tmp_path / "old", requests("/a", [0.01] * 50))
    new = server(tmp_path / "new", requests("/a", [0.01] * 49 + [1]))
    assert runs.compare(old, new).verdict == "inconclusive"


def test_servers_with_no_request_in_common_are_refused(tmp_path):
    old = server(tmp_path / "old", requests("/a", [0.01]))
    with pytest.raises(ValueError, match="send both servers the same requests"):
        runs.compare(old, server(tmp_path / "new"))


def test_a_report_says_which_requests_it_lacks(tmp_path):
    write(tmp_path / "killed/log.jsonl", [start(), requests("/a", [0.01])])
    [note] = runs.load(tmp_path / "killed").warnings
    assert note.startswith("The requests of the last window before the death are missing")
    write(tmp_path / "other/log.jsonl", [start(script="granian"), end(5)])
    [note] = runs.load(tmp_path / "other").warnings
    assert note.startswith("No request was timed. Under granian")


@pytest.mark.parametrize(("status", "has_advice"), [(200, True), (404, False)])
def test_an_app_that_names_no_routes_is_told_how(tmp_path, status, has_advice):
    slow = event("asyncmon.request.slow", 1, method="GET", route="unmatched", status=status)
    [finding] = server(tmp_path, slow | {"duration": 2.0}, status="ok").findings
    assert ("path_template" in finding.message) == has_advice
