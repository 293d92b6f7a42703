"""Telling a process that waits for work from one that waits for an answer."""

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._state.format import Position, ProcessState
from asyncmon._state.waiters import Waiter

_SERVERS = {"accept", "serve_forever", "serve_listeners", "wait_for_termination"}
_FOR_A_PERSON = {"input", "pause"}
# By the start of a module's name, the calls in which a broker's client waits for its next message.
_CONSUMERS = {
    "aio_pika.": {"__anext__"},
    "aiohttp.client_ws": {"receive"},
    "aiokafka.": {"__anext__", "getone"},
    "aiomqtt.": {"__anext__"},
    "kombu.": {"drain_events"},
    "nats.": {"__anext__", "next_msg"},
    "paho.": {"loop_forever"},
    "pika.": {"consume", "start_consuming"},
    "psycopg.": {"notifies"},
    "redis.": {"get_message", "listen"},
    "websocket.": {"recv", "run_forever"},
    "websockets.": {"recv"},
}
# An asynchronous client has no frame of these, so they go by the user's line.
_REDIS_POPS = {"blmove", "blmpop", "blpop", "brpop", "brpoplpush", "bzpopmax", "bzpopmin"}
_REDIS_READS = {"xread", "xreadgroup"}
_CLIENTS = ("aiohttp.client", "grpc._channel", "http.client", "httpcore", "httpx", "urllib")
_HANDLING = ("aiohttp.web_protocol", "hypercorn.asyncio.task_group", "uvicorn.protocols")
_SOCKET_CALLS = {"connect", "recv", "recv_into", "sendall", "sock_recv"}


def waits_for_work(waiter: Waiter) -> bool:
    """As a server, a broker's client and a prompt do."""
    site = waiter.site
    functions = {site.verb, *(line.function for line in site.below)}
    is_prompt = not waiter.stack.lines or "stdin" in site.call
    is_named = not functions.isdisjoint(_SERVERS | _FOR_A_PERSON | _REDIS_POPS | _REDIS_READS)
    return is_prompt or is_named or any(map(_is_consumers, site.below))


def listens(state: ProcessState) -> bool:
    """On a port, or to a broker through some thread, which may be a library's own."""
    lines = (line for position in state.positions for line in position.lines)
    return bool(state.ties.ports) or any(map(_is_consumers, lines))


def are_ports_served_aside(state: ProcessState) -> bool:
    """Whether each has a library's thread, so that no request comes to the main one."""
    return state.ties.ports <= sum(one.count for one in state.positions if _is_librarys_server(one))


def is_handler(waiter: Waiter) -> bool:
    """Whether it is one of many that serve a request each."""
    lines = waiter.stack.lines
    is_in_server = any(line.module.startswith(_HANDLING) for line in lines)
    return is_in_server or any(line.function == "process_request_thread" for line in lines)


def is_in_client(waiter: Waiter) -> bool:
    return any(line.module.startswith(_CLIENTS) for line in waiter.site.below)


def is_on_network(waiter: Waiter) -> bool:
    """So that it is not reading a subprocess's pipe."""
    is_in_socket = any(line.module in ("socket", "ssl") for line in waiter.site.below)
    return is_in_socket or waiter.site.verb in _SOCKET_CALLS or is_in_client(waiter)


def _is_consumers(line: CodeLine) -> bool:
    consumers = _CONSUMERS.items()
    return any(line.function in names and line.module.startswith(one) for one, names in consumers)


def _is_librarys_server(position: Position) -> bool:
    """A thread with none of the user's code, such as that of a port for metrics."""
    is_users = any(line.source is not None for line in position.lines)
    is_serving = any(line.function in _SERVERS for line in position.lines)
    return position.actor == "thread" and is_serving and not is_users
