"""The arrows of a trace: one from a block to each other track that has blocks inside it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

_MAX_BLOCKS = 10_000  # that are remembered
_MAX_ARROWS = 1000  # from one block, which may be around a whole program


class Placed(NamedTuple):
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


class _Block:
    __slots__ = ("children", "placed")

    def __init__(self) -> None:
        self.placed: Placed | None = None  # once it has ended
        self.children: dict[int, tuple[int, Placed]] = {}  # the first on each track, with its id


class Arrows:
    """A block has a track only once it has ended, so an arrow waits for the later of its ends."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, _Block] = OrderedDict()

    def name_of(self, span_id: int | None) -> str | None:
        """The name of a block that has ended."""
        block = None if span_id is None else self._blocks.get(span_id)
        return block.placed.name if block and block.placed else None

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

    def _block(self, span_id: int) -> _Block:
        block = self._blocks.setdefault(span_id, _Block())
        self._blocks.move_to_end(span_id)
        if len(self._blocks) > _MAX_BLOCKS:
            self._blocks.popitem(last=False)
        return block


def _between(parent: Placed, child_id: int, child: Placed) -> Iterator[Arrow]:
    # It leaves at the parent's start. At the child's start, a sibling may be on top of the parent.
    if parent.track != child.track:
        yield Arrow(child_id, parent.track, parent.start_ns, child.track, child.start_ns)
