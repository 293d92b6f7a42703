"""Following what a model returns to its end: awaitables, futures and streams."""

import inspect
import operator
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
from anyio.lowlevel import checkpoint

from asyncmon._events.secrets import mask
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief
from asyncmon._runtime.wakeup import Wakeup
from asyncmon.bench._callers.workload import Workload

_CHUNKS_IN_A_ROW = 1024
_CLOSING_SECONDS = 1.0


class UsageError(TypeError):
    """The benchmark is set up wrongly. This is never counted as a failed call."""


class NeedsTasks(UsageError):
    """A thread or a process got a result that only a task can wait for."""


class CheckFailed(AssertionError):
    """`check` returned False."""


class StreamDropped(Exception):
    """The run no longer wants the rest of a stream."""


class Pace(NamedTuple):
    """TPOT is one over the other."""

    time_ns: int
    """From an answer's first token to its end, summed over the answers of one call."""
    tokens: int
    """Those that came in that time. Below 0 if that cannot be known."""


UNKNOWN_PACE = Pace(0, -1)


class TokenCounts(NamedTuple):
    """The lengths that a call asked for, or 0, and those that its server told of, or None."""

    asked_input: int = 0
    asked_output: int = 0
    may_be_cached: bool = False
    input: int | None = None
    output: int | None = None
    cached: int | None = None


class CountedStream:
    """A stream that learns more from its server than its chunks show."""

    def __aiter__(self) -> AsyncIterator[Any]:
        raise NotImplementedError

    def correct(self, reply: "Reply", *, has_own_count: bool) -> None:
        """Put that into the reply. With `has_own_count`, the user has counted its tokens."""
        raise NotImplementedError


class Reply:
    """What one call came to. Times are readings of the real clock, and 0 if there was none."""

    error: Exception | None = None
    first_token_ns = 0
    tokens = 0
    tokens_are_guessed = False
    """The server gave no count, so each chunk was taken for one token."""
    pace = Pace(0, 0)
    counts: TokenCounts | None = None
    check_ns = 0

    def __init__(self, result: Any, end_ns: int) -> None:
        self.result = result
        """For a stream, its chunks, if a check needs them."""
        self.end_ns = end_ns
        self.gaps: list[int] = []

    @classmethod
    def of_error(cls, error: Exception) -> "Reply":
        reply = cls(None, clock.real_ns())
        reply.error = error
        return reply


def is_finished(output: object) -> bool:
    return not (needs_loop(output) or is_future(output) or isinstance(output, Iterator))


def needs_loop(output: object) -> bool:
    return inspect.isawaitable(output) or isinstance(output, AsyncIterable)


def is_future(output: object) -> bool:
    """Such as those of `concurrent.futures`, gRPC and torch."""
    return hasattr(type(output), "add_done_callback")


class ReplyReader:
    """Turns what the model returned into a `Reply`."""

    def __init__(self, workload: Workload) -> None:
        self._count = workload.tokens
        self._check = workload.check

    def read(self, output: Any, end_ns: int, unwanted: Callable[[], bool]) -> Reply:
        """Wait on this thread for the output's end. `end_ns` is when the model returned."""
        while is_future(output) and not inspect.isawaitable(output):
            output = _result_of(output)
            end_ns = clock.real_ns()
        if isinstance(output, Iterator) and not inspect.isawaitable(output):
            return self._read_stream(output, unwanted)
        if needs_loop(output):
            if inspect.iscoroutine(output):
                output.close()
            raise NeedsTasks(
                f"the model returned a {type(output).__name__}, which this caller cannot await: "
                "pass callers='task'"
            )
        return self._whole(output, end_ns)

    async def aread(self, output: Any, unwanted: Callable[[], bool]) -> Reply:
        """Await the output's end."""
        end_ns = 0
        awaited = None
        # A connection pool, for one, gives itself when it is awaited.
        while output is not awaited and (inspect.isawaitable(output) or is_future(output)):
            awaited = output
            if inspect.isawaitable(output):
                output = await output
            else:
                output = await _future_result(output)
            end_ns = clock.real_ns()
        if isinstance(output, AsyncIterable):
            return await self._read_async_stream(output, unwanted)
        if not end_ns:
            raise UsageError(
                f"task callers need an async model, but this one returned "
                f"{type(output).__name__}: use callers='thread', and a number of them"
            )
        if isinstance(output, Iterator):
            return self._read_stream(output, unwanted)
        return self._whole(output, end_ns)

    def check(self, reply: Reply) -> None:
        """Fail the reply if the check does."""
        if self._check and reply.error is None:
            try:
                verdict = self._check(reply.result)
                if inspect.iscoroutine(verdict):
                    verdict.close()
                    raise UsageError("an async check needs task callers: make it a plain function")
                _heed(verdict)
            except Exception as error:
                reply.error = error
            reply.check_ns = clock.real_ns() - reply.end_ns

    async def acheck(self, reply: Reply) -> None:
        if self._check and reply.error is None:
            try:
                verdict = self._check(reply.result)
                if inspect.isawaitable(verdict):
                    verdict = await verdict
                _heed(verdict)
            except Exception as error:
                reply.error = error
            reply.check_ns = clock.real_ns() - reply.end_ns

    def _whole(self, result: object, end_ns: int) -> Reply:
        reply = Reply(result, end_ns)
        if self._count:
            reply.tokens = self._tokens_in(result)
        return reply

    def _read_stream(self, stream: Iterator[Any], unwanted: Callable[[], bool]) -> Reply:
        reply = Reply([], 0)
        try:
            for chunk in stream:
                self._add_chunk(reply, chunk)
                if unwanted():
                    raise StreamDropped
        except BaseException:
            with suppress(Exception):
                stream.close()  # type: ignore[attr-defined]
            raise
        _end_stream(reply)
        return reply

    async def _read_async_stream(self, stream: Any, unwanted: Callable[[], bool]) -> Reply:
        reply = Reply([], 0)
        chunks = 0
        iterator = aiter(stream)
        try:
            async for chunk in iterator:
                self._add_chunk(reply, chunk)
                chunks += 1
                if chunks % _CHUNKS_IN_A_ROW == 0:
                    await checkpoint()  # A stream that never suspends must not hold the loop.
                    if unwanted():
                        raise StreamDropped
        except BaseException:
            await _close(iterator, stream)
            raise
        _end_stream(reply)
        if isinstance(stream, CountedStream):
            stream.correct(reply, has_own_count=self._count is not None)
        return reply

    def _add_chunk(self, reply: Reply, chunk: object) -> None:
        """Count and time a chunk. Until the stream ends, `end_ns` is its latest token's time."""
        now = clock.real_ns()
        if self._check:
            reply.result.append(chunk)
        tokens = self._tokens_in(chunk) if self._count else 1
        if tokens:
            if reply.tokens:
                reply.gaps.append(now - reply.end_ns)
            else:
                reply.first_token_ns = now
            reply.end_ns = now
            reply.tokens += tokens

    def _tokens_in(self, chunk: object) -> int:
        assert self._count
        count = self._count(chunk)
        with suppress(TypeError):
            whole = operator.index(count)
            if 0 <= whole < 2**32:
                return whole
        raise UsageError(f"tokens() must return a whole number from 0 up, not {brief(count)}")


def _end_stream(reply: Reply) -> None:
    reply.end_ns = clock.real_ns()
    if reply.tokens:
        reply.pace = Pace(reply.end_ns - reply.first_token_ns, reply.tokens - 1)


def _heed(verdict: object) -> None:
    # None is what a check that only asserts returns. numpy and torch have a False of their own.
    if verdict is not None and not verdict:
        raise CheckFailed(f"check() returned {brief(verdict)}")


def _result_of(future: Any) -> Any:
    if hasattr(future, "result"):
        return future.result()
    return future.wait()  # torch's


async def _future_result(future: Any) -> Any:
    done = Wakeup()
    future.add_done_callback(lambda _: done.notify())
    try:
        await done.until(future.done)
    except BaseException:
        with suppress(Exception):
            future.cancel()
        raise
    return _result_of(future)


async def _close(*streams: Any) -> None:
    """Free the connection of a stream that was not read to its end."""
    with anyio.move_on_after(_CLOSING_SECONDS, shield=True):
        for stream in streams:
            with suppress(Exception):
                close = getattr(stream, "aclose", None) or stream.close
                await close()


def describe(error: BaseException) -> str:
    """Its type and its text, with no secret in it."""
    try:
        text = mask(str(error))[:1000]
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}".removesuffix(": ")
