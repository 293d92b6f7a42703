"""Secrets that need no name: a URL's password, and the keys that show what they are."""

from collections.abc import Iterator

from asyncmon._events.secrets.spans import Span, compiled
from asyncmon._events.secrets.values import is_secret, looks_random

_URL_LOGIN = r"""://(?:
    [^\s/:'"\[]*+ : (?P<password> [^\s/"]+ ) @
  | [^\s/:@'"\[]*+ : (?!\d++[/?\#]) (?P<password_with_slash> [^\s@"]{1,200}+ ) @
  | (?P<user> [^\s/:@'"]{16,}+ ) @
) (?!sha256:)  # an image's tag and digest
"""
_WELL_KNOWN_KEY = r"""(?<![\w-])(?:
    (?:hf|gh[pousr])_[A-Za-z\d]{30,}+
  | (?:AKIA|ASIA)[A-Z\d]{16}
  | (?: sk- | xox[abprs]- | glpat- | github_pat_ ) (?=[\w-]{0,60}?[A-Za-z\d]{16}) [\w-]++
  | eyJ[\w-]{8,}+ \. [\w-]{8,}+ \. [\w-]*+                     # a JSON Web Token
  | (?<=[Bb]earer\ ) (?![a-z]{1,15}\b) [\w.~+/-]{8,}+ =*+
  | (?<=hooks\.slack\.com/services/) [\w/]++
  | (?<=/api/webhooks/) \d++/ [\w-]{20,}+                     # Discord's
  | (?<=/) bot\d++: [\w-]{20,}+                               # Telegram's
  | -----BEGIN\ [A-Z\ ]{0,20}PRIVATE\ KEY----- [\w\s+/=\\]*+
)"""


def find_by_form(text: str) -> list[Span]:
    keys = [Span(*match.span()) for match in compiled(_WELL_KNOWN_KEY).finditer(text)]
    return [*keys, *find_url_passwords(text)]


def find_url_passwords(text: str) -> Iterator[Span]:
    if "://" not in text:
        return
    for login in compiled(_URL_LOGIN).finditer(text):
        part = login.lastgroup or ""
        if part == "user" and not looks_random(login[part]):  # a token may stand for the user
            continue
        if is_secret("password", login[part]):
            yield Span(*login.span(part))
