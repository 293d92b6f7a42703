"""A stream of messages from each rank to rank 0, through four keys a rank of the job's store.

A rank greets in its `mail` key. Rank 0 answers by giving it a `turn`, and the rank then fills its
mail, which rank 0 empties before it gives the next turn. A rank that leaves puts what it still has
in `last`, for which it needs no turn. The fourth key, `joined`, counts the rank's merges.

Invariant: no call waits for a peer, and each key has one writer at a time. A store may outlive a
restart of the job, so every value names its writer and its reader by random ids, and what an
earlier attempt left behind is never taken for news.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from asyncmon._runtime import identity
from asyncmon.remote._messages import MessageReader, with_length

Store = Any  # torch.distributed's

STORE_METHODS = ("check", "compare_set", "delete_key", "multi_get", "multi_set", "set")
MAX_WAITING = 32 * 2**20  # bytes that a rank keeps for a rank 0 that is behind

_MAX_VALUE = 4 * 2**20  # TCPStore refuses 8 MiB
_MAX_FETCH = 128 * 2**20  # from all ranks together
_RANKS_A_CALL = 32  # TCPStore's time for one call grows faster than its number of keys
_EMPTY = b"-"


class _Value(msgspec.Struct, array_like=True):
    writer: bytes
    reader: bytes  # until a rank has had a turn, it can name only the launcher's attempt
    turn: int = 0
    data: memoryview = memoryview(b"")
    has_failed: bool = False


class News(NamedTuple):
    rank: int
    messages: list[memoryview]
    has_left: bool = False
    has_failed: bool = False


_encode = msgspec.msgpack.encode
_decoder = msgspec.msgpack.Decoder(_Value)


class RevocableStore:
    """A store that can be taken away from the thread that uses it.

    A thread that returns from a call of torch's while the interpreter shuts down aborts the
    process. So one that nobody waits for any more must start no call.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.is_revoked = False

    def __getattr__(self, method: str) -> Any:
        if self.is_revoked:
            raise TimeoutError("it did not answer in time")
        return getattr(self.store, method)


def first_line(error: Exception) -> str:
    """What a store's error says, without the C++ stack that torch adds."""
    return str(error).partition("\n")[0]


def join(store: Store, rank: int) -> str:
    """The prefix of this merge's keys. The nth call in each rank's process gives the same one."""
    key = f"asyncmon/joined/{rank}"
    me = identity.token().encode()
    process, _, count = _read(store, key).partition(b" ")
    number = int(count) + 1 if process == me else 1
    store.set(key, b"%s %d" % (me, number))
    return f"asyncmon/{number}"


class StoreSender:
    """Any rank's end."""

    def __init__(self, store: Store, prefix: str, rank: int, world_size: int) -> None:
        self._store = store
        self._turn_key = _key(prefix, "turn", rank)
        self._mail_key = _key(prefix, "mail", rank)
        self._last_key = _key(prefix, "last", rank)
        self._portion = min(_MAX_VALUE, _MAX_FETCH // world_size)  # bytes that it sends in a turn
        self._id = os.urandom(8)
        self._reader = _attempt()  # rank 0's id, once that is known
        self._turn = 0  # the latest that it has taken
        self.waiting = bytearray()
        greeting = _encode(_Value(self._id, self._reader))
        store.multi_set([self._last_key, self._mail_key], [_EMPTY, greeting])

    def put(self, message: bytes) -> bool:
        """Keep it for `send`. False if there is no room."""
        has_room = len(self.waiting) < MAX_WAITING
        if has_room:
            self.waiting += with_length(message)
        return has_room

    def send(self) -> None:
        """Hand over some of what waits, if it is this rank's turn."""
        if self.waiting and self._take_turn():
            self._write(self._mail_key)

    def has_reader(self) -> bool:
        """Whether rank 0 has answered its greeting."""
        return self._turn > 0

    def can_leave(self) -> bool:
        """Whether all that waits fits into its last value."""
        return len(self.waiting) <= self._portion

    def leave(self, has_failed: bool) -> None:
        self._take_turn()  # to learn rank 0's id
        self._write(self._last_key, has_failed)
        self._store.check([self._last_key])  # `set` does not wait for the store's answer

    def _take_turn(self) -> bool:
        turn = _decode(_read(self._store, self._turn_key))
        if turn is None or turn.reader != self._id or turn.turn <= self._turn:
            return False
        self._reader = turn.writer
        self._turn = turn.turn
        return True

    def _write(self, key: str, has_failed: bool = False) -> None:
        data = memoryview(self.waiting[: self._portion])
        self._store.set(key, _encode(_Value(self._id, self._reader, self._turn, data, has_failed)))
        del self.waiting[: self._portion]


class _RankStream:
    """What rank 0 knows of one rank that has greeted it."""

    def __init__(self, writer: bytes) -> None:
        self.writer = writer
        self.turn = 1  # the latest that it was given
        self.has_left = False
        self.messages = MessageReader()


class StoreReceiver:
    """Rank 0's end."""

    def __init__(self, store: Store, prefix: str, world_size: int) -> None:
        self._store = store
        self._id = os.urandom(8)
        self._attempt = _attempt()
        self._turn_keys = [_key(prefix, "turn", rank) for rank in range(world_size)]
        self._mail_keys = [_key(prefix, "mail", rank) for rank in range(world_size)]
        self._last_keys = [_key(prefix, "last", rank) for rank in range(world_size)]
        self._streams: dict[int, _RankStream] = {}
        for key in self._last_keys + self._mail_keys:  # `multi_get` would wait for a missing key
            _read(store, key)

    def fetch(self) -> Iterator[News]:
        """What the ranks have sent since the last call. It gives them their next turns."""
        for first in range(0, len(self._last_keys), _RANKS_A_CALL):
            group = slice(first, first + _RANKS_A_CALL)
            # `last` is read first, so any mail that was sent before it is seen too.
            values = self._store.multi_get(self._last_keys[group] + self._mail_keys[group])
            half = len(values) // 2
            pairs = zip(values[:half], values[half:], strict=True)
            writes: dict[str, bytes] = {}
            for rank, (last, mail) in enumerate(pairs, first):
                if mail != _EMPTY or last != _EMPTY:
                    yield from self._news_of(rank, _decode(mail), _decode(last), writes)
            if writes:
                self._store.multi_set(list(writes), list(writes.values()))

    def greeted_by(self) -> set[int]:
        return set(self._streams)

    def delete_keys(self) -> None:
        for key in self._turn_keys + self._mail_keys + self._last_keys:
            self._store.delete_key(key)

    def _news_of(
        self, rank: int, mail: _Value | None, last: _Value | None, writes: dict[str, bytes]
    ) -> Iterator[News]:
        """The news in a rank's two values. Its answers are added to `writes`."""
        stream = self._streams.get(rank)
        known_writer = stream.writer if stream else None
        if mail and mail.turn == 0 and mail.writer != known_writer:  # a greeting
            stream = _RankStream(mail.writer)
            self._streams[rank] = stream
            writes[self._turn_keys[rank]] = _encode(_Value(self._id, stream.writer, stream.turn))
        if stream is None or stream.has_left:
            return
        awaited = stream.writer, self._id, stream.turn
        if mail and (mail.writer, mail.reader, mail.turn) == awaited:
            stream.turn += 1
            writes[self._mail_keys[rank]] = _EMPTY
            writes[self._turn_keys[rank]] = _encode(_Value(self._id, stream.writer, stream.turn))
            yield News(rank, stream.messages.feed(mail.data))
        if last and last.writer == stream.writer and last.reader in (self._id, self._attempt):
            stream.has_left = True
            writes[self._last_keys[rank]] = _EMPTY
            messages = stream.messages.feed(last.data)
            yield News(rank, messages, has_left=True, has_failed=last.has_failed)


def _key(prefix: str, kind: str, rank: int) -> str:
    return f"{prefix}/{kind}/{rank}"


def _read(store: Store, key: str) -> bytes:
    """The key's value. Unlike `get`, it makes a missing key rather than wait for it."""
    value: bytes = store.compare_set(key, "", _EMPTY)
    return value


def _decode(value: bytes) -> _Value | None:
    if value == _EMPTY:
        return None
    try:
        return _decoder.decode(value)
    except msgspec.DecodeError:  # of another version; that rank is then named as missing
        return None


def _attempt() -> bytes:
    # It cannot be part of the keys: after a change of hosts, their agents' counts differ.
    return os.fsencode("attempt " + identity.agents_restarts())
