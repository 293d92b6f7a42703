"""A URL as a model.

The headers, and the URL's password, query and any token in its path, go into requests and nowhere
else: not into the target's name, and not into an error, even one that quotes the server.
"""

import asyncio
import errno
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

import anyio
import msgspec

from asyncmon.bench._callers.replies import UsageError
from asyncmon.bench._callers.workload import Input
from asyncmon.bench._servers.credentials import HIDDEN, public_url, secrets_in

if TYPE_CHECKING:
    import aiohttp

    from asyncmon.bench._servers.connections import Client, Trials

_HTTP_WORD = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")  # a method, or a header's name
READ_BYTES = 16_384  # of an error's response
_QUOTED_CHARACTERS = 300
_JSON = {"Content-Type": "application/json"}


class HttpTarget:
    """A model that makes one request to `url`, and returns the whole body of the response.

    A call takes the request's body, if any: bytes or text as they are, anything else as JSON.
    `method` is by default POST with a body, and GET without. A status from 400 up, or a redirect,
    raises an `OSError` whose type is named after it, such as `HTTP503Error`. No request is
    sent twice.

    A benchmark keeps the connections open for its run. For calls of your own, `async with` does
    that. It needs asyncio, and asyncmon's 'http' extra.
    """

    _without_login = ""  # what to add to a 401, if the request had no Authorization

    def __init__(
        self, url: str, *, method: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        try:
            import aiohttp  # noqa: F401
        except ImportError as error:
            raise ImportError("a URL needs aiohttp: install asyncmon's 'http' extra") from error
        if method is not None and not _HTTP_WORD.fullmatch(method):
            raise ValueError(f"method {method!r} is no HTTP method, such as 'GET' or 'PUT'")
        _check_url(url)
        self.__name__ = public_url(url)
        self._url = url
        self._method = method
        self._headers = _checked_headers(headers or {})
        has_type = "content-type" in map(str.lower, self._headers)
        self._json_headers = self._headers if has_type else self._headers | _JSON
        self._secrets = secrets_in(url, self._headers)
        self._trials: Trials = Counter()
        # Each loop has one client, for as long as it has users.
        self._clients: dict[asyncio.AbstractEventLoop, Client] = {}
        self._users: Counter[asyncio.AbstractEventLoop] = Counter()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__}>"

    async def __call__(self, body: Any = None) -> Any:
        async with self._request(body) as response:
            return await response.read()

    async def __aenter__(self) -> Self:
        from asyncmon.bench._servers.connections import Client

        if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
            raise UsageError("a URL target needs asyncio: under trio, call benchmark() instead")
        loop = asyncio.get_running_loop()
        if not self._users[loop]:
            has_tls = urlsplit(self._url).scheme == "https"
            self._clients[loop] = Client(self._trials, has_tls=has_tls)
        self._users[loop] += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        loop = asyncio.get_running_loop()
        self._users[loop] -= 1
        if not self._users[loop]:
            del self._users[loop]
            with anyio.CancelScope(shield=True):
                await self._clients.pop(loop).close()

    async def _prepare(self, inputs: Sequence[Input]) -> None:
        """Learn what calls with these inputs need to know of the server."""

    @asynccontextmanager
    async def _request(self, body: Any) -> AsyncIterator["aiohttp.ClientResponse"]:
        """A response whose status is a success."""
        import aiohttp

        from asyncmon.bench._servers.connections import Unanswered

        method = self._method
        if method is None:
            method = "GET" if body is None else "POST"
        headers = self._headers
        if not isinstance(body, bytes | str | None):
            body = _encoded(body)
            headers = self._json_headers
        try:
            async with self:
                client = self._clients[asyncio.get_running_loop()]
                async with client.session.request(
                    method, self._url, data=body, headers=headers, allow_redirects=False
                ) as response:
                    if response.status >= 300 and response.status != 304:
                        raise await self._refusal(response)
                    yield response
        except aiohttp.ClientError as caught:  # Some hold the request's headers and whole URL.
            error: BaseException = caught
            if isinstance(caught, Unanswered):
                client.note_unanswered()
                error = caught.__cause__ or caught
            if getattr(error, "errno", None) == errno.EMFILE:
                advice = "the client is the limit: raise `ulimit -n`"
                raise self._error("TooManyOpenFiles", advice) from None
            raise self._error(type(error).__name__, str(error)) from None

    async def _refusal(self, response: "aiohttp.ClientResponse") -> OSError:
        try:  # Not just the first packet, which could end inside a secret.
            start = await response.content.readexactly(READ_BYTES)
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
        """An error whose type is named `kind`, with one short line of text and no secret."""
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        line = " ".join(text.split())
        return _error_type(kind)(line[:_QUOTED_CHARACTERS].removesuffix(":"))


async def prepare(target: HttpTarget, inputs: Sequence[Input], timeout: float | None) -> None:
    """Get a target that has been entered ready for a run's warm-up."""
    with anyio.move_on_after(timeout):
        await target._prepare(inputs)  # noqa: SLF001


async def settle(target: HttpTarget) -> None:
    """After a warm-up, wait until it is known whether its connections can be used again."""
    await target._clients[asyncio.get_running_loop()].await_first_trial()  # noqa: SLF001


@cache
def _error_type(name: str) -> type[OSError]:
    """An `OSError` of this name, since errors are counted by the name of their type."""
    return type(name, (OSError,), {"__module__": "asyncmon.bench"})


def _encoded(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot send an input as JSON ({error}): give bytes or text") from None


def _check_url(url: object) -> None:
    """Raise for a bad URL, without quoting it."""
    if not isinstance(url, str):
        raise TypeError(f"url must be a str, not {type(url).__name__}")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("the URL must be of the form http://host:port/path, or https://...")


def _checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(name, str) and _HTTP_WORD.fullmatch(name)):
            raise ValueError("a header's name must be one word, such as X-Api-Key")
        if not (isinstance(value, str) and value.strip().replace("\t", " ").isprintable()):
            raise ValueError(f"the header {name} must be one line of text")
    # A key that was read from a file often ends in a line break.
    return {name: value.strip() for name, value in headers.items()}
