"""The secrets that this process has met, and the environment's."""

import itertools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from asyncmon._events.secrets.forms import find_url_passwords
from asyncmon._events.secrets.spans import REDACTED, Span, compiled
from asyncmon._events.secrets.values import as_text, is_secret, looks_random

SWITCH = "ASYNCMON_MASK_SECRETS"
FOUND_INSIDE_WORDS = 12  # a shorter secret may be part of a word by chance

_SHORTEST = 6
_SHORTEST_WORD = 8  # or number
_LONGEST = 4096
_MOST_PARTS = 32  # of one value
_PART = r"(?<![^\s,;:=]) [^\s,;:=]++ (?!=[^=])"  # X and Y in `Bearer X`, `me:X` or `a=X; b=Y`
_COMMON_WORDS = frozenset({"password", "postgres", "localhost", "disabled", "required"})


class _Memory:
    """The secrets that were learned last."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._secrets: dict[str, None] = {}  # oldest first

    def known(self) -> list[str]:
        """A copy, which is made in one go, so another thread may learn meanwhile."""
        return list(self._secrets)

    def learn(self, secret: str) -> bool:
        """Return whether it was new."""
        if secret in self._secrets or not _is_distinctive(secret):
            return False
        self._secrets.update(dict.fromkeys(_spellings(secret)))
        for oldest in self.known()[: -self._capacity]:
            self._secrets.pop(oldest, None)
        return True

    def clear(self) -> None:
        self._secrets.clear()


# Apart, so that the tokens of a service's requests do not push out those of its config.
_lasting = _Memory(1024)
_passing = _Memory(128)

_environment: dict[Any, Any] | None = None  # as it was last read
_is_on = True


def is_on() -> bool:
    """Whether secrets are masked by default. It also learns what is new in the environment."""
    global _environment, _is_on
    # Comparing the dict behind `os.environ` is much faster than going through it.
    variables: Any = getattr(os.environ, "_data", os.environ)
    if variables != _environment:
        read = dict(variables)
        for name, value in read.items():
            _learn_variable(os.fsdecode(name), os.fsdecode(value))
        _is_on = os.environ.get(SWITCH) != "0"
        _environment = read
    return _is_on


def remember(value: object, *, lasting: bool = False) -> bool:
    """Mask this value in all text from now on. Return whether any of it was new."""
    memory = _lasting if lasting else _passing
    texts = itertools.islice(_texts_in(value), _MOST_PARTS)
    news = [memory.learn(text) for text in texts]
    return any(news)


def lasting() -> list[str]:
    """Those of configs, command lines and the environment, for a child to learn."""
    return _lasting.known()


def forget_secrets() -> None:
    global _environment
    _lasting.clear()
    _passing.clear()
    _environment = None


def find_known(text: str) -> Iterator[Span]:
    if len(text) < _SHORTEST:
        return
    for secret in filter(text.__contains__, _lasting.known() + _passing.known()):
        start = text.find(secret)
        while start >= 0:
            end = start + len(secret)
            before = text[start - 1 : start]
            after = text[end : end + 1]
            is_inside_word = before.isalnum() or after.isalnum()
            if len(secret) >= FOUND_INSIDE_WORDS or not is_inside_word:
                yield Span(start, end)
            start = text.find(secret, end)


def _learn_variable(name: str, value: str) -> None:
    if name != "PWD" and is_secret(name, value):  # the shell's is the working directory
        remember(value, lasting=True)
    for span in find_url_passwords(value):
        remember(value[span.start : span.end], lasting=True)


def _texts_in(value: object, depth: int = 0) -> Iterator[str]:
    if isinstance(value, bytes):
        value = value[:_LONGEST].decode(errors="replace")
    if isinstance(value, str | int):
        yield as_text(value)[:_LONGEST].strip()
    elif isinstance(value, dict | list | tuple) and depth < 3:
        items = value.values() if isinstance(value, dict) else value
        for item in itertools.islice(items, _MOST_PARTS):
            yield from _texts_in(item, depth + 1)


def _spellings(secret: str) -> list[str]:
    """How it may turn up: in part, in a repr, in a URL, or as it is."""
    parts = [part for part in compiled(_PART).findall(secret)[:_MOST_PARTS] if not _is_word(part)]
    in_url = quote(secret, safe="", errors="replace")
    in_repr = repr(secret)[1:-1]
    others = {*parts, in_repr, in_url, unquote(secret)} - {secret}
    return [*filter(_is_distinctive, others), secret]


def _is_word(text: str) -> bool:
    return text.isalpha() and text[1:].islower() and len(text) < FOUND_INSIDE_WORDS


def _is_distinctive(text: str) -> bool:
    """Masking every "1", "admin" or "password" would garble the text, and give the secret away."""
    shortest = _SHORTEST_WORD if text.isalpha() or text.isdigit() else _SHORTEST
    if len(text) < shortest or text.lower() in _COMMON_WORDS:
        return False
    return not (REDACTED in text or _is_path(text))


def _is_path(text: str) -> bool:
    """Such as that of a file of credentials. But base64 may begin with a slash too."""
    is_base64 = "." not in text and not text.islower() and looks_random(text)
    return text.startswith(("/", "~/", "./", "../")) and not is_base64
