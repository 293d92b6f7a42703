"""How the guards' messages show a place in the code."""

import linecache
import os

from asyncmon._probes.stacks import Origin


def short_place(file: str, line: int) -> str:
    """`file:line`, relative to the working folder if the file is under it."""
    try:
        folder = os.getcwd()
    except OSError:  # a test removed it
        return f"{file}:{line}"
    return f"{file.removeprefix(folder + os.sep)}:{line}"


def describe_origin(origin: Origin) -> str:
    """`file:line`, and under it that line's code."""
    place = short_place(*origin)
    code = linecache.getline(*origin).strip()
    return f"{place}\n    {code}" if code else place
