"""The secret arguments of a command line, where a value ends only with its word."""

from collections.abc import Iterator

from asyncmon._events.secrets.names import LONGEST_NAME, KeyTest, Suspicion, suspicion_of
from asyncmon._events.secrets.spans import Span, compiled
from asyncmon._events.secrets.values import confirms, looks_random

_OPTION = r"(?s) --[A-Za-z].* | -[A-Za-z] | --"
_SINGLE_DASH_OPTION = r"-[A-Za-z][\w.-]*"  # or the value of an option with two dashes
_NAME = r"(?P<name> [-+~\w.]++ ) ="
# One of `a=b,c=d`.
_SETTING = rf"(?s) (?<![^=,&;]) {_NAME} (?P<value> (?> (?![,&;][\w.-]++=) . )*+ )"


def is_option(word: str) -> bool:
    return compiled(_OPTION).fullmatch(word) is not None


def find_arguments(words: list[str], also: KeyTest | None) -> Iterator[list[Span]]:
    """For each word, the stretches of it that are secret arguments."""
    option = ""
    position = 0  # among the words that follow the option
    for word in words:
        position += 1
        if is_option(word):
            option = "" if "=" in word else word
            position = 0
        is_argument = option and position and _may_belong(option, position, word)
        if is_argument and _is_secret(option, word, also):
            yield [Span(0, len(word))]
        else:
            yield _find_settings(word, also)
        if compiled(_SINGLE_DASH_OPTION).fullmatch(word):
            option = word
            position = 0


def _find_settings(word: str, also: KeyTest | None) -> list[Span]:
    """In `--name=value`, in `a=b,c=d`, and in `--name=a=b,c=d`."""
    first = compiled(_NAME).match(word)
    if first is None:
        return []
    start = 0
    if word.startswith("-"):
        start = first.end()
        if _is_secret(first["name"], word[start:], also):
            return [Span(start, len(word))]
    return [
        Span(*setting.span("value"))
        for setting in compiled(_SETTING).finditer(word, start)
        if _is_secret(setting["name"], setting["value"], also)
    ]


def _may_belong(option: str, position: int, word: str) -> bool:
    """A later word may be a further key, but also the next positional argument."""
    if not option.startswith("--") and compiled(_SINGLE_DASH_OPTION).fullmatch(word):
        return False
    return position == 1 or option.endswith(("keys", "tokens")) or looks_random(word)


def _is_secret(name: str, value: str, also: KeyTest | None) -> bool:
    """`credentials.user` is inside `credentials`, as it would be in a config."""
    sections = name[-LONGEST_NAME:].split(".")[:-1]
    is_inside = any(suspicion_of(section, also) is Suspicion.SURE for section in sections)
    if is_inside or name.lstrip("-+~") == "key":
        return confirms(Suspicion.SURE, value)
    return confirms(suspicion_of(name, also), value)
