"""The subcommands, and what becomes of their errors."""

import io
import sys
from collections.abc import Sequence

import typer

from asyncmon._events.secrets import mask
from asyncmon._text.values import printable
from asyncmon.cli._bench.commands import bench
from asyncmon.cli._compare import compare
from asyncmon.cli._errors import CommandError, reason
from asyncmon.cli._report.command import report

app = typer.Typer(
    help="Find out how a run went and why, and benchmark a model.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (report, bench, compare):
    app.command()(_command)


@app.command("run")
def _run_in_help() -> None:
    """Run a program unchanged, and say where its time went or why it died."""
    # `main` hands `asyncmon run` over before typer sees it.
    raise CommandError("run must be the first argument, as in: asyncmon run script.py")


def run(args: Sequence[str]) -> int:
    """Run a subcommand, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    command = typer.main.get_command(app)
    try:
        command.main(list(args) or ["--help"], prog_name="asyncmon")
    except SystemExit as done:
        return int(done.code or 0)
    except (CommandError, OSError) as error:
        print(f"asyncmon: {printable(mask(reason(error)))}", file=sys.stderr)
    return 2
