"""A server that speaks OpenAI's API, such as vLLM, SGLang or llama.cpp, as a streaming model."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from asyncmon.bench._callers.replies import CountedStream, Reply, TokenCounts, UsageError
from asyncmon.bench._callers.workload import Input
from asyncmon.bench._servers.answers import Answer, BadAnswer
from asyncmon.bench._servers.http import READ_BYTES, HttpTarget
from asyncmon.bench._servers.sse import EventParser
from asyncmon.bench._servers.synthetic import RandomPrompt, WordCost, marked, probe_text, text_of

if TYPE_CHECKING:
    import aiohttp

_LONGEST_EVENT = 16 * 2**20  # bytes
_LINGER_SECONDS = 0.1  # how long to wait for the response's end, once the answer is done
# The fields that ask for an answer's length, best first. Some servers refuse one they don't know.
_LENGTH_FIELDS = (("max_tokens", "ignore_eos"), ("max_tokens",), ("max_completion_tokens",))
_REFUSALS = ("HTTP400Error", "HTTP422Error")
_PROBE_WORDS = (8, 72)
_PROBE_OUTPUT = 4  # tokens


class OpenAITarget(HttpTarget):
    """A model that streams a completion from an OpenAI-compatible server.

    A call takes a `RandomPrompt`, a prompt's text, a list of messages, or a dict of the request's
    fields, and streams the pieces of the answer's text. Chunks without output, such as one with
    only the role, are skipped. The numbers of tokens are those in the server's usage.

    Args:
        url: The server's base, with or without `/v1`, for chat completions. Or an endpoint, which
            ends in `/completions`.
        model: The name that the server knows the model by.
        api_key: Sent as a bearer token. Like `headers`, it is never saved or logged.
        body: Further fields of each request, such as `max_tokens` or `temperature`.
        prefix_cache: Send prompts as they are, so that the server's cache can serve one that
            repeats. By default each begins with a new number, such as "[48213907] ".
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
        prefix_cache: bool = False,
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
        self._prefix_cache = prefix_cache
        # What `_prepare` learns of the server.
        self._word_cost: WordCost | None = None
        self._length_fields: Sequence[str] = _LENGTH_FIELDS[0]

    async def __call__(self, prompt: Any) -> "_Completion":  # type: ignore[override]
        if isinstance(prompt, RandomPrompt):
            cost = self._word_cost or WordCost()
            text = text_of(prompt, cost, is_new=not self._prefix_cache)
            body = self._body(self._of_length(text, prompt.output_len))
            asked = TokenCounts(
                asked_input=prompt.input_len + prompt.prefix_len,
                asked_output=prompt.output_len or _fixed_length(body),
                may_be_cached=self._prefix_cache or prompt.prefix_len > 0,
            )
        else:
            body = self._body(prompt)
            if not self._prefix_cache:
                body = marked(body)
            asked = TokenCounts(asked_output=_fixed_length(body), may_be_cached=self._prefix_cache)
        return _Completion(partial(self._stream, body), asked)

    def _of_length(self, text: str, output_len: int | None) -> dict[str, Any]:
        """A prompt with the fields that ask for so many tokens."""
        if output_len is None:
            return {"prompt": text}
        values = {"ignore_eos": self._fields.get("ignore_eos", True)}
        fields = {name: values.get(name, output_len) for name in self._length_fields}
        return {"prompt": text, **fields}

    def _body(self, prompt: Any) -> dict[str, Any]:
        if isinstance(prompt, str):
            body = self._fields | {"prompt": prompt}
        elif isinstance(prompt, list):
            body = self._fields | {"messages": prompt}
        elif isinstance(prompt, Mapping):
            body = self._fields | dict(prompt)
        else:
            raise UsageError(
                "a prompt is a RandomPrompt, text, a list of messages or a dict, "
                f"not {type(prompt).__name__}"
            )
        if self._is_chat and "prompt" in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        if not self._is_chat and "messages" in body:
            raise UsageError("messages need the chat endpoint: give the server's base as the URL")
        return body | {"stream": True}

    async def _prepare(self, inputs: Sequence[Input]) -> None:
        """Learn from two short requests how the server counts a random prompt's tokens."""
        prompts = (prompt for args, kwargs in inputs for prompt in (*args, *kwargs.values()))
        if self._word_cost or not any(isinstance(prompt, RandomPrompt) for prompt in prompts):
            return
        for fields in _LENGTH_FIELDS:
            self._length_fields = fields
            try:
                self._word_cost = await self._measure_word_cost()
                return
            except OSError as error:  # The run's own calls will meet it too, and report it.
                if type(error).__name__ not in _REFUSALS:
                    break
        self._length_fields = _LENGTH_FIELDS[0]

    async def _measure_word_cost(self) -> WordCost:
        few, many = _PROBE_WORDS
        least = await self._count_tokens(few)
        most = await self._count_tokens(many)
        if not 0 < least < most:
            return WordCost()
        each = (most - least) / (many - few)
        return WordCost(each, fixed=least - few * each)

    async def _count_tokens(self, words: int) -> int:
        """In a prompt of so many random words. 0 if the server does not tell."""
        body = self._body(self._of_length(probe_text(words), _PROBE_OUTPUT))
        answer = Answer()
        try:
            async for _ in self._stream(body, answer):
                pass
        except OSError:
            if not answer.input_tokens:  # So short an answer may well be empty.
                raise
        return answer.input_tokens or 0

    async def _stream(self, body: dict[str, Any], answer: Answer) -> AsyncIterator[str]:
        """Yield the pieces of the answer."""
        async with self._request(body) as response:
            events = EventParser()
            start = b""  # of a response that has had no event yet
            try:
                while not answer.end_ns:
                    received = await response.content.readany()
                    # The response's end ends an event.
                    for event in events.feed(received or b"\r\r"):
                        for piece in answer.add(event):
                            yield piece
                        if answer.end_ns:
                            break
                    if not received:
                        break
                    if not answer.has_begun and len(start) < READ_BYTES:
                        start += received
                    if events.held > _LONGEST_EVENT:
                        raise BadAnswer("an event of the stream is over 16 MiB")
                if not answer.has_begun:
                    said = start.decode(errors="replace")
                    kind = response.content_type
                    raise BadAnswer(f"the server sent {kind}, with no stream in it: {said}")
                answer.finish()
            except BadAnswer as problem:
                raise self._error("StreamError", str(problem)) from None
            await _read_rest(response)


async def _read_rest(response: "aiohttp.ClientResponse") -> None:
    """Only a response that was read frees its connection. The answer is whole, come what may."""
    import aiohttp

    if not response.content.at_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await response.content.read()


def _fixed_length(body: dict[str, Any]) -> int:
    """The tokens that a request wants in each choice, or 0 if it lets the model end it."""
    length = body.get("max_completion_tokens") or body.get("max_tokens")
    return length if body.get("ignore_eos") and isinstance(length, int) else 0


class _Completion(CountedStream):
    def __init__(self, stream: Callable[[Answer], AsyncIterator[str]], asked: TokenCounts) -> None:
        self._stream = stream
        self._asked = asked
        self._answer = Answer()

    def __aiter__(self) -> AsyncIterator[str]:
        self._answer = Answer()
        return self._stream(self._answer)

    def correct(self, reply: Reply, *, has_own_count: bool) -> None:
        answer = self._answer
        reply.end_ns = answer.end_ns
        reply.counts = self._asked._replace(
            asked_output=self._asked.asked_output * answer.choices,
            input=answer.input_tokens,
            output=answer.tokens,
            cached=answer.cached_tokens,
        )
        if not has_own_count:
            reply.tokens = answer.tokens or reply.tokens
            reply.tokens_are_guessed = answer.tokens is None
            reply.pace = answer.pace()
        if answer.choices > 1:
            reply.gaps = answer.gaps
            reply.pace = answer.pace()
        else:  # So that it is what follows from the call's latency and TTFT.
            reply.pace = reply.pace._replace(time_ns=reply.end_ns - reply.first_token_ns)
