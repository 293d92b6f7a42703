"""The modules and functions that may hold the loop, with all that they call."""

import itertools
from collections.abc import Iterator

from asyncmon._events.matching import compile_globs


class AllowList:
    """A glob names a package, a module, a class or a function, the last two also without module."""

    def __init__(self, globs: list[str]) -> None:
        dotted = [glob.replace(":", ".") for glob in globs]  # as entry points are written
        self._pattern = compile_globs(dotted)

    def allows(self, module: str, qualified_name: str) -> bool:
        function = qualified_name.rpartition(".")[2]
        whole = dotted_name(module, qualified_name)
        names = [*_with_parents(whole), *_with_parents(qualified_name), function]
        return any(map(self._pattern.match, names))


def dotted_name(module: str, qualified_name: str) -> str:
    """Such as "shop.cache.Cache.load"."""
    return f"{module}.{qualified_name}".replace(".<locals>", "").lstrip(".")


def _with_parents(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), "{}.{}".format)
