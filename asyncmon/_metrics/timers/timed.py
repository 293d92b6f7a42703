"""An iterable whose waits are timed."""

import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sized
from typing import Any

from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime.checks import brief
from asyncmon._runtime.untraced import untraced


class _Timed:
    def __init__(self, source: Any, series: TimedSeries) -> None:
        self._source = source
        self._series = series

    def __getattr__(self, name: str) -> Any:
        """Such as a DataLoader's `dataset` and `sampler`, or a generator's `close`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __repr__(self) -> str:
        return f"timed({self._series.name!r}, {brief(self._source)})"


class _Sized(_Timed):
    def __len__(self) -> int:
        return len(self._source)


class _Iterable(_Timed):
    def __iter__(self) -> Iterator[Any]:
        return _Iterator(_Lazy(self._source, iter), self._series)


class _Iterator(_Timed):
    def __iter__(self) -> Iterator[Any]:
        return self

    @untraced
    def __next__(self) -> Any:
        with Timer(self._series) as timer:
            try:
                return next(self._source)
            except StopIteration:  # no item was waited for
                timer.cancel()
                raise


class _AsyncIterable(_Timed):
    def __aiter__(self) -> AsyncIterator[Any]:
        return _AsyncIterator(_Lazy(self._source, aiter), self._series)


class _AsyncIterator(_Timed):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        with Timer(self._series) as timer:
            try:
                return await anext(self._source)
            except StopAsyncIteration:
                timer.cancel()
                raise


class _Lazy:
    """Makes the iterator in the first wait, since starting a DataLoader's workers is part of it."""

    def __init__(self, iterable: Any, start: Callable[[Any], Any]) -> None:
        self._iterator = functools.cache(lambda: start(iterable))

    def __next__(self) -> Any:
        return next(self._iterator())

    def __anext__(self) -> Any:
        return anext(self._iterator())


def timed_iterable(source: Any, series: TimedSeries) -> Any:
    """Wrap `source` in what is sized, sync or async, and can be iterated again, just as it is."""
    bases: list[type] = []
    if isinstance(source, AsyncIterator):
        bases.append(_AsyncIterator)
    elif isinstance(source, AsyncIterable):
        bases.append(_AsyncIterable)
    if isinstance(source, Iterator):
        bases.append(_Iterator)
    elif hasattr(source, "__iter__") or hasattr(source, "__getitem__"):
        bases.append(_Iterable)
    if not bases:
        raise TypeError(f"timed needs an iterable, sync or async, not {brief(source)}")
    if isinstance(source, Sized):
        bases.append(_Sized)
    return _combined(*bases)(source, series)


@functools.cache
def _combined(*bases: type) -> type:
    return type("Timed", bases, {})
