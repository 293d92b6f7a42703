"""Finding the object that `module:attr` or `file.py:attr` names."""

import importlib
import inspect
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from asyncmon.cli._bench.failures import explained
from asyncmon.cli._errors import CommandError

_MOST_SUGGESTIONS = 8

_folders: set[Path] = set()  # those that files have been imported from


def find(reference: str) -> Any:
    """Import what the reference names. `attr` may have dots, and may end in `()` to be called."""
    source, _, path = reference.rpartition(":")
    names = path.removesuffix("()").split(".")
    if not source or not all(map(str.isidentifier, names)):
        raise CommandError(f"{reference!r} is not of the form module:name or file.py:name")
    with explained(f"cannot import {source}"):
        found: Any = _import(source)
        for name in names:
            if not hasattr(found, name):
                raise CommandError(f"{source} has no {'.'.join(names)!r}{_suggestions(found)}")
            found = getattr(found, name)
    if not path.endswith("()"):
        return found
    with explained(f"{reference} failed"):
        return found()


def _suggestions(owner: object) -> str:
    """The end of an error's message, which names what could be called instead."""
    names = []
    for name, value in getattr(owner, "__dict__", {}).items():
        if name.startswith("_") or not callable(value):
            continue
        is_imported = inspect.isroutine(value) and inspect.getmodule(value) is not owner
        if not is_imported:
            names.append(name)
    if not names:
        return ""
    return f"; it has {', '.join(names[-_MOST_SUGGESTIONS:])}"


def _import(source: str) -> ModuleType:
    if source.endswith(".py"):
        return _import_file(Path(source))
    if os.getcwd() not in sys.path:  # as `python -m` does, and the console script does not
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(source)


def _import_file(given: Path) -> ModuleType:
    """Import it under its own name, with its folder on the path, so that a process finds it."""
    if not given.is_file():
        raise CommandError(f"{given}: no such file")
    path = given.resolve()
    _enter(path.parent)
    module = sys.modules.get(path.stem)
    if module is not None:
        if _file_of(module) == path:
            return module
        raise CommandError(f"{given} has the name of a module that is already in use; rename it")
    spec = spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[path.stem] = module
    spec.loader.exec_module(module)
    return module


def _enter(folder: Path) -> None:
    """Put the folder first on the path."""
    for earlier in _folders - {folder}:
        _forget_namesakes(earlier, folder)
    _folders.add(folder)
    sys.path.insert(0, str(folder))


def _forget_namesakes(earlier: Path, folder: Path) -> None:
    """Forget the modules from an earlier folder that this one has too, by name.

    Otherwise `new/model.py` would import the `layers.py` of `old/`, and be compared with itself.
    """
    for name, module in list(sys.modules.items()):
        file = _file_of(module)
        if file is None:
            continue
        top = name.partition(".")[0]
        is_from_earlier = file.is_relative_to(earlier / top) or file == earlier / f"{top}.py"
        if is_from_earlier and PathFinder.find_spec(top, [str(folder)]):
            del sys.modules[name]


def _file_of(module: object) -> Path | None:
    """The module's file or, for a package without `__init__.py`, its folder."""
    known = getattr(module, "__dict__", {})  # some modules make up any attribute that is asked for
    locations = getattr(known.get("__spec__"), "submodule_search_locations", None)
    file = known.get("__file__") or next(iter(locations or ()), None)
    return Path(file) if isinstance(file, str) else None
