"""Lines of bytes from each rank to rank 0, through three keys a rank of the job's store.

Rank 0 sets a rank's `turn`. The rank deletes that and fills its `mail`, which rank 0 empties
before it sets `turn` again. So each key has one writer at a time, and no call waits for a peer.
A rank that leaves puts what it still has in `last`, for which it needs no turn.
"""

from collections.abc import Iterator
from typing import Any

Store = Any  # torch.distributed's

MAX_WAITING = 32 * 2**20  # bytes that a rank keeps for a rank 0 that is behind

_MAX_VALUE = 4 * 2**20  # TCPStore refuses 8 MiB
_MAX_FETCH = 64 * 2**20  # from all ranks together
_EMPTY, _FULL = b"-", b"+"  # a value's first byte


class Lease:
    """A store that can be taken away from the thread that uses it.

    A thread that returns from a call of torch's while the interpreter shuts down aborts the
    process. So one that nobody waits for any more must start no call.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.is_over = store, False

    def __getattr__(self, method: str) -> Any:
        if self.is_over:
            raise TimeoutError("it did not answer in time")
        return getattr(self.store, method)


def join(store: Store, rank: int) -> str:
    """The prefix of this merge's keys. Each rank's nth call gives the same one."""
    return f"asyncmon/{store.add(f'asyncmon/joined/{rank}', 1)}"


class Outbox:
    def __init__(self, store: Store, prefix: str, rank: int, world_size: int) -> None:
        self._store, self._prefix, self._rank = store, prefix, rank
        self._portion = min(_MAX_VALUE, _MAX_FETCH // world_size)
        self.waiting = bytearray()

    def put(self, line: bytes) -> bool:
        """False if there is no room."""
        has_room = len(self.waiting) < MAX_WAITING
        if has_room:
            self.waiting += line + b"\n"
        return has_room

    def send(self) -> None:
        if self.waiting and self._store.delete_key(f"{self._prefix}/turn/{self._rank}"):
            self._write("mail")

    def can_leave(self) -> bool:
        return len(self.waiting) <= self._portion

    def leave(self) -> None:
        self._store.check([self._write("last")])  # `set` does not wait for the store's answer

    def _write(self, kind: str) -> str:
        key = f"{self._prefix}/{kind}/{self._rank}"
        self._store.set(key, _FULL + bytes(self.waiting[: self._portion]))
        del self.waiting[: self._portion]
        return key


class Inbox:
    def __init__(self, store: Store, prefix: str, world_size: int) -> None:
        self._store, self._prefix, self._world_size = store, prefix, world_size
        self._partial = dict.fromkeys(range(world_size), b"")  # of the ranks that have not left
        for key in self._keys("last", list(self._partial)):  # reading a missing key would wait
            store.compare_set(key, "", _EMPTY)
        self._give_turns(list(self._partial))

    def fetch(self) -> Iterator[tuple[int, list[bytes], bool]]:
        """For each rank with news: the rank, its whole lines, and whether it has left."""
        if not (ranks := list(self._partial)):
            return
        # `last` is read first, so any mail that was sent before it is seen too.
        values = self._store.multi_get(self._keys("last", ranks) + self._keys("mail", ranks))
        mails = values[len(ranks) :]
        self._give_turns([rank for rank, mail in zip(ranks, mails, strict=True) if mail != _EMPTY])
        for rank, last, mail in zip(ranks, values, mails, strict=False):
            if mail != _EMPTY or last != _EMPTY:
                *lines, rest = (self._partial.pop(rank) + mail[1:] + last[1:]).split(b"\n")
                if last == _EMPTY:
                    self._partial[rank] = rest
                yield rank, lines, last != _EMPTY

    def delete_keys(self) -> None:
        for kind in ("turn", "mail", "last"):
            for key in self._keys(kind, list(range(self._world_size))):
                self._store.delete_key(key)

    def _keys(self, kind: str, ranks: list[int]) -> list[str]:
        return [f"{self._prefix}/{kind}/{rank}" for rank in ranks]

    def _give_turns(self, ranks: list[int]) -> None:
        if ranks:
            keys = self._keys("mail", ranks) + self._keys("turn", ranks)
            self._store.multi_set(keys, [_EMPTY] * len(keys))
