"""One streamed answer in OpenAI's form: its text, its tokens, its pace, and whether it failed."""

from dataclasses import dataclass
from typing import Any

import msgspec

from asyncmon._runtime import clock
from asyncmon.bench._callers.replies import UNKNOWN_PACE, Pace
from asyncmon.bench._servers.sse import ServerEvent

_MOST_TOKENS_A_CHUNK = 8  # With more, and with less than a byte for each, some were not streamed.


class BadAnswer(Exception):
    """Its text may quote the server, and so hold a secret."""


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class _Choice(msgspec.Struct):
    index: int | None = None
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: Any = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True)
class _Generation:
    """One of a request's `n` choices, from its first token on."""

    first_ns: int
    latest_ns: int
    finish_ns: int = 0


class Answer:
    """Give it each event until `end_ns` is set or the stream ends, and then call `finish`."""

    def __init__(self) -> None:
        self.end_ns = 0
        self.has_begun = False
        """An event has come."""
        self.gaps: list[int] = []
        """Between the chunks of each choice."""
        self._generations: dict[int, _Generation] = {}
        self._usages: dict[int, _Usage] = {}  # by the choice that was heard of last
        self._latest_choice = 0
        self._finish_reason: Any = None
        self._stray = b""  # what came after the last chunk, and was none
        self._chunks = 0  # that had output
        self._streamed_bytes = 0
        self._streamed_reasoning = False

    def add(self, event: ServerEvent) -> list[str]:
        """The pieces of text in an event. Other tokens, such as reasoning, give "" for a piece."""
        self.has_begun = True
        if event.name == b"error":
            raise BadAnswer(f"the server reported an error: {_text_of(event.data)}")
        if event.data == b"[DONE]":
            self.end_ns = clock.real_ns()
            return []
        chunk = self._chunk_in(event)
        if chunk is None:
            return []
        if chunk.error or chunk.object == "error":
            raise BadAnswer(f"the server reported an error: {chunk.error or _text_of(event.data)}")
        is_other = chunk.choices is None and chunk.usage is None  # such as {"detail": "..."}
        self._stray = event.data if is_other else b""
        pieces = []
        for choice in chunk.choices or ():
            piece = self._add_choice(choice)
            if piece is not None:
                pieces.append(piece)
        if chunk.usage:
            self._usages[self._latest_choice] = chunk.usage
        return pieces

    def _chunk_in(self, event: ServerEvent) -> _Chunk | None:
        """None for a ping, or the like."""
        try:
            return _decode(event.data)
        except ValueError as error:
            if event.name not in (b"", b"message"):
                return None
            if event.data.startswith(b"{"):
                raise BadAnswer(f"a chunk is not in OpenAI's form: {error}") from None
            self._stray = event.data
            return None

    def _add_choice(self, choice: _Choice) -> str | None:
        now = clock.real_ns()
        index = choice.index or 0
        self._latest_choice = index
        piece, output = self._output_of(choice)
        generation = self._generations.get(index)
        if output:
            self._chunks += 1
            self._streamed_bytes += len(str(output).encode(errors="replace"))
            if generation:
                self.gaps.append(now - generation.latest_ns)
                generation.latest_ns = now
            else:
                generation = _Generation(now, now)
                self._generations[index] = generation
        elif generation and not choice.finish_reason:
            self._streamed_bytes += 1  # a token that has no text, as past an ignored end
        if reason := choice.finish_reason:
            if reason in ("error", "abort"):
                raise BadAnswer(f"the server cut the answer short: its finish_reason is {reason!r}")
            self._finish_reason = reason
            if generation:
                generation.finish_ns = now
        return piece if output else None

    def _output_of(self, choice: _Choice) -> tuple[str, Any]:
        """The answer's text in it, and whatever it has that took tokens."""
        delta = choice.delta
        if delta is None:
            return choice.text or "", choice.text
        reasoning = delta.reasoning_content or delta.reasoning
        if reasoning:
            self._streamed_reasoning = True
        if delta.content:
            return str(delta.content), delta.content
        calls = delta.tool_calls or delta.function_call
        return "", reasoning or calls or delta.refusal or delta.audio

    def finish(self) -> None:
        """Raise unless the answer is whole."""
        if self._stray and not self._finish_reason:
            raise BadAnswer(f"the last event is not in OpenAI's form: {_text_of(self._stray)}")
        if not (self._finish_reason or self.end_ns):
            raise BadAnswer("the stream broke off before the answer was done")
        if not self._chunks:
            raise BadAnswer(self._emptiness())
        if not self.end_ns:
            self.end_ns = clock.real_ns()

    def _emptiness(self) -> str:
        words = "the answer is empty"
        if self._finish_reason:
            words += f", and its finish_reason is {self._finish_reason!r}"
        if self._reasoning_tokens:
            words += f": {self._reasoning_tokens} tokens went into reasoning, so allow more"
        return words

    @property
    def _usage(self) -> _Usage:
        return self._usages.get(self._latest_choice) or _Usage()

    @property
    def _reasoning_tokens(self) -> int:
        details = self._usage.completion_tokens_details or _Details()
        return details.reasoning_tokens or 0

    @property
    def input_tokens(self) -> int | None:
        return self._usage.prompt_tokens or None

    @property
    def cached_tokens(self) -> int | None:
        if self._counts_each_choice:  # Then one choice has the prompt from the cache of another.
            return None
        details = self._usage.prompt_tokens_details or _Details()
        return details.cached_tokens

    @property
    def tokens(self) -> int | None:
        """Those of all choices, by the server's count."""
        if self._counts_each_choice:
            return sum(usage.completion_tokens or 0 for usage in self._usages.values())
        return self._usage.completion_tokens or None

    @property
    def _counts_each_choice(self) -> bool:
        """llama.cpp gives a usage for each choice, where others end with one for all."""
        return len(self._usages) > 1 and (self._usage.completion_tokens or 0) < self._chunks

    @property
    def choices(self) -> int:
        return len(self._generations)

    def pace(self) -> Pace:
        tokens = self._streamed_tokens()
        came_at_once = self._chunks == self.choices and tokens > 2 * self.choices  # 1 may be an end
        has_unseen = tokens > max(self._streamed_bytes, _MOST_TOKENS_A_CHUNK * self._chunks)
        if came_at_once or has_unseen:
            return UNKNOWN_PACE
        time_ns = 0
        for generation in self._generations.values():
            # A choice may be done long before the others.
            finish_ns = generation.finish_ns if self.choices > 1 else 0
            time_ns += (finish_ns or self.end_ns) - generation.first_ns
        return Pace(time_ns, max(tokens - self.choices, 0))

    def _streamed_tokens(self) -> int:
        """Reasoning that is not streamed is over by the first chunk, so it is part of TTFT."""
        tokens = self.tokens or self._chunks
        visible = tokens - self._reasoning_tokens
        if self._streamed_reasoning or visible <= 0:
            return tokens
        # A server may stream its reasoning as plain text, or leave it out of its count.
        return min(visible, tokens, key=lambda count: abs(count - self._chunks))


def _text_of(data: bytes) -> str:
    return data.decode(errors="replace")
