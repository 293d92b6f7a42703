"""A timer, or another context manager, around the whole of each kind of function."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, cast

from asyncmon._runtime.callables import is_async
from asyncmon._runtime.checks import brief
from asyncmon._runtime.untraced import untraced

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., Any]


class OneUse(Protocol):
    """A context manager that can be told to record nothing: a `Timer`, or a `Scope`."""

    def __enter__(self) -> object: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...
    def cancel(self) -> None: ...


NewTimer = Callable[[], OneUse]


class Scope(Generic[T]):
    """A `with` block. As a decorator, it lasts until a coroutine or a generator has ended."""

    __slots__ = ("_args", "_function", "_generator", "_kwargs", "_value")

    def __init__(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self._generator: Generator[T, None, None] = function(*args, **kwargs)

    @untraced
    def __enter__(self) -> T:
        # Not `next`: Ctrl-C can land after that call, and nobody would then end the block.
        for value in self._generator:
            self._value = value
            return value
        raise RuntimeError(f"call {self._function.__name__}() again for each `with` block")

    @untraced
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None:
        if error is None:
            next(self._generator, None)
            return
        try:
            self._generator.throw(error)
        except BaseException as raised:
            # A generator turns a `StopIteration` into a `RuntimeError`.
            is_converted = isinstance(error, StopIteration) and raised.__cause__ is error
            if raised is not error and not is_converted:
                raise
        error.__traceback__ = traceback  # without the generator's frames

    def __call__(self, function: F) -> F:
        return decorate(function, self._renewed)

    def cancel(self) -> None:
        """Record nothing of this use, if what it yielded is a timer."""
        if cancel := getattr(self._value, "cancel", None):
            cancel()

    @untraced
    def _renewed(self) -> "Scope[T]":
        return Scope(self._function, self._args, self._kwargs)


def scope(generator: Callable[P, Iterator[T]]) -> Callable[P, Scope[T]]:
    """`contextlib.contextmanager` for public names, which users also put on an `async def`.

    contextlib's decorator would cover only the making of the coroutine, and wrapping its manager
    would slow a timer down. The generator must not swallow the block's error.
    """

    @functools.wraps(generator)
    @untraced
    def new_scope(*args: P.args, **kwargs: P.kwargs) -> Scope[T]:
        return Scope(generator, args, kwargs)

    return new_scope


def decorate(function: F, new_timer: NewTimer) -> F:
    """Wrap it so that each call runs inside a new timer, to the end of what it returns."""
    if isinstance(function, staticmethod | classmethod):
        return cast(F, type(function)(decorate(function.__func__, new_timer)))
    if not callable(function):
        raise TypeError(f"a timer decorates a function, not {brief(function)}; use `with` instead")

    def plain(*args: Any, **kwargs: Any) -> Any:
        timer = new_timer()
        timer.__enter__()
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            timer.__exit__(type(error), error, error.__traceback__)
            raise
        # Another decorator may hide what kind of function it is.
        follow = _FOLLOWERS.get(type(result))
        if follow and (inspect.iscoroutine(result) or _is_generator(inspect.unwrap(function))):
            timer.cancel()
            timer.__exit__(None, None, None)
            return follow(new_timer, lambda: result)()
        timer.__exit__(None, None, None)
        return result

    wrapper: Function = plain
    if is_async(function):
        wrapper = _follow_coroutine(new_timer, function)
    elif inspect.isasyncgenfunction(function):
        wrapper = _follow_async_generator(new_timer, function)
    elif inspect.isgeneratorfunction(function):
        wrapper = _follow_generator(new_timer, function)
    return cast(F, functools.wraps(function)(wrapper))


def _is_generator(function: Function) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _follow_coroutine(new_timer: NewTimer, function: Function) -> Function:
    async def timed(*args: Any, **kwargs: Any) -> Any:
        with new_timer():
            return await function(*args, **kwargs)

    return timed


def _follow_generator(new_timer: NewTimer, function: Function) -> Function:
    def timed(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with new_timer():
            return (yield from function(*args, **kwargs))

    return timed


def _follow_async_generator(new_timer: NewTimer, function: Function) -> Function:
    async def timed(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = function(*args, **kwargs)
        with new_timer():
            resume = _start_unseen(inner)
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

    return timed


def _start_unseen(inner: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Hide it from the loop, which would close it at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


_FOLLOWERS: dict[type, Callable[[NewTimer, Function], Function]] = {
    types.CoroutineType: _follow_coroutine,
    types.GeneratorType: _follow_generator,
    types.AsyncGeneratorType: _follow_async_generator,
}
