"""What a report is made of: a list of sections, each a table or a paragraph.

They hold users' text as it came. Each drawer escapes it, and leaves out a section that is empty.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

Tone = Literal["good", "bad", "faint", "trend"]


class Marked(NamedTuple):
    """A cell that stands out. As a `str` it is its text, like any other cell."""

    text: str
    tone: Tone

    def __str__(self) -> str:
        return self.text


TableCell = str | Marked


@dataclass(frozen=True)
class TextTable:
    """Rows that begin with their name, and go on with a cell for each of `columns`."""

    title: str
    """It stands above the rows' names."""
    columns: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    words: Collection[str] = ()
    """The columns that hold words, which may wrap. A number never does."""
    spare: Sequence[str] = ()
    """The columns to leave out, in this order, where there is no room."""
    most_rows: int | None = 30
    """How many rows are worth a place on a screen. None for all."""
    is_newest_last: bool = False
    """Then it is the last rows that stay when it is shortened."""

    @property
    def is_empty(self) -> bool:
        return not self.rows

    @property
    def headings(self) -> list[str]:
        return [self.title, *self.columns]

    def holds_words(self, index: int) -> bool:
        """Whether the cells at this place in a row go to the left."""
        return index == 0 or self.columns[index - 1] in self.words

    def without(self, columns: Collection[str]) -> Self:
        kept = [index for index, name in enumerate(self.columns, 1) if name not in columns]
        rows = [[row[index] for index in (0, *kept)] for row in self.rows]
        names = [name for name in self.columns if name not in columns]
        return replace(self, columns=names, rows=rows)

    def shortened(self, most: int | None = None) -> Self:
        """With no more rows than `most` or `most_rows`, and a title that says so."""
        length = len(self.rows[: self.most_rows][:most])
        if length == len(self.rows):
            return self
        rows = self.rows[-length:] if self.is_newest_last else self.rows[:length]
        title = f"{self.title} ({length:,} of {len(self.rows):,})"
        return replace(self, title=title, rows=rows)


class Sentence(NamedTuple):
    text: str
    kind: Literal["heading", "fact", "bottleneck", "finding", "warning"] = "fact"
    lead: str | None = None
    """What comes before a colon, such as a run's name or a finding's code."""
    tone: Tone | None = None

    def __str__(self) -> str:
        return self.text if self.lead is None else self.lead + ": " + self.text


@dataclass(frozen=True)
class Paragraph:
    """Sentences, each on a line of its own."""

    sentences: Sequence[Sentence]

    @property
    def is_empty(self) -> bool:
        return not self.sentences


Section = TextTable | Paragraph


def as_warnings(texts: Iterable[str]) -> list[Sentence]:
    return [Sentence(text, "warning", lead="Warning") for text in texts]
