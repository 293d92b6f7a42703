"""The secret arguments of a command line, where a value ends only with its word."""

from collections.abc import Iterator

from asyncmon._events.secrets.names import LONGEST_NAME, KeyTest, Suspicion, suspicion_of
from asyncmon._events.secrets.spans import Span, compiled
from asyncmon._events.secrets.values import confirms, looks_random

_OPTION = r"(?s) --[A-Za-z].* | -[A-Za-z] | --"
# One `name=value`, and not several, as `a=b,c=d` is.
_SETTING = r"(?s) (?P<name> [-+~\w.]++ ) = (?P<value> (?: (?![,&;][\w.-]++=) . )*+ )"


def is_option(word: str) -> bool:
    return compiled(_OPTION).fullmatch(word) is not None


def find_arguments(words: list[str], also: KeyTest | None) -> Iterator[list[Span]]:
    """For each word, the stretch of it that is a secret argument, if any."""
    option = ""
    position = 0  # among the words that follow the option
    for word in words:
        position += 1
        if is_option(word):
            option = "" if "=" in word else word
            position = 0
        elif option and _may_belong(option, position, word) and _is_secret(option, word, also):
            yield [Span(0, len(word))]
            continue
        setting = compiled(_SETTING).fullmatch(word)
        if setting and _is_secret(setting["name"], setting["value"], also):
            yield [Span(*setting.span("value"))]
        else:
            yield []


def _may_belong(option: str, position: int, word: str) -> bool:
    """A later word may be a further key, but also the next positional argument."""
    return position == 1 or option.endswith(("keys", "tokens")) or looks_random(word)


def _is_secret(name: str, value: str, also: KeyTest | None) -> bool:
    """`credentials.user` is inside `credentials`, as it would be in a config."""
    sections = name[-LONGEST_NAME:].split(".")[:-1]
    is_inside = any(suspicion_of(section, also) is Suspicion.SURE for section in sections)
    if is_inside or name == "--key":
        return confirms(Suspicion.SURE, value)
    return confirms(suspicion_of(name, also), value)
