"""Which program the words after `asyncmon run` mean, and what to call it."""

import errno
import os
import shutil
import sys
from pathlib import Path

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")
_SCRIPT_SUFFIXES = (".py", ".sh")
# A shell's exit codes, and Python's for a script that is not there.
_NOT_FOUND = 127
_NOT_EXECUTABLE = 126
_NO_SCRIPT = 2


class Refusal(Exception):
    """Why the command cannot be started."""

    def __init__(self, reason: str, exit_code: int = 2) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


def resolve(words: list[str]) -> tuple[str, list[str]]:
    """The file to execute, and its arguments from its own name on."""
    first = words[0]
    is_python = first.endswith(_PYTHON_SUFFIXES)
    if first == "-m" or _is_folder_to_run(Path(first)) or (is_python and os.path.exists(first)):
        return sys.executable, [*_this_python(), *words]
    if found := shutil.which(first) or shutil.which(os.path.join(os.curdir, first)):
        return found, words
    if not os.path.exists(first):
        if is_python:
            raise Refusal(f"there is no file {first!r}", _NO_SCRIPT)
        raise Refusal(f"there is no command or file {first!r}", _NOT_FOUND)
    if first.endswith(".sh"):
        reason = f"{first!r} is not executable; put bash before it, or use chmod +x"
        raise Refusal(reason, _NOT_EXECUTABLE)
    return sys.executable, [*_this_python(), *words]  # a package, or a script with no suffix


def refusal_for(error: OSError, word: str) -> Refusal:
    code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
    advice = "; check its #! line" if error.errno in (errno.ENOENT, errno.ENOEXEC) else ""
    return Refusal(f"cannot start {word!r}: {error.strerror}{advice}", code)


def script_of(words: list[str]) -> str:
    """The first script or module among the words, or else the program."""
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(_SCRIPT_SUFFIXES) and "=" not in word and not set(word) & set(" \n"):
            return Path(word).name
        if before == "-m" and not word.startswith("torch.distributed."):
            return word
    return Path(os.path.abspath(words[words[0] == "-m"])).name


def stem_of(script: str) -> str:
    if script.endswith(_PYTHON_SUFFIXES + _SCRIPT_SUFFIXES):
        return Path(script).stem
    return script


def _is_folder_to_run(folder: Path) -> bool:
    """A package is none, and often has the name of its own command."""
    return os.path.isfile(folder / "__main__.py") and not os.path.isfile(folder / "__init__.py")


def _this_python() -> list[str]:
    """With the options that it was given before `-m asyncmon`, such as torchrun's `-u`."""
    ours = len(sys.argv) - 1
    *options, flag, module = ["", *sys.orig_argv[: len(sys.orig_argv) - ours]]
    if (flag, module) != ("-m", "asyncmon"):
        return [sys.executable]
    return [sys.executable, *options[2:]]
