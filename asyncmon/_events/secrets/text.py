"""The values that stand under secret names in a text: an error, a repr, JSON or a URL."""

import re
from collections.abc import Iterator

from asyncmon._events.secrets.commands import find_arguments, is_option
from asyncmon._events.secrets.names import KeyTest, Suspicion, suspicion_of
from asyncmon._events.secrets.spans import Span, compiled
from asyncmon._events.secrets.values import GLANCE, confirms

# Repeat a group as `(?>...)*+`. Before Python 3.11.5, `(?:...)*+` ends in the wrong place, which
# would leak. And without the `+`, each turn takes about 100 bytes.

# A name, and all that lies between it and its value.
_NAMED = r"""(?<![\w.-]) (?P<name> (?P<dash>-)?+ [\w.-]++ ) (?:
    (?: \\*+["'] \]? )?                     # the end of a quoted key
    (?: :\ \w++ (?=\ =) )?                  # an annotation
    \ *+ (?P<sign> ==? | :(?![:/]) ) (?: \s*+(?=["']) | [\ \t]*+ )
  | (?P<comma> \\*+["'],\ ? ) (?=b?\\*+["'])  # the next string of a list
  | (?(dash) \ ++ (?=\S) | (?!) )         # only an option needs no sign
)"""
# As in "Error in forward pass: out of memory", where a colon need not follow a key.
_ENDS_A_CLAUSE = r"""(?<=\w\ ) (?:pass|token|auth[a-z]*+|credentials?|cookies?) :
    (?!\ *+ (?:[({]|\[['"]|Basic\ |Bearer\ ))
"""
_WORD = r"[^\s,;]++"
_INNER_VALUE = r"[=|] ([^\s,;]++)"  # such as a cookie's
_EXCEPTION = r"(?:^|\.) (?:Invalid|Missing|Expired) [A-Z] | Failed$"  # such as `jwt.InvalidToken`
_SIGNS_A_URL = r"(?i) (?:^|[-_]) (?:key|sig|signature|hmac|sas|code) $"

# A quote may be escaped, as in JSON that a repr shows, and may never end, as in a text that is cut.
_QUOTED = r"""[bfru]{0,2}
    (?P<quote> \\{0,4}+ (?:\"\"\"|'''|["']) )
    (?P<value> (?> (?!(?P=quote)) (?:\\++.|.) )*+ )
"""
_BRACKET = r"""(?P<opens>[(\[{]) | (?P<closes>[)\]}]) | "[^"\n]*+" | '[^'\n]*+' """
_END_OF_VALUE = r"""[\s,;)\]}>'"\\] | $"""
_PARAMETER_VALUE = r"""[^\s'"&\#<>]*+"""
_OPTION_VALUE = r"""[^\s'"]*+"""
_HEADER_VALUE = r"""(?> [^\n\r'"\\=] | ="[^"\s]*+" | = )*+"""
_FIELD_VALUE = r"""(?:Bearer\ |Basic\ )? (?>
    \( '[^'\n]*+' \)                        # as in SecretStr('...')
  | [^\s'",;&]
  | [,;&] (?! [\w.-]*+[=:] | [\s'"] | $ )   # unless the next field follows
)*+"""

_COMMAND = r"""[(\[] '[^'\n]*+' (?>,\ '[^'\n]*+')*+"""  # as `subprocess` quotes one
_QUOTED_WORD = r"'([^']*+)'"

_SOURCE_LINES = r"""(?m) ^(?P<margin>[\ |]*+) File\ "[^\n]*+
    (?P<source> (?> \n (?P=margin) \ \  [^\n]*+ )*+ )
"""
_CODE_OR_STRING = r"""(?P<code>[^'"\#]++) | "[^"]*+"? | '[^']*+'? | \#.*+"""
_LITERAL = r"""[(\[{]? [bfru]{0,2} ["'] | \d"""


def find_by_name(text: str, also: KeyTest | None) -> Iterator[Span]:
    yield from _find_in_commands(text, also)
    is_code = None
    position = 0
    while named := compiled(_NAMED).search(text, position):
        position = named.end("name")
        if not _names_a_secret(named, also):
            continue
        is_code = is_code or _code_in(text)
        if is_code[named.end()] and not compiled(_LITERAL).match(text, named.end()):
            continue  # as in `login(token=token)`
        value = _value_of(named, len(text))
        position = value.end
        yield value


def _find_in_commands(text: str, also: KeyTest | None) -> Iterator[Span]:
    if "'-" not in text:
        return
    for command in compiled(_COMMAND).finditer(text):
        words = list(compiled(_QUOTED_WORD).finditer(text, *command.span()))
        arguments = find_arguments([word[1] for word in words], also)
        for word, spans in zip(words, arguments, strict=True):
            offset = word.start(1)
            for span in spans:
                yield Span(offset + span.start, offset + span.end)


def _names_a_secret(named: re.Match[str], also: KeyTest | None) -> bool:
    name = named["name"]
    if not (named["sign"] or name.startswith("-") or _starts_a_pair(named)):
        return False
    suspicion = suspicion_of(name, also)
    if _is_url_parameter(named) and compiled(_SIGNS_A_URL).search(name):
        suspicion = Suspicion.SURE
    if suspicion is Suspicion.NONE or compiled(_EXCEPTION).search(name) or _ends_a_path(named):
        return False
    glance = _value_of(named, named.end() + GLANCE)
    value = named.string[glance.start : glance.end]
    if _ends_a_clause(named):
        first_words = compiled(_WORD).findall(" ".join(value.split()[:2]))  # as in `Token X`
        return confirms(Suspicion.POSSIBLE, first_words + compiled(_INNER_VALUE).findall(value))
    is_a_flag = not named["sign"] and is_option(value)
    return not is_a_flag and confirms(suspicion, value)


def _starts_a_pair(named: re.Match[str]) -> bool:
    """Such as one of a list of headers."""
    openings = ("('", '("', "(b'", '(b"', '[["', '], ["')
    return bool(named["comma"]) and named.string.endswith(openings, 0, named.start())


def _ends_a_path(named: re.Match[str]) -> bool:
    """As in "/data/secrets: Permission denied", or a URL's host before its port."""
    return named["sign"] == ":" and named.string.endswith("/", 0, named.start())


def _ends_a_clause(named: re.Match[str]) -> bool:
    return compiled(_ENDS_A_CLAUSE).match(named.string, named.start()) is not None


def _is_url_parameter(named: re.Match[str]) -> bool:
    return named["sign"] == "=" and named.string.endswith(("?", "&", "&amp;"), 0, named.start())


def _value_of(named: re.Match[str], limit: int) -> Span:
    """The value that follows a name, as far as `limit`. It is empty if there is none."""
    text = named.string
    start = named.end()
    if text.endswith("`", 0, named.start()):
        closing = text.find("`", start, limit)
        if closing >= 0:
            limit = closing
    if quoted := compiled(_QUOTED).match(text, start, limit):
        return Span(*quoted.span("value"))
    if text.startswith(("(", "[", "{"), start):
        end = _end_of_brackets(text, start, limit)
        if compiled(_END_OF_VALUE).match(text, end):  # else a password begins with a bracket
            return Span(start, end)
    unquoted = compiled(_unquoted_pattern(named)).match(text, start, limit)
    value = _without_outer_brackets(unquoted[0] if unquoted else "")
    return Span(start, start + len(value), may_be_prose=named["sign"] != "=" and value.isalpha())


def _unquoted_pattern(named: re.Match[str]) -> str:
    name = named["name"]
    if _is_url_parameter(named):
        return _PARAMETER_VALUE
    if name.startswith("-"):
        return _OPTION_VALUE
    if named["sign"] == ":" and name.lower().endswith(("authorization", "cookie")):
        return _HEADER_VALUE
    return _FIELD_VALUE


def _end_of_brackets(text: str, start: int, limit: int) -> int:
    depth = 0
    for bracket in compiled(_BRACKET).finditer(text, start, limit):
        depth += bool(bracket["opens"]) - bool(bracket["closes"])
        if depth == 0:
            return bracket.end()
    return min(limit, len(text))


def _without_outer_brackets(value: str) -> str:
    """Those at its end that it did not open close what it stands in."""
    bare = value.rstrip(")]} ")
    still_open = sum(map(bare.count, "([{")) - sum(map(bare.count, ")]}"))
    return value[: len(bare) + max(still_open, 0)]


def _code_in(text: str) -> bytearray:
    """1 for each character of a traceback's source lines that is in no string or comment."""
    is_code = bytearray(len(text) + 1)
    for frame in compiled(_SOURCE_LINES).finditer(text):
        for stretch in compiled(_CODE_OR_STRING).finditer(text, *frame.span("source")):
            if code := stretch["code"]:
                is_code[stretch.start() : stretch.end()] = b"\1" * len(code)
    return is_code
