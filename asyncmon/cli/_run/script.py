"""Running a script or a module in this process, as `python` itself would."""

import builtins
import importlib.machinery
import io
import os
import pkgutil
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from asyncmon._runtime.frames import without_our_frames

# What `python -m` calls. The public `run_module` would put the old `__main__` back too early.
_run_module_as_main = vars(runpy)["_run_module_as_main"]


class Script:
    """`command` is what would follow `python`: a path or `-m` and a name, and then arguments."""

    def __init__(self, command: list[str]) -> None:
        self.command = command
        self._module = command[1] if command[0] == "-m" else None
        self._path = os.path.join(os.getcwd(), command[0])
        self.stem = self._module or Path(os.path.abspath(self._path)).stem

    def run(self) -> None:
        main = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        self._replaced = sys.modules["__main__"]  # its code is still running
        sys.modules["__main__"] = main
        if self._module is not None:
            sys.argv[:] = ["-m", *self.command[2:]]
            _search_first(os.getcwd())
            _run_module_as_main(self._module)
            return

        sys.argv[:] = self.command
        if pkgutil.get_importer(self._path) is not None:  # a folder or a zip file
            if sys.flags.safe_path:  # Python puts it on the path even so
                sys.path.insert(0, self._path)
            else:
                _search_first(self._path)
            _run_module_as_main("__main__", alter_argv=False)
            return

        _search_first(os.path.dirname(os.path.realpath(self._path)))
        loader = importlib.machinery.SourceFileLoader("__main__", self._path)
        vars(main).update(__file__=self._path, __cached__=None, __loader__=loader)
        with io.open_code(self._path) as file:
            source = file.read()
        code = compile(source, self._path, "exec", dont_inherit=True)
        exec(code, vars(main))

    def hide_own_frames(self, error: BaseException) -> None:
        """Have Python, which prints the error and chooses the exit status, leave our frames out."""
        hook = sys.excepthook
        scripts_part = without_our_frames(error.__traceback__)

        def print_error(kind: type[BaseException], value: BaseException, whole: Any) -> None:
            sys.excepthook = hook
            shown = scripts_part if value is error else whole
            sys.last_traceback = shown
            hook(kind, value.with_traceback(shown), shown)

        sys.excepthook = print_error


def _search_first(folder: str) -> None:
    """Put `folder` on the path, in place of the one that Python put there for this command."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
