"""`shared_dir`, with real processes that are forked, recycled and killed."""

import contextlib
import multiprocessing
import os
import random
import signal
import stat
import threading
import time

import pytest

import asyncmon as mon
from asyncmon.remote._shared_dir import scrape_pipe, sharing
from asyncmon.remote._shared_dir.folder import SharedDir
from asyncmon.sinks import PrometheusCollector

client = pytest.importorskip("prometheus_client")
parser = pytest.importorskip("prometheus_client.openmetrics.parser")
openmetrics = pytest.importorskip("prometheus_client.openmetrics.exposition")
fcntl = pytest.importorskip("fcntl")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_sharings", {})
    monkeypatch.setattr(sharing, "INTERVAL", 1000)  # a test says when to write
    monkeypatch.setattr(sharing, "_PATIENCE", 100)
    yield tmp_path / "metrics"
    for shared in sharing._sharings.values():
        shared._hold_pipe(None)


@pytest.fixture
def collector(bus, folder):
    return PrometheusCollector(shared_dir=folder, namespace="", buckets=[1], bus=bus)


def scrape(collector):
    registry = client.CollectorRegistry()
    registry.register(collector)
    families = parser.text_string_to_metric_families(openmetrics.generate_latest(registry).decode())
    return {
        " ".join([name, *labels.values()]): value
        for family in families
        for name, labels, value, *_ in family.samples
    }


class Worker:
    """A fork that runs `work`, and stays until it is asked to scrape or to leave, or is killed."""

    def __init__(self, collector, work):
        def serve():
            work()
            theirs.send("ready")
            while theirs.recv() == "scrape":
                theirs.send(scrape(collector))

        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve)
        self.process.start()
        theirs.close()
        assert self.pipe.recv() == "ready"

    def scrape(self):
        self.pipe.send("scrape")
        return self.pipe.recv()

    def leave(self):
        self.pipe.send("leave")
        self.process.join()

    def kill(self):
        self.process.kill()
        self.process.join()


@pytest.fixture
def fork(collector):
    workers = []
    yield lambda work: workers.append(Worker(collector, work)) or workers[-1]
    for worker in workers:
        worker.kill()


def test_any_worker_shows_all_and_a_dead_ones_levels_go_while_its_totals_stay(bus, collector, fork):
    def work(number):
        bus.counter("requests").inc(number)
        bus.gauge("queue").set(number)
        bus.gauge("lag", merge="max").set(number)
        bus.gauge("load", merge="mean").set(number)
        with contextlib.suppress(KeyError), bus.timer("db"):
            raise KeyError
        held.append(bus.timer("db").start())
        collector.flush()

    held = []
    bus.counter("requests").inc(100)  # before the fork, so it counts once
    bus.counter("unused")
    collector.flush()
    one, two, three = (fork(lambda number=number: work(number)) for number in (1, 2, 3))
    totals = {"requests_total": 106, "db_seconds_count": 3, "db_errors_total KeyError": 3}
    totals["unused_total"] = 0
    page = one.scrape()
    assert page == two.scrape() == scrape(collector)
    assert (totals | {"queue": 6, "lag": 3, "load": 2, "db_in_flight": 3}).items() < page.items()
    three.kill()
    two.leave()
    page = one.scrape()
    assert (totals | {"queue": 1, "lag": 1, "load": 1, "db_in_flight": 1}).items() < page.items()
    one.kill()
    assert "queue" not in scrape(collector)


def test_a_worker_that_is_never_scraped_writes_by_itself_and_at_exit(
    bus, collector, fork, monkeypatch
):
    fork(bus.counter("requests").inc).leave()
    assert scrape(collector)["requests_total"] == 1
    monkeypatch.setattr(sharing, "INTERVAL", 0.01)
    fork(bus.counter("requests").inc)
    while scrape(collector)["requests_total"] != 2:
        time.sleep(0.01)


def test_a_killed_workers_gauges_go_though_a_child_of_its_own_lives(bus, collector, fork):
    def work():
        bus.gauge("queue").set(1)
        collector.flush()
        if not os.fork():
            theirs.send("forked")
            ours.close()
            theirs.poll(100)
            os._exit(0)

    ours, theirs = multiprocessing.Pipe()
    with ours, theirs:
        worker = fork(work)
        assert (ours.recv(), scrape(collector)["queue"]) == ("forked", 1)
        worker.kill()
        assert "queue" not in scrape(collector)


def test_the_folder_does_not_grow_with_the_workers_that_have_lived(bus, collector, fork, folder):
    def work():
        bus.counter("requests").inc()
        bus.gauge("memory", labels={"pid": os.getpid()}).set(1)
        collector.flush()

    sizes = []
    for _ in range(20):  # and nobody scrapes
        fork(work).kill()
        sizes.append(sum(file.stat().st_size for file in folder.iterdir()))
    assert len(os.listdir(folder)) == 3  # the totals, the last levels, and our own pipe
    assert max(sizes) < 1.2 * sizes[1]
    assert scrape(collector) == {"requests_total": 20}


def test_a_scrape_has_the_other_workers_write_first(bus, collector, fork, folder, monkeypatch):
    def work():
        PrometheusCollector(shared_dir=folder, bus=bus)
        bus.counter("requests").inc()

    monkeypatch.setattr(scrape_pipe, "_PATIENCE", 100)
    workers = [fork(work) for _ in range(3)]
    assert scrape(collector) == {"requests_total": 3}
    for worker in workers:
        worker.kill()
    assert scrape(collector) == {"requests_total": 3}
    assert len(list(folder.glob("*.pipe"))) == 1


def test_a_stopped_worker_holds_a_scrape_up_only_for_a_while(bus, collector, fork, folder):
    worker = fork(lambda: PrometheusCollector(shared_dir=folder, bus=bus))
    os.kill(worker.process.pid, signal.SIGSTOP)
    bus.counter("requests").inc()
    assert scrape(collector) == {"requests_total": 1}


def test_no_total_falls_while_workers_are_killed_at_any_moment(bus, collector, fork):
    def keep_recording():
        while True:
            bus.record("took", numbers.random())
            list(collector.collect())

    def work():
        bus.record("took", 0.1, labels={"idle": "yes"})
        collector.flush()
        threading.Thread(target=keep_recording, daemon=True).start()

    numbers, before = random.Random(0), {}
    bus.get_stat("took", unit="s")
    workers = [fork(work), fork(work)]
    for turn in range(12):
        for page in workers[0].scrape(), workers[1].scrape(), scrape(collector):
            assert all(page[name] >= value for name, value in before.items())
            before = {name: page[name] for name in page if name != "took_last"}
        workers[turn % 2].kill()
        workers[turn % 2] = fork(work)
    assert before["took_count yes"] == 13


def test_a_kill_between_adding_a_frame_and_deleting_it_doubles_nothing(bus, collector, fork):
    def work():
        def die_at_a_frame(self, name):
            if name.endswith(".samples"):
                os._exit(0)

        collector.flush()
        bus.counter("requests").inc(5)
        SharedDir._delete = die_at_a_frame
        collector.flush()

    with pytest.raises(EOFError):
        fork(work)
    assert scrape(collector)["requests_total"] == 5


def test_colliding_names_are_settled_alike_in_every_worker(bus, collector, fork):
    first = fork(lambda: (bus.counter("x.y").inc(1), scrape(collector)))
    second = fork(lambda: bus.counter("x_y").inc(2))
    assert second.scrape() == first.scrape()
    assert first.scrape()["x_y_total"] == 1


def test_earlier_samples_and_losses_count_and_a_second_collector_doubles_none(bus, folder):
    bus.counter("early").inc(3)
    with bus.register_event_handler(lambda event: 1 / 0):
        bus.emit("e")
    first, second = (PrometheusCollector(shared_dir=x, bus=bus) for x in (folder, f"{folder}/"))
    assert scrape(first) == scrape(second)
    assert sorted(scrape(first).values()) == [1, 3]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-9] + bytes(9)])
@pytest.mark.parametrize(("kind", "left"), [("samples", 1), ("levels", 3), ("totals", 2)])
def test_a_damaged_file_fails_no_scrape_and_is_reported(
    bus, collector, folder, caplog, kind, left, damage
):
    other = mon.Bus()
    writer = PrometheusCollector(shared_dir=folder, bus=other)
    other.gauge("queue").set(1)
    for amount in (1, 2):
        other.counter("requests").inc(amount)
        writer.flush()
    writer._sharing._hold_pipe(None)  # or it would write its levels anew
    [file] = folder.glob(f"*.{kind}")
    file.write_bytes(damage(file.read_bytes()))
    (folder / "notes.samples").write_text("not ours")
    assert scrape(collector)["requests_total"] == left
    assert f"{file.name}' is damaged" in caplog.text
    assert (folder / "notes.samples").exists()


def test_samples_wait_out_a_full_disk(bus, collector, caplog, monkeypatch):
    def refuse(*args, **options):
        raise OSError(28, "No space left on device")

    bus.counter("requests").inc(1)
    scrape(collector)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        bus.counter("requests").inc(2)
        assert scrape(collector)["requests_total"] == 1
    assert scrape(collector)["requests_total"] == 3
    assert "No space left" in caplog.text


def test_a_stopped_holder_of_the_lock_fails_no_scrape_and_is_reported(
    bus, collector, folder, caplog, monkeypatch
):
    bus.counter("requests").inc(1)
    scrape(collector)
    fd = os.open(folder, os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    bus.counter("requests").inc(2)
    collector.flush()
    monkeypatch.setattr(sharing, "_PATIENCE", 0.01)
    assert scrape(collector)["requests_total"] == 1
    assert "another process has kept it locked" in caplog.text
    os.close(fd)
    monkeypatch.setattr(sharing, "_PATIENCE", 100)
    assert scrape(collector)["requests_total"] == 3


def test_the_folder_is_private_also_after_it_has_been_deleted(bus, collector, folder):
    bus.gauge("queue").set(1)
    scrape(collector)
    for file in folder.iterdir():
        file.unlink()
    folder.rmdir()
    assert scrape(collector)["queue"] == 1
    assert {stat.S_IMODE(x.stat().st_mode) & 0o077 for x in [folder, *folder.iterdir()]} == {0}
    folder.chmod(0o775)
    for refused in (lambda: scrape(collector), lambda: PrometheusCollector(shared_dir=folder)):
        with pytest.raises(PermissionError, match=r"other users can write to .*metrics"):
            refused()


def test_a_pools_samples_count_once_though_its_workers_send_them_to_their_parent(
    run_python, collector
):
    run_python("""
        import multiprocessing, asyncmon as mon
        from asyncmon.sinks import PrometheusCollector
        from asyncmon.training import worker_initializer
        collector = PrometheusCollector(shared_dir="metrics")
        def work():
            mon.counter("jobs").inc()
            collector.flush()
            mon.counter("jobs").inc()
        pool = multiprocessing.get_context("fork").Pool(1, worker_initializer())
        pool.apply(work)
        pool.close(); pool.join()
    """)
    assert scrape(collector)["jobs_total"] == 2


def test_a_worker_withdraws_its_gauges_once_its_parent_shares_them(run_python):
    done = run_python("""
        import multiprocessing, time, asyncmon as mon
        from asyncmon.sinks import PrometheusCollector
        from asyncmon.remote._shared_dir import sharing
        from asyncmon.training import worker_initializer
        sharing._PATIENCE = 100
        collector, initialize = PrometheusCollector(shared_dir="metrics"), worker_initializer()
        def start():
            mon.gauge("queue").set(100)
            collector.flush()  # as a slow start would
            initialize()
        def work():
            mon.gauge("queue").set(1)
            collector.flush()
        with multiprocessing.get_context("fork").Pool(1, start) as pool:
            pool.apply(work)
            while [x.value for x in mon.collect() if x.name == "queue"] != [1]:
                time.sleep(0.01)
            print(*[x.samples[0].value for x in collector.collect() if x.name == "asyncmon_queue"])
    """)
    assert float(done.stdout) == 1


def test_processes_that_start_apart_share_a_folder(run_python, collector):
    for _ in range(2):
        run_python("""
            import asyncmon as mon
            from asyncmon.sinks import PrometheusCollector
            PrometheusCollector(shared_dir="metrics")
            with mon.timer("job"): pass
        """)
    assert scrape(collector)["job_seconds_count"] == 2


def test_a_host_that_closes_all_descriptors_keeps_the_files_that_it_opens_next(run_python):
    done = run_python("""
        import os, asyncmon as mon
        from asyncmon.sinks import PrometheusCollector
        from asyncmon.remote._shared_dir import sharing
        sharing.INTERVAL = 1000
        collector = PrometheusCollector(shared_dir="shared")
        mon.gauge("level").set(1)
        collector.flush()
        os.closerange(3, 2048)
        files = [open(f"{number}.txt", "w+") for number in range(20)]
        mon.gauge("level").set(2)
        print([sample.value for family in collector.collect() for sample in family.samples])
        for file in files:
            file.write("mine")
            file.seek(0)
        print({file.read() for file in files})
    """)
    assert done.stdout == "[2.0]\n{'mine'}\n"
