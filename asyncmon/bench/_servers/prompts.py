"""Prompts from a file."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncmon.bench._servers.prompt_entries import EXAMPLE, are_messages, request_of
from asyncmon.bench._servers.prompt_tables import is_table, table_entries

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_prompts(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The prompts in a UTF-8 file, each as an input for `OpenAITarget`.

    The file is plain text with a prompt on each line, CSV with a "prompt" column, JSON Lines, or
    one JSON array. A JSON prompt is a string, a list of messages, a ShareGPT conversation, or an
    object with "messages", "prompt" or "text". An object or a row may have fields of its request,
    such as "max_tokens". Raises `ValueError`, naming any bad line.
    """
    where = os.fspath(path)
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"{where}, line {line}: it is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{where} is not UTF-8 text; save it as UTF-8")
    if text.startswith("version https://git-lfs."):
        raise ValueError(f"{where} is a Git LFS pointer, not the prompts; run `git lfs pull`")
    prompts = []
    for place, entry in _entries(_unfenced(text), where):
        try:
            request = request_of(entry)
        except ValueError as error:
            raise ValueError(f"{where}, {place}: {error}") from None
        if request:
            prompts.append(request)
    if not prompts:
        raise ValueError(f"{where} holds no prompts; put one on each line")
    return prompts


def _unfenced(text: str) -> str:
    """Without a Markdown fence around it all, as when prompts are copied from a chat."""
    is_fenced = text.startswith("```") and text.rstrip().endswith("\n```")
    if not is_fenced or text.count("\n```") > 1:
        return text
    return text[text.index("\n") : text.rindex("```")]  # Each line keeps its number.


def _entries(text: str, where: str) -> list[tuple[str, Any]]:
    """Each prompt as the file has it, after the words for its place there."""
    lines = _filled_lines(text)
    start = "".join(text[:200].split())
    is_json = where.lower().endswith(_JSON_SUFFIXES) or start.startswith(('{"', '[{"'))
    if not is_json and is_table(text, where):
        return table_entries(text, where)
    if not is_json:
        return [(f"line {number}", line) for number, line in lines.items()]
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
        if isinstance(whole, list) and not are_messages(whole):
            return [(f"entry {number}", entry) for number, entry in enumerate(whole, 1)]
        if len(lines) > 1:
            return [("entry 1", whole)]
    first_line = next(iter(lines.values()), "")
    if first_line in ("[", "{"):
        # A document that is spread over lines is parsed as one, so that the error is at its fault.
        return [("line 1", _parsed(text, 1, where))]
    return [(f"line {number}", _parsed(line, number, where)) for number, line in lines.items()]


def _filled_lines(text: str) -> dict[int, str]:
    """The lines that are not blank, by their number."""
    # Not `splitlines`, which would also cut a prompt at U+2028 or a form feed.
    lines = map(str.strip, text.split("\n"))
    return {number: line for number, line in enumerate(lines, 1) if line}


def _parsed(piece: str, line: int, where: str) -> Any:
    try:
        return json.loads(piece)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        problem = getattr(error, "msg", error)
        raise ValueError(f"{where}, line {line}: it is not JSON ({problem}); {EXAMPLE}") from None
