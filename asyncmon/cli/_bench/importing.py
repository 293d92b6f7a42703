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
    """`attr` may have dots, and may end in `()` to be called."""
    source, _, path = reference.rpartition(":")
    names = path.removesuffix("()").split(".")
    if not source or not all(map(str.isidentifier, names)):
        raise CommandError(f"{reference!r} is not of the form module:name or file.py:name")
    with explained(f"cannot import {source}"):
        found: Any = _import_file(Path(source)) if source.endswith(".py") else _import(source)
        for name in names:
            if not hasattr(found, name):
                raise CommandError(f"{source} has no {'.'.join(names)!r}{_suggestions(found)}")
            found = getattr(found, name)
    with explained(f"{reference} failed"):
        return found() if path.endswith("()") else found


def _suggestions(owner: object) -> str:
    def is_its_own(value: object) -> bool:
        return not inspect.isroutine(value) or inspect.getmodule(value) is owner

    members = getattr(owner, "__dict__", {}).items()
    names = [n for n, v in members if callable(v) and is_its_own(v) and not n.startswith("_")]
    return f"; it has {', '.join(names[-_MOST_SUGGESTIONS:])}" if names else ""


def _import(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # as `python -m` does, and the console script does not
        sys.path.insert(0, os.getcwd())
    return importlib.import_module(name)


def _import_file(given: Path) -> ModuleType:
    """Under its own name and with its folder on the path, so that a process caller finds it."""
    if not given.is_file():
        raise CommandError(f"{given}: no such file")
    path = given.resolve()
    _enter(path.parent)
    if (module := sys.modules.get(path.stem)) is not None:
        if _file_of(module) == path:
            return module
        raise CommandError(f"{given} has the name of a module that is already in use; rename it")
    spec = spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[path.stem] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _enter(folder: Path) -> None:
    """Forget the modules that an earlier folder shares with this one, by name.

    Otherwise `new/model.py` would import the `layers.py` of `old/`, and be compared with itself.
    """
    earlier = _folders - {folder}
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = _file_of(module) if earlier else None
        was_theirs = file and any(
            file.is_relative_to(each / top) or file == each / f"{top}.py" for each in earlier
        )
        if was_theirs and PathFinder.find_spec(top, [str(folder)]):
            del sys.modules[name]
    _folders.add(folder)
    sys.path.insert(0, str(folder))


def _file_of(module: object) -> Path | None:
    """For a package without `__init__.py`, its folder."""
    known = getattr(module, "__dict__", {})  # some modules make up any attribute that is asked for
    locations = getattr(known.get("__spec__"), "submodule_search_locations", None)
    file = known.get("__file__") or next(iter(locations or ()), None)
    return Path(file) if isinstance(file, str) else None
