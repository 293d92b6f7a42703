"""Acting on a module as soon as the script has imported it, and never importing it for that."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from asyncmon._runtime.warn import warn

Action = Callable[[ModuleType], None]


def after_import(actions: dict[str, Action]) -> None:
    for name in actions.keys() & sys.modules.keys():
        _act(actions.pop(name), sys.modules[name])
    sys.meta_path.insert(0, _Finder(actions))


class _Finder:
    """It leaves the finding to the others, and only follows up their loader."""

    def __init__(self, actions: dict[str, Action]) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, self._actions)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, spec: ModuleSpec, actions: dict[str, Action]) -> None:
        self._spec, self._actions = spec, actions
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        if (action := self._actions.pop(self._spec.name, None)) is not None:
            _act(action, module)


def _act(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except Exception as error:
        warn(f"asyncmon run cannot time what {module.__name__} does", error)
