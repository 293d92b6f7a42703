"""A count and a weak set that need no lock, with or without the GIL."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class AtomicCount(itertools.count):  # type: ignore[type-arg]
    """`next(count)` adds one, and returns the value before."""

    def add(self, amount: int) -> None:
        if amount == 1:
            next(self)
        else:
            deque(itertools.islice(self, amount), maxlen=0)

    @property
    def value(self) -> int:
        # Its repr, such as "AtomicCount(7)", is the only way to look without counting.
        _, _, rest = repr(self).partition("(")
        return int(rest[:-1])


class OrderedWeakSet(Generic[T]):
    """Any thread may change it while another iterates."""

    def __init__(self) -> None:
        self._refs: dict[weakref.ref[T], None] = {}

    def add(self, member: T) -> None:
        # The callback is written in C, so Ctrl-C cannot land in it and be swallowed.
        self._refs[weakref.ref(member, self._refs.pop)] = None

    def __len__(self) -> int:
        return len(self._refs)

    def __iter__(self) -> Iterator[T]:
        # `list` is atomic. `dict.copy` is not: on Python 3.11 it can start a garbage collection.
        refs = list(self._refs)
        return iter([member for ref in refs if (member := ref()) is not None])
