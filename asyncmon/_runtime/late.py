"""Libraries that `asyncmon run` does not import ahead of a script, which would notice."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["OnFirstUse", "anyio"]


class OnFirstUse:
    """Stands for the module that `load` returns."""

    def __init__(self, load: Callable[[], object]) -> None:
        self._load_module = load

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools look at every global of every module
            raise AttributeError(name)
        value = getattr(self._load_module(), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import anyio
else:
    anyio = OnFirstUse(lambda: importlib.import_module("anyio"))  # pytest must import it first
