"""The arrows of a trace: one from a block to each other track that has blocks inside it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

_MAX_BLOCKS = 10_000  # that are remembered
_MAX_ARROWS = 1000  # from one block, which may be around a whole program


class Placed(NamedTuple):
    """A block that has ended, and where it is drawn."""

    name: str
    track: int
    start_ns: int
    end_ns: int


class Arrow(NamedTuple):
    id: int
    from_track: int
    from_ns: int
    to_track: int
    to_ns: int


class _Relations:
    """What is known of one block, and of the blocks inside it."""

    __slots__ = ("children", "placed")

    def __init__(self) -> None:
        self.placed: Placed | None = None  # once it has ended
        self.children: dict[int, tuple[int, Placed]] = {}  # the first on each track, with its id


class Arrows:
    """Finds the arrows. A block has a track only once it has ended, so each waits for both ends."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, _Relations] = OrderedDict()

    def name_of(self, span_id: int | None) -> str | None:
        """The name of a block that has ended."""
        if span_id is None:
            return None
        block = self._blocks.get(span_id)
        if block is None or block.placed is None:
            return None
        return block.placed.name

    def add(self, span_id: int | None, parent_id: int | None, placed: Placed) -> Iterator[Arrow]:
        """The arrows that can be drawn now that this block has ended."""
        if span_id is None:
            return
        block = self._block(span_id)
        block.placed = placed
        for child_id, child in block.children.values():
            yield from _between(placed, child_id, child)
        if parent_id is None:
            return
        parent = self._block(parent_id)
        if placed.track not in parent.children and len(parent.children) < _MAX_ARROWS:
            parent.children[placed.track] = span_id, placed
            if parent.placed is not None:
                yield from _between(parent.placed, span_id, placed)

    def _block(self, span_id: int) -> _Relations:
        block = self._blocks.setdefault(span_id, _Relations())
        self._blocks.move_to_end(span_id)
        if len(self._blocks) > _MAX_BLOCKS:
            self._blocks.popitem(last=False)
        return block


def _between(parent: Placed, child_id: int, child: Placed) -> Iterator[Arrow]:
    # It leaves at the parent's start. At the child's start, a sibling may be on top of the parent.
    if parent.track != child.track:
        yield Arrow(child_id, parent.track, parent.start_ns, child.track, child.start_ns)
