"""A timer around each kind of function."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from asyncmon._runtime.callables import is_async
from asyncmon._runtime.checks import brief

if TYPE_CHECKING:
    from asyncmon._metrics.timer import Timer

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, new_timer: Callable[[], "Timer"]) -> F:
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(decorate(function.__func__, new_timer)))
    if not callable(function):
        raise TypeError(f"a timer decorates a function, not {brief(function)}; use `with` instead")

    async def awaited(awaitable: Awaitable[Any]) -> Any:
        with new_timer():
            return await awaitable

    def plain(*args: Any, **kwargs: Any) -> Any:
        timer = new_timer().__enter__()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            timer.__exit__(type(error), error, None)
            raise
        if inspect.iscoroutine(result):  # another decorator hides that the function is async
            timer._cancel()
            return awaited(result)
        timer.__exit__(None, None, None)
        return result

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await awaited(function(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with new_timer():
            return (yield from function(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        with new_timer():
            resume = inner.asend(None)
            while True:  # what `yield from` does, which async generators lack
                try:
                    item = await resume
                except StopAsyncIteration:
                    return
                try:
                    resume = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    resume = inner.athrow(error)

    wrapper: Callable[..., Any] = plain
    if is_async(function):
        wrapper = coroutine
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    return cast(F, functools.wraps(function)(wrapper))
