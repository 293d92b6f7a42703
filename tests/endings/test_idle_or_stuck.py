"""Standstills that differ only in what is waited for, from states that are written by hand."""

import msgspec
import pytest

pytest.importorskip("fcntl")

from asyncmon import runs
from asyncmon._probes.sampling.window import CodeLine, Source
from asyncmon._state.causes import cause_in
from asyncmon._state.format import Children, Death, Position, ProcessState, Ties
from tests.endings.ranks import own
from tests.runs import planted

ALONE = {"silence": 600, "workers": None, "subprocesses": None}


def library(module, function):
    return CodeLine(f"/site-packages/{module}.py", module, 1, function, None)


def at(actor, *lines, end=""):
    return Position("awaiting" if "task" in actor else "waiting", actor, 1, 600, lines, end)


def stuck_line(*positions, deaths=(), rank=None, **ties):
    state = ProcessState(
        format="asyncmon.state",
        version=1,
        run_id="a",
        attempt=1,
        host="node",
        pid=1,
        pid_space="node",
        time_ns=1,
        monotonic_ns=1,
        quiet=600,
        deaths=deaths,
        rank=rank,
        positions=positions,
        ties=Ties(**ALONE | ties),
    )
    cause = cause_in(state, (), 60)
    return cause and cause.place.line


IN_REQUEST = at("main thread", own("main", 7, "requests.get"), library("http.client", "begin"))
AT_EVENT = at("main thread", own("main", 7, "done.wait"), library("threading", "Event.wait"))
MQTT_THREAD = at("thread", library("paho.mqtt.client", "Client.loop_forever"))


@pytest.mark.parametrize(
    ("module", "function", "line"),
    [
        ("pika.adapters.blocking_connection", "BlockingChannel.start_consuming", None),
        ("pika.adapters.blocking_connection", "BlockingChannel.basic_publish", 7),
        ("websockets.sync.connection", "Connection.recv", None),
        ("multiplexer", "Connection.recv", 7),
    ],
)
def test_a_brokers_client_is_idle_only_while_it_waits_for_a_message(module, function, line):
    assert stuck_line(at("main thread", own("main", 7), library(module, function))) == line


def test_a_librarys_thread_that_consumes_excuses_an_event_and_no_request():
    assert (stuck_line(AT_EVENT), stuck_line(AT_EVENT, MQTT_THREAD)) == (7, None)
    assert stuck_line(IN_REQUEST, MQTT_THREAD) == 7


def test_the_stuck_consumer_is_named_and_not_the_idle_ones():
    main = at("main task", own("main", 9, "asyncio.gather"), end="tasks")
    idle = at("task", own("consume", 4, "redis.brpop"), library("redis.client", "execute_command"))
    stuck = at("task", own("consume", 5, "session.get"), library("aiohttp.client", "_request"))
    assert (stuck_line(main, idle), stuck_line(main, idle, stuck)) == (None, 5)


def test_only_a_subprocess_that_computes_may_be_what_a_request_waits_for():
    assert stuck_line(IN_REQUEST, subprocesses=Children(still=0, quiet=600)) == 7
    assert stuck_line(IN_REQUEST, subprocesses=Children(still=0, quiet=0)) is None


def test_a_death_ends_the_idleness_only_of_a_queue_that_nobody_is_left_to_fill():
    def reader(fills):
        line = CodeLine("/job/train.py", "__main__", 4, "read", Source(call="input", fills=fills))
        return at("thread", line)

    main = at("main thread", own("main", 7, "jobs.get"), library("queue", "Queue.get"))
    deaths = (Death("thread", "KeyError", "/job/train.py", 2),)
    assert stuck_line(main, reader(fills=True), deaths=deaths) is None
    assert stuck_line(main, reader(fills=False), deaths=deaths) == 2


SERVER = at("thread", library("socketserver", "BaseServer.serve_forever"))
READER = at("thread", own("fetch", 4, "connection.recv"))
FILL = CodeLine("/job/train.py", "__main__", 5, "fill", Source(call="connection.recv", fills=True))
AT_JOIN = at("main thread", own("main", 9, "thread.join"), library("threading", "Thread.join"))
AT_QUEUE = at("main thread", own("main", 9, "jobs.get"), library("queue", "Queue.get"))


def joined(thread):
    return msgspec.structs.replace(thread, is_joined=True)


def test_beside_a_port_only_the_thread_that_is_joined_counts():
    assert stuck_line(AT_JOIN, SERVER, joined(READER), ports=1) == 4
    assert stuck_line(AT_JOIN, joined(SERVER), READER, ports=1) is None
    assert stuck_line(AT_JOIN, SERVER, READER, ports=1) is None  # it is not known which


@pytest.mark.parametrize("deaths", [(), (Death("thread", "KeyError", "/job/train.py", 2),)])
def test_beside_a_port_a_stuck_filler_of_the_queue_is_named(deaths):
    assert stuck_line(AT_QUEUE, SERVER, READER, at("thread", FILL), ports=1, deaths=deaths) == 5


def test_beside_a_port_a_queue_may_be_for_requests_whoever_else_reads():
    handler = at("thread", library("socketserver", "ThreadingMixIn.process_request_thread"), FILL)
    assert stuck_line(AT_QUEUE, SERVER, READER, handler, ports=1) is None


def test_a_servers_only_thread_is_stuck_in_a_request_of_its_own():
    handle = library("socketserver", "BaseServer.serve_forever"), *IN_REQUEST.lines
    assert stuck_line(at("main thread", own("main", 2), *handle), ports=1) == 7


REQUEST = own("fetch", 3, "requests.get"), library("http.client", "begin")
AT_RESULT = at("main thread", own("main", 9, "result"), library("concurrent", "Future.result"))
AT_LOCK = at("main thread", own("main", 9, "slots.acquire"))
AT_GATHER = at("main task", own("main", 9, "asyncio.gather"), end="tasks")


@pytest.mark.parametrize("main", [AT_QUEUE, AT_RESULT, AT_LOCK])
def test_a_stuck_request_is_named_where_whom_it_waits_for_is_not_seen(main):
    assert stuck_line(main, SERVER, READER, at("thread", *REQUEST), ports=1) == 3
    assert stuck_line(main, SERVER, READER, ports=1) is None


@pytest.mark.parametrize(("main", "actor"), [(AT_RESULT, "worker"), (AT_GATHER, "task")])
def test_beside_a_port_the_read_of_a_worker_or_a_gathered_task_is_named(main, actor):
    read = at(actor, own("fetch", 6, "loop.sock_recv"))
    assert stuck_line(main, SERVER, READER, read, ports=1) == 6


def test_a_server_on_a_joined_thread_is_idle_though_one_request_is_stuck():
    loop = joined(at("thread", own("serve", 2, "asyncio.run"), end="loop"))
    handler = at("task", library("aiohttp.web_protocol", "_handle_request"), *REQUEST)
    assert stuck_line(AT_JOIN, loop, AT_GATHER, handler, ports=1) is None
    assert stuck_line(AT_JOIN, loop, AT_GATHER, at("task", *REQUEST), ports=1) == 3


def test_a_joined_consumer_is_named_and_not_a_reader_beside_it():
    consumer = at("thread", own("consume", 2, "jobs.get"), library("queue", "Queue.get"))
    assert stuck_line(AT_JOIN, joined(consumer), READER) == 2


def test_a_loop_that_is_caught_as_it_wakes_up_hides_no_stuck_task():
    calls = library("asyncio.base_events", "_run_once"), library("asyncio.events", "Handle._run")
    loop = Position("running", "main thread", 1, 0, (own("main", 1), *calls), is_on_loop=True)
    assert stuck_line(loop, AT_GATHER, at("task", *REQUEST)) == 3


def in_while(call):
    return CodeLine("/job/train.py", "__main__", 8, "poll", Source(call=call, within=("while",)))


@pytest.mark.parametrize(
    ("call", "module", "function"),
    [
        ("stop.wait", "threading", "Event.wait"),
        ("stop.wait", "multiprocessing.synchronize", "Event.wait"),
        ("jobs.get", "queue", "Queue.get"),
    ],
)
def test_a_wait_in_a_loop_polls_only_if_it_has_a_time_out(call, module, function):
    main = at("main thread", in_while(call), library(module, function))
    assert stuck_line(main) == 8
    assert stuck_line(msgspec.structs.replace(main, is_timed=True)) is None


def test_a_prompt_in_another_thread_excuses_no_stuck_one_that_is_joined():
    prompt = at("thread", own("keys", 2, "input"))
    assert stuck_line(AT_JOIN, prompt, joined(READER)) == 4
    assert stuck_line(AT_JOIN, joined(prompt), READER) is None


def test_a_child_that_listens_is_a_server_unless_it_is_a_ranks():
    main = at("main thread", own("main", 7, "run"), library("subprocess", "Popen.wait"))
    child = Children(still=600, quiet=600, listen=True)
    assert stuck_line(main, subprocesses=child) is None
    assert stuck_line(main, subprocesses=child, rank=0) == 7


def test_a_killed_plain_loop_that_made_no_call_may_have_been_over_or_stuck(tmp_path):
    fields = {"id": 1, "timer": "train/step", "age": 60.0, "file": "train.py", "line": 9}
    stall = planted.event("asyncmon.stall", 70, 4, **fields, is_tentative=True)
    planted.write(tmp_path / "a.jsonl", [planted.start(), stall])
    run = runs.load(tmp_path)
    assert [finding.code for finding in run.findings] == ["unfinished"]
    assert run.warnings == [
        "The training loop made no call for over 1.00 min, at train.py:9. "
        "It may be over, or stuck there."
    ]
