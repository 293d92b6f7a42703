"""Prompts from a file."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_KEYS = ("prompt", "text", "question", "instruction", "input")
# A data set's other columns, such as an id or the answer, are not for the server.
_REQUEST_KEYS = (
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "ignore_eos",
    "temperature",
    "top_p",
    "seed",
    "stop",
    "tools",
    "tool_choice",
    "response_format",
)
_EXAMPLE = 'write {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}'


def read_prompts(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The prompts in a UTF-8 file, each as an input for `OpenAITarget`.

    The file is plain text with a prompt on each line, JSON Lines, or one JSON array. A JSON
    prompt is a string, a list of messages, or an object with "messages", "prompt" or "text", and
    maybe fields of its request such as "max_tokens". Raises `ValueError`, naming any bad line.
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
    for place, entry in _entries(text, where):
        try:
            prompts.append(_request(entry))
        except ValueError as error:
            raise ValueError(f"{where}, {place}: {error}") from None
    if not prompts:
        raise ValueError(f"{where} holds no prompts; put one on each line")
    return prompts


def _entries(text: str, where: str) -> list[tuple[str, Any]]:
    """Each prompt as the file has it, after the words for its place there."""
    lines = _filled_lines(text)
    start = "".join(text[:200].split())
    is_json = where.lower().endswith(_JSON_SUFFIXES) or start.startswith(('{"', '[{"'))
    if not is_json:
        return [(f"line {number}", line) for number, line in lines.items()]
    with suppress(ValueError, RecursionError):
        whole = json.loads(text)
        if isinstance(whole, list) and not _are_messages(whole):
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
        raise ValueError(f"{where}, line {line}: it is not JSON ({problem}); {_EXAMPLE}") from None


def _request(entry: Any) -> dict[str, Any]:
    if isinstance(entry, str | list):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"{json.dumps(entry):.40} is no prompt; {_EXAMPLE}")
    if isinstance(entry.get("body"), dict):  # A line of a file for OpenAI's batch API.
        entry = entry["body"]
    keys = [key for key in ("messages", *_TEXT_KEYS) if entry.get(key) is not None]
    if not keys:
        raise ValueError(f"it has no prompt: {json.dumps(entry):.100}; {_EXAMPLE}")
    key = keys[0]
    prompt = entry[key]
    if key == "instruction" and isinstance(prompt, str) and entry.get("input"):  # Alpaca's form.
        prompt = f"{prompt}\n\n{entry['input']}"
    fields = _request_fields(entry)
    if _are_messages(prompt):
        return {"messages": prompt, **fields}
    if key == "messages" or not (isinstance(prompt, str) and prompt.strip()):
        raise ValueError(f"its {key} is {json.dumps(prompt):.40}; {_EXAMPLE}")
    return {"prompt": prompt, **fields}


def _request_fields(entry: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name in _REQUEST_KEYS:
        value = entry.get(name)
        if value is None:
            continue
        if name.endswith("_tokens"):
            count = re.fullmatch(r"(\d+)(\.0)?", str(value).strip())
            if not count:
                raise ValueError(f"its {name} is {json.dumps(value):.40}, not a whole number")
            value = int(count[1])
        fields[name] = value
    return fields


def _are_messages(value: object) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)
