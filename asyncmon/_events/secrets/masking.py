"""Applying the rule to plain data: text, numbers, lists and dicts."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from asyncmon._events.secrets.commands import find_arguments
from asyncmon._events.secrets.forms import find_by_form
from asyncmon._events.secrets.known import FOUND_INSIDE_WORDS, find_known, is_on, remember
from asyncmon._events.secrets.names import LONGEST_NAME, KeyTest
from asyncmon._events.secrets.spans import REDACTED, Span, blanked
from asyncmon._events.secrets.text import find_by_name
from asyncmon._events.secrets.values import as_text, is_secret

Plain = TypeVar("Plain")

_SHORT_TEXT = 200


def mask(value: Plain, also: KeyTest | None = None, *, lasting: bool = False) -> Plain:
    """A text, or a copy of plain data, with `REDACTED` in the place of each secret.

    `also` tells further secret names. With `lasting`, what is found stays known however many
    secrets pass by later.
    """
    if not is_on():
        return value
    masking = _Masking(also, lasting)
    masked: Plain = masking.data(value)
    if masking.has_learned:  # an earlier part may quote a secret that a later part names
        masked = masking.data(value)
    return masked


def mask_command(words: Sequence[str]) -> list[str]:
    """A command line, word for word, without its secrets."""
    return mask(list(words), lasting=True)


def _search(text: str, also: KeyTest | None) -> tuple[Span, ...]:
    return *find_by_name(text, also), *find_by_form(text)


# Each event of a request has the same context variables.
_search_short = functools.lru_cache(maxsize=1024)(_search)
_search_long = functools.lru_cache(maxsize=16)(_search)


class _Masking:
    """One call of `mask`."""

    def __init__(self, also: KeyTest | None, lasting: bool) -> None:
        self._also = also
        self._lasting = lasting
        self.has_learned = False

    def data(self, value: Any, section: str = "") -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return self._section(value, section)
        if not isinstance(value, list):
            return value
        if any(isinstance(item, str) for item in value):  # any such list may be a command line
            return self._command(value)
        return [self._item(item, section) for item in value]

    def _section(self, entries: dict[str, Any], section: str) -> dict[str, Any]:
        match entries:
            case {"name": str(name), "value": _}:  # as Kubernetes lists the environment
                section = name
        return {self._key(key): self._entry(key, item, section) for key, item in entries.items()}

    def _key(self, key: str) -> str:
        """A key may be a URL, or the very token that it describes."""
        if len(key) < FOUND_INSIDE_WORDS:
            return key
        return blanked(key, [*find_by_form(key), *find_known(key)])

    def _entry(self, name: str, value: object, section: str = "") -> Any:
        inner = f"{section}.{name}"[-LONGEST_NAME:]
        if not is_secret(name, value, section):
            return self.data(value, inner)
        if isinstance(value, dict):
            self.data(value, inner)  # to learn its secrets, and not its provider's name
        else:
            self._learn(value)
        return REDACTED

    def _item(self, item: object, section: str = "") -> Any:
        match item:
            case [str(name), value] if is_secret(name, value) and not name.startswith("-"):
                return [self._text(name), self._entry(name, value)]  # one of a list of headers
        return self.data(item, section)

    def _command(self, items: list[Any]) -> list[Any]:
        words = [as_text(item) if isinstance(item, str | int) else "" for item in items]
        masked = []
        for item, argument in zip(items, find_arguments(words, self._also), strict=True):
            if isinstance(item, str):
                masked.append(self._text(item, argument))
            elif argument:
                masked.append(REDACTED)
            else:
                masked.append(self._item(item))
        return masked

    def _text(self, text: str, found: Sequence[Span] = ()) -> str:
        search = _search_short if len(text) <= _SHORT_TEXT else _search_long
        spans = [*found, *search(text, self._also)]
        for span in spans:
            if not span.may_be_prose:
                self._learn(text[span.start : span.end])
        spans += find_known(text)
        return blanked(text, spans) if spans else text

    def _learn(self, secret: object) -> None:
        self.has_learned |= remember(secret, lasting=self._lasting)
