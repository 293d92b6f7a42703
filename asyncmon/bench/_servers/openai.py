"""A server that speaks OpenAI's API, such as vLLM, SGLang or llama.cpp, as a streaming model."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec

from asyncmon._runtime import clock
from asyncmon.bench._callers.replies import CountedStream, UsageError
from asyncmon.bench._servers.http import HttpTarget

_LONGEST_EVENT = 16 * 2**20  # bytes
_LINGER_SECONDS = 0.1  # how long to wait for the response's end, once the answer is done


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    refusal: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: Any = None

    def output(self) -> str | None:
        """The answer's text; "" for other tokens, such as reasoning; None if there is no token."""
        delta = self.delta
        if delta is None:
            return self.text or None
        if delta.content:
            return str(delta.content)
        others = delta.reasoning_content or delta.reasoning or delta.refusal or delta.tool_calls
        return "" if others else None


class _TokenUsage(msgspec.Struct):
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _TokenUsage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class OpenAITarget(HttpTarget):
    """A model that streams a completion from an OpenAI-compatible server.

    A call takes a prompt's text, a list of messages, or a dict of the request's fields, and
    streams the pieces of the answer's text. Chunks without output, such as one with only the
    role, are skipped. The number of tokens is the one in the server's usage.

    Args:
        url: The server's base, with or without `/v1`, for chat completions. Or an endpoint, which
            ends in `/completions`.
        model: The name that the server knows the model by.
        api_key: Sent as a bearer token. Like `headers`, it is never saved or logged.
        body: Further fields of each request, such as `max_tokens` or `temperature`.
    """

    _without_login = " (no Authorization was sent; OPENAI_API_KEY goes only to OPENAI_BASE_URL)"

    def __init__(
        self,
        url: str,
        model: str,
        *,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> None:
        headers = dict(headers or {})
        if api_key and "authorization" not in map(str.lower, headers):
            headers["Authorization"] = f"Bearer {api_key}"
        super().__init__(url, headers=headers)  # It checks the URL.
        parts = urlsplit(url)
        path = parts.path.rstrip("/")
        if not path.endswith("/completions"):
            path = f"{path or '/v1'}/chat/completions"
        self._url = parts._replace(path=path).geturl()
        self._is_chat = path.endswith("/chat/completions")
        self._fields = {"model": model, "stream_options": {"include_usage": True}, **(body or {})}

    async def __call__(self, prompt: Any) -> "_Completion":  # type: ignore[override]
        return _Completion(partial(self._stream, self._body(prompt)))

    def _body(self, prompt: Any) -> dict[str, Any]:
        if isinstance(prompt, str):
            body = self._fields | {"prompt": prompt}
        elif isinstance(prompt, list):
            body = self._fields | {"messages": prompt}
        elif isinstance(prompt, Mapping):
            body = self._fields | dict(prompt)
        else:
            raise UsageError(
                f"a prompt is text, a list of messages or a dict, not {type(prompt).__name__}"
            )
        if self._is_chat and "prompt" in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        if not self._is_chat and "messages" in body:
            raise UsageError("messages need the chat endpoint: give the server's base as the URL")
        return body | {"stream": True}

    async def _stream(self, body: dict[str, Any], whole: "_Completion") -> AsyncIterator[str]:
        """Yield the pieces of the answer, and tell `whole` its tokens and its end."""
        async with self._request(body) as response:
            events = _EventParser()
            chunks = 0
            finished = False  # A choice has given its finish_reason.
            while not whole.end_ns:
                received = await response.content.readany()
                for data in events.feed(received or b"\n\n"):  # The response's end ends an event.
                    if data == b"[DONE]":
                        whole.end_ns = clock.real_ns()
                        break
                    chunk = self._parsed(data)
                    chunks += 1
                    if chunk.usage and chunk.usage.completion_tokens:
                        whole.tokens = chunk.usage.completion_tokens
                    for choice in chunk.choices or ():
                        if choice.finish_reason:
                            finished = True
                        text = choice.output()
                        if text is not None:
                            yield text
                if not received:
                    break
                if events.held > _LONGEST_EVENT:
                    raise self._error("StreamError", "an event of the stream is over 16 MiB")
            if not chunks:
                kind = response.content_type
                raise self._error("StreamError", f"the server sent {kind}, with no stream in it")
            if not (finished or whole.end_ns):
                raise self._error("StreamError", "the stream broke off before the answer was done")
            if not whole.end_ns:
                whole.end_ns = clock.real_ns()
            if not response.content.at_eof():  # Only a response that was read frees its connection.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        await response.content.read()

    def _parsed(self, data: bytes) -> _Chunk:
        try:
            chunk = _decode(data)
        except ValueError as error:
            raise self._error("StreamError", f"a chunk is not in OpenAI's form: {error}") from None
        if chunk.error:
            raise self._error("StreamError", f"the server reported an error: {chunk.error}")
        for choice in chunk.choices or ():
            if choice.finish_reason in ("error", "abort"):
                reason = f"its finish_reason is {choice.finish_reason!r}"
                raise self._error("StreamError", f"the server cut the answer short: {reason}")
        return chunk


class _Completion(CountedStream):
    def __init__(self, stream: Callable[["_Completion"], AsyncIterator[str]]) -> None:
        self._stream = stream

    def __aiter__(self) -> AsyncIterator[str]:
        return self._stream(self)


class _EventParser:
    """The data of server-sent events, from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._line = b""  # the start of one whose end has not come
        self._data = b""  # of the event so far

    @property
    def held(self) -> int:
        return len(self._line) + len(self._data)

    def feed(self, received: bytes) -> list[bytes]:
        *lines, self._line = (self._line + received).split(b"\n")
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:]  # after "data:"
            elif line in (b"", b"\r"):
                if data := self._data.strip():
                    events.append(data)
                self._data = b""
        return events
