"""Which parts of a URL and of a request's headers must never be shown."""

import itertools
import re
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from asyncmon._events.secrets import is_secret

HIDDEN = "***"
_SHORTEST_SECRET = 4  # Hiding a "1" would garble every message, and protect nothing.
# Such as `completions`, `getUser`, `resnet50`, `MiniLM`, `txt2img`, `v1beta`, `8B` or `2024`.
_PLAIN_WORD = re.compile(
    r"(?:[A-Z]?[a-z]{1,15}(?:[A-Z][a-z]{1,15}){0,2}|[A-Z]{1,6})\d{0,3}"
    r"|[A-Z][a-z]{1,8}[A-Z]{1,4}|[A-Za-z][a-z]{0,11}\d{1,3}[a-z]{1,8}\d?"
    r"|\d{1,3}(?:x\d{1,3})?[A-Za-z]|\d{0,6}"
)
_STARTS_A_KEY = re.compile(r"(?:sk|pk|tok|secret)[-_]", re.IGNORECASE)


def public_url(url: str) -> str:
    """The URL without its user, password, query and tokens."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    tokens = _tokens_in_path(parts.path)
    shown = [HIDDEN if part in tokens else part for part in parts.path.split("/")]
    return f"{parts.scheme}://{host}{'/'.join(shown)}"


def secrets_in(url: str, headers: Mapping[str, str]) -> list[str]:
    """Each in every form that a server may quote. Longest first, so that none is left in part."""
    parts = urlsplit(url)
    found = _in_query(parts.query) | _in_login(parts)
    for token in _tokens_in_path(parts.path):
        found |= {token, unquote(token)}
    for name, value in headers.items():
        if name.lower() != "content-type":  # A server's complaint about it must stay readable.
            found |= _in_header(value)
    worth_hiding = [secret for secret in found if len(secret) >= _SHORTEST_SECRET]
    return sorted(worth_hiding, key=len, reverse=True)


def _in_query(query: str) -> set[str]:
    decoded = [value for _, value in parse_qsl(query)]
    as_sent = re.findall(r"=([^&]+)", query)
    return {query, *decoded, *as_sent}


def _in_login(parts: SplitResult) -> set[str]:
    if parts.username is None:
        return set()
    user = unquote(parts.username)
    password = unquote(parts.password or "")
    basic = b64encode(f"{user}:{password}".encode()).decode()
    if parts.password:
        return {basic, password, parts.password}
    return {basic, user, parts.username}  # Without a password, the user is a token.


def _in_header(value: str) -> set[str]:
    last_word = value.rpartition(" ")[2]  # as in "Bearer abc"
    cookies = re.findall(r"=([^;]+)", value)
    return {value, last_word, *cookies}


def _tokens_in_path(path: str) -> set[str]:
    """The parts that may be tokens. As nothing marks one, that is all but plain words."""
    tokens = set()
    for before, part in itertools.pairwise(path.split("/")):
        is_words = all(map(_PLAIN_WORD.fullmatch, re.split(r"[-_.:]", part)))
        is_named = "auth" not in before.lower() and is_secret(before, part)  # not `/oauth/token`
        if is_named or not is_words or _STARTS_A_KEY.match(part):
            tokens.add(part)
    return tokens
