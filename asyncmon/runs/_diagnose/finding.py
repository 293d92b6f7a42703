"""What a diagnosis is made of."""

from dataclasses import dataclass
from typing import Any

from asyncmon._sites.places import Place
from asyncmon._text.values import format_value


@dataclass(frozen=True)
class Finding:
    """One trouble in a run. The manual's page on findings gives the rule for each `code`."""

    __module__ = "asyncmon.runs"

    code: str
    message: str
    """The evidence, and what to try next."""
    stat: str | None = None
    """The stat or timer that it is about, if there is one."""
    rank: int | None = None
    """The rank that it is about, or the first of several."""
    file: str | None = None
    line: int | None = None
    function: str | None = None
    """These three are the user's line that it is about, if one is known."""

    def __str__(self) -> str:
        return format_value(f"{self.code}: {self.message}")


def at(place: Place | None) -> dict[str, Any]:
    """The fields of a finding that is about this line."""
    return {} if place is None else place._asdict()
