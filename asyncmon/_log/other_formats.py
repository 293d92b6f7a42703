"""Naming a file of metrics that is no log, and saying how to get one."""

import csv
import re
from pathlib import Path

TRAINER_STATE = (
    "it is the state of a Hugging Face Trainer; "
    "make a log of it with jq -c '.log_history[]' FILE > log.jsonl"
)
GLOBS = ("*tfevents*", "trainer_state.json", "*.csv", "*.wandb")
"""How trainers name such files."""

_HEAD = 4096  # bytes
_BY_THE_COMMAND = "asyncmon run logs what a script gives to"
_COLUMN = re.compile(r"\s*([^\W\d][^{}:]*)?")


def format_of(path: Path) -> str | None:
    """A sentence that begins with "it is". None if the format is not known."""
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return None
    if b"brain.Event:" in head:
        return f"it is an event file of TensorBoard's; {_BY_THE_COMMAND} add_scalar"
    if head.startswith(b":W&B"):
        return f"it is a run of Weights & Biases; {_BY_THE_COMMAND} wandb.log"
    text = head.decode("utf-8-sig", errors="replace")
    if text.lstrip().startswith("{") and '"log_history"' in text:
        return TRAINER_STATE
    if _is_table(text.splitlines()[:2]):
        return (
            "it is CSV; make a log of it with pandas.read_csv(FILE, sep=None)"
            ".to_json('log.jsonl', orient='records', lines=True)"
        )
    return None


def _is_table(lines: list[str]) -> bool:
    """Whether they are a header, and a row with as many cells."""
    if len(lines) < 2 or not all(line.expandtabs().isprintable() and line for line in lines):
        return False
    for delimiter in ",;\t":
        header, row = (next(csv.reader([line], delimiter=delimiter)) for line in lines)
        if len(header) == len(row) > 1 and all(map(_COLUMN.fullmatch, header)):
            return True
    return False
