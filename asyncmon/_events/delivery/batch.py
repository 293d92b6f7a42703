"""Events that travel as one item, and are made only for a handler that wants them."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeVar

from asyncmon._events.event import Event
from asyncmon._events.matching import Topic

F = TypeVar("F", bound=Callable[..., Any])


class Batch(Protocol):
    """What delivery needs to know of events that travel together, such as closed windows."""

    def __len__(self) -> int: ...
    def topics(self) -> Sequence[Topic]: ...
    def event(self, index: int) -> Event: ...
    def select(self, indexes: Sequence[int]) -> Self: ...


def takes_batches(handle_batch: F) -> F:
    """Mark a queued handler's `handle_batch` as one whose list may hold whole batches.

    The mark is on the function, so a subclass that overrides it gets plain events again.
    """
    vars(handle_batch)["takes_batches"] = True
    return handle_batch


def is_marked(handle_batch: object) -> bool:
    return getattr(handle_batch, "takes_batches", None) is True
