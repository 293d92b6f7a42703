"""Standing in for one of torch's functions, unseen by tracebacks and by `torch.compile`."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.compiler import is_dynamo_compiling

from asyncmon._runtime import patching
from asyncmon._runtime.frames import without_our_frames

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
End = Callable[[Any, BaseException | None], object]  # gets the result, or else the error
Begin = Callable[[Args, Kwargs], End | None]  # gets the arguments


def observe(owner: object, name: str, begin: Begin) -> None:
    """Call `begin` before each call of that function, and what it returns afterwards."""
    patching.replace(owner, name, lambda original: _wrapper(original, begin))


def hide_from_compiler(*hooks: Callable[..., Any]) -> None:
    """Call it once the compiler is imported, with all that a `Begin` or an `End` can be."""
    from asyncmon._torch.compiler import run_eagerly, skip_frame

    wrapper: CodeType = _wrapper(print, lambda args, kwargs: None).__code__
    skip_frame(wrapper)  # what it calls is compiled just as it would be without it
    for hook in (*hooks, without_our_frames):
        run_eagerly(hook.__code__)


def _wrapper(original: patching.Function, begin: Begin) -> patching.Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # which then traces only this
            return original(*args, **kwargs)
        end = begin(args, kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            if end is not None:
                end(None, error)
            raise
        if end is not None:
            end(result, None)
        return result

    return call
