"""Watching the program's imports, and keeping ours out of their way.

Every process of a job imports this, so it imports only what Python has loaded anyway.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from types import ModuleType
    from typing import Any

    Action = Callable[[ModuleType], object]

STANDARD = os.path.dirname(os.__file__)
"""The folder of the standard library."""

_actions: "dict[str, list[Action]]" = {}  # by the name of a module that is yet to be imported


def after_import(name: str, action: "Action") -> None:
    """Call `action` with that module: now, or once it has been imported. It must not raise."""
    module = sys.modules.get(name)
    is_on_its_way = name in _actions
    if module is not None and not is_on_its_way:
        action(module)
        return
    _actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def scripts_folder() -> str | None:
    """The one that Python is about to put first on the path, if any."""
    if sys.flags.safe_path:
        return None
    try:
        script = os.path.realpath("" if sys.argv[0] in ("-", "-c", "-m") else sys.argv[0])
    except OSError:  # the working folder has been removed
        return None
    return script if os.path.isdir(script) else os.path.dirname(script)


def unshadow(names: "Iterable[str]", folder: str | None) -> None:
    """Forget those of these modules in whose place the script would find one of its own."""
    if folder is None:
        return
    packages = {name for name in names if "." not in name}
    shadowed = {name for name in packages if _is_shadowed(name, folder)}
    for name in names:
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]


def _is_shadowed(name: str, folder: str) -> bool:
    ours = getattr(sys.modules[name], "__spec__", None)
    if ours is None or not ours.has_location:  # one that is built in comes before any file
        return False
    theirs = PathFinder.find_spec(name, [folder])
    return theirs is not None and theirs.has_location and theirs.origin != ours.origin


class _Finder:
    """Has the other finders find a module, and wraps the loader that they choose."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> ModuleSpec | None:
        if name not in _actions:
            return None
        position = sys.meta_path.index(self)
        for finder in sys.meta_path[position + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is None:
                continue
            if spec.loader is not None:
                spec.loader = _Loader(spec)  # type: ignore[assignment]
            return spec
        return None


class _Loader:
    """Has the real loader run the module, and then calls the actions."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        name = self._spec.name
        # The module never sees this wrapper.
        module.__loader__ = self._loader
        self._spec.loader = self._loader
        try:
            self._loader.exec_module(module)
        except BaseException as error:
            if error.__traceback__ is not None:  # nor does its traceback show it
                error.__traceback__ = error.__traceback__.tb_next
            raise
        for action in _actions.pop(name, ()):
            action(module)


_finder = _Finder()
