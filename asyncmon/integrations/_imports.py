"""Running a function on a module as soon as the program imports it, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from asyncmon._runtime.warn import warn

Action = Callable[[ModuleType], None]


def after_import(actions: dict[str, Action]) -> None:
    """Call each action once with the module of that name: now, or when it has been imported."""
    for name in actions.keys() & sys.modules.keys():
        _act(actions.pop(name), sys.modules[name])
    sys.meta_path.insert(0, _Finder(actions))


class _Finder:
    """Has the other finders find a module, and wraps the loader that they choose."""

    def __init__(self, actions: dict[str, Action]) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        position = sys.meta_path.index(self)
        for finder in sys.meta_path[position + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader is not None:
                spec.loader = _Loader(spec, self._actions)  # type: ignore[assignment]
            return spec
        return None


class _Loader:
    """Has the real loader run the module, and then calls the action."""

    def __init__(self, spec: ModuleSpec, actions: dict[str, Action]) -> None:
        self._spec = spec
        self._actions = actions
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module never sees this wrapper.
        module.__loader__ = self._loader
        self._spec.loader = self._loader
        self._loader.exec_module(module)
        if (action := self._actions.pop(self._spec.name, None)) is not None:
            _act(action, module)


def _act(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        warn(f"asyncmon run cannot time what {module.__name__} does", error)
