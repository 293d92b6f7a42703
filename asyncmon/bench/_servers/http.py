"""A URL as a model.

The headers, and the URL's password, query and any token in its path, go into requests and nowhere
else: not into the target's name, and not into an error, even one that quotes the server.
"""

import asyncio
import errno
import itertools
import re
from base64 import b64encode
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import anyio
import msgspec

from asyncmon._events.secrets import is_secret
from asyncmon.bench._callers.replies import UsageError

if TYPE_CHECKING:
    import aiohttp

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_SHORTEST_SECRET = 4  # Hiding a "1" would garble every message, and protect nothing.
_QUOTED_BYTES, _QUOTED_CHARACTERS = 16_384, 300
_HIDDEN = "***"
# Such as `completions`, `getUser`, `resnet50`, `MiniLM`, `txt2img`, `v1beta`, `8B` or `2024`.
_PLAIN_WORD = re.compile(
    r"(?:[A-Z]?[a-z]{1,15}(?:[A-Z][a-z]{1,15}){0,2}|[A-Z]{1,6})\d{0,3}"
    r"|[A-Z][a-z]{1,8}[A-Z]{1,4}|[A-Za-z][a-z]{0,11}\d{1,3}[a-z]{1,8}\d?"
    r"|\d{1,3}(?:x\d{1,3})?[A-Za-z]|\d{0,6}"
)
_STARTS_A_KEY = re.compile(r"(?:sk|pk|tok|secret)[-_]", re.IGNORECASE)
_JSON = {"Content-Type": "application/json"}


class HttpTarget:
    """A model that makes one request to `url`, and returns the whole body of the response.

    A call takes the request's body, if any: bytes or text as they are, anything else as JSON.
    `method` is by default POST with a body, and GET without. A status from 400 up, or a redirect,
    raises an `OSError` whose type is named after it, such as `HTTP503Error`.

    A benchmark keeps the connections open for its run. For calls of your own, `async with` does
    that. It needs asyncio, and asyncmon's 'http' extra.
    """

    _without_login = ""  # what to add to a 401, if the request had no Authorization

    def __init__(
        self, url: str, *, method: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        try:
            import aiohttp
        except ImportError as error:
            raise ImportError("a URL needs aiohttp: install asyncmon's 'http' extra") from error
        if method is not None and not _TOKEN.fullmatch(method):
            raise ValueError(f"method {method!r} is no HTTP method, such as 'GET' or 'PUT'")
        self.__name__ = _public_url(url)
        self._url = url
        self._method = method
        self._headers = _checked_headers(headers or {})
        has_type = "content-type" in map(str.lower, self._headers)
        self._json_headers = self._headers if has_type else self._headers | _JSON
        self._secrets = _secrets(url, self._headers)
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}
        self._users: Counter[asyncio.AbstractEventLoop] = Counter()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"

    async def __call__(self, body: Any = None) -> Any:
        async with self._request(body) as response:
            return await response.read()

    async def __aenter__(self) -> Self:
        import aiohttp

        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise UsageError("a URL target needs asyncio: under trio, call benchmark() instead")
        loop = asyncio.get_running_loop()
        if not self._users[loop]:
            self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # A queue here would count as latency.
                timeout=aiohttp.ClientTimeout(),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        self._users[loop] += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        loop = asyncio.get_running_loop()
        self._users[loop] -= 1
        if not self._users[loop]:
            del self._users[loop]
            with anyio.CancelScope(shield=True):
                await self._sessions.pop(loop).close()

    @asynccontextmanager
    async def _request(self, body: Any) -> AsyncIterator["aiohttp.ClientResponse"]:
        """A response whose status is a success."""
        import aiohttp

        method, headers = self._method or ("GET" if body is None else "POST"), self._headers
        if not isinstance(body, bytes | str | None):
            body, headers = _encoded(body), self._json_headers
        try:
            async with self:
                session = self._sessions[asyncio.get_running_loop()]
                async with session.request(
                    method, self._url, data=body, headers=headers, allow_redirects=False
                ) as response:
                    if response.status >= 300 and response.status != 304:
                        raise await self._refusal(response)
                    yield response
        except aiohttp.ClientError as error:  # Some hold the request's headers and whole URL.
            kind, text = type(error).__name__, str(error)
            if getattr(error, "errno", None) == errno.EMFILE:
                kind, text = "TooManyOpenFiles", "the client is the limit: raise `ulimit -n`"
            raise self._error(kind, text) from None

    async def _refusal(self, response: "aiohttp.ClientResponse") -> OSError:
        try:  # Not just the first packet, which could end inside a secret.
            start = await response.content.readexactly(_QUOTED_BYTES)
        except asyncio.IncompleteReadError as shorter:
            start = shorter.partial
        said = start.decode(errors="replace")
        if location := response.headers.get("Location"):
            said = f"redirects are not followed, so give {location.partition('?')[0]} as the URL"
        text = f"{response.status} {response.reason or ''} from {self.__name__}"
        if response.status == 401 and "Authorization" not in response.request_info.headers:
            text += self._without_login
        return self._error(f"HTTP{response.status}Error", f"{text}: {said}")

    def _error(self, kind: str, text: str) -> OSError:
        for secret in self._secrets:
            text = text.replace(secret, _HIDDEN)
        return _error_type(kind)(" ".join(text.split())[:_QUOTED_CHARACTERS].removesuffix(":"))


@cache
def _error_type(name: str) -> type[OSError]:
    """Errors are counted by the name of their type."""
    return type(name, (OSError,), {"__module__": "asyncmon.bench"})


def _encoded(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot send an input as JSON ({error}): give bytes or text") from None


def _public_url(url: object) -> str:
    """Without its user, password, query and tokens. So an error does not quote it either."""
    if not isinstance(url, str):
        raise TypeError(f"url must be a str, not {type(url).__name__}")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("the URL must be of the form http://host:port/path, or https://...")
    tokens = _tokens_in_path(parts.path)
    path = "/".join(_HIDDEN if part in tokens else part for part in parts.path.split("/"))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"


def _tokens_in_path(path: str) -> set[str]:
    """Nothing marks a token there, so each part counts as one unless it reads as plain words."""
    tokens = set()
    for before, part in itertools.pairwise(path.split("/")):
        is_words = all(map(_PLAIN_WORD.fullmatch, re.split(r"[-_.:]", part)))
        is_named = "auth" not in before.lower() and is_secret(before, part)  # not `/oauth/token`
        if is_named or not is_words or _STARTS_A_KEY.match(part):
            tokens.add(part)
    return tokens


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
            raise ValueError("a header's name must be one word, such as X-Api-Key")
        if not (isinstance(value, str) and value.strip().replace("\t", " ").isprintable()):
            raise ValueError(f"the header {name} must be one line of text")
    # A key that was read from a file often ends in a line break.
    return {name: value.strip() for name, value in headers.items()}


def _secrets(url: str, headers: Mapping[str, str]) -> list[str]:
    """Longest first, so that none is left in part."""
    parts = urlsplit(url)
    found = {parts.query, *(value for _, value in parse_qsl(parts.query))}
    found |= {*re.findall(r"=([^&]+)", parts.query)}
    for token in _tokens_in_path(parts.path):
        found |= {token, unquote(token)}
    if parts.username is not None:  # Without a password, the user is a token.
        user, password = unquote(parts.username), unquote(parts.password or "")
        basic = b64encode(f"{user}:{password}".encode()).decode()
        found |= {basic, password or user, parts.password or parts.username}
    for name, value in headers.items():
        if name.lower() != "content-type":  # A server's complaint about it must stay readable.
            found |= {value, value.rpartition(" ")[2], *re.findall(r"=([^;]+)", value)}
    return sorted((each for each in found if len(each) >= _SHORTEST_SECRET), key=len, reverse=True)
