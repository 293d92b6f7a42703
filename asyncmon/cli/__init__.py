"""The `asyncmon` command."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

__all__ = ["main"]

_EXTRA = ("typer", "rich", "msgspec")


def main(args: Sequence[str] | None = None) -> int:
    """Run the command with `args`, or else the process's own, and return its exit code."""
    args = sys.argv[1:] if args is None else list(args)
    if args[:1] == ["run"]:  # it needs no extra, and typer would read the script's arguments
        from asyncmon.cli._run.command import run_command

        return run_command(args[1:])
    missing = [name for name in _EXTRA if find_spec(name) is None]
    if missing:
        needs = ", ".join(missing)
        print(
            f"asyncmon: the command needs {needs}: install asyncmon's 'cli' extra", file=sys.stderr
        )
        return 2
    from asyncmon.cli._app import run

    return run(args)
