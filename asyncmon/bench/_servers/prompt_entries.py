"""From one entry of a file of prompts to the fields of its request."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

TEXT_KEYS = ("prompt", "text", "question", "instruction", "input")
PROMPT_KEYS = ("messages", *TEXT_KEYS, "conversations", "conversation")
EXAMPLE = 'write {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}'
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "model"), "assistant"),
}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:[,.\s]\d{3})+")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def request_of(entry: Any) -> dict[str, Any] | None:
    """None for a conversation in which the user says nothing. Raises `ValueError` if it is bad."""
    if isinstance(entry, str | list):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"{json.dumps(entry):.40} is no prompt; {EXAMPLE}")
    if isinstance(entry.get("body"), dict):  # A line of a file for OpenAI's batch API.
        entry = entry["body"]
    entry = {plain_name(name): value for name, value in entry.items()}
    keys = [key for key in PROMPT_KEYS if entry.get(key) is not None]
    if not keys:
        raise ValueError(f"it has no prompt: {json.dumps(entry):.100}; {EXAMPLE}")
    key = keys[0]
    prompt = entry[key]
    if key == "instruction" and isinstance(prompt, str) and entry.get("input"):  # Alpaca's form.
        prompt = f"{prompt}\n\n{entry['input']}"
    fields = _request_fields(entry)
    if key.startswith("conversation") and isinstance(prompt, list):
        opening = _opening_of(prompt)
        return opening and opening | fields
    if are_messages(prompt):
        return {"messages": prompt, **fields}
    if key not in TEXT_KEYS or not (isinstance(prompt, str) and prompt.strip()):
        raise ValueError(f"its {key} is {json.dumps(prompt):.40}; {EXAMPLE}")
    return {"prompt": prompt, **fields}


def plain_name(name: str) -> str:
    """Such as "max_tokens", for "Max Tokens"."""
    return "_".join(name.lower().replace("-", " ").split())


def are_messages(value: object) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(message, dict) and "role" in message for message in value)


def _opening_of(turns: list[Any]) -> dict[str, Any] | None:
    """The user's first turn in a ShareGPT conversation, after any system prompt."""
    system = []
    for turn in turns:
        role, text = _role_and_text(turn)
        if role == "system":
            system.append({"role": "system", "content": text})
        elif role == "user" and text.strip():
            if system:
                return {"messages": [*system, {"role": "user", "content": text}]}
            return {"prompt": text}
    return None


def _role_and_text(turn: Any) -> tuple[str, str]:
    match turn:
        case {"from": str(speaker), "value": str(text)} | {
            "role": str(speaker),
            "content": str(text),
        }:
            if role := _ROLES.get(plain_name(speaker)):
                return role, text
    raise ValueError(
        f'one of its turns is {json.dumps(turn):.60}; write {{"from": "human", "value": "..."}}, '
        'or have it from "system" or "gpt"'
    )


def _request_fields(entry: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, (read, kind) in _FIELDS.items():
        value = entry.get(name)
        if value is None or value == "":
            continue
        try:
            fields[name] = read(value)
        except (ValueError, KeyError, RecursionError):
            raise ValueError(f"its {name} is {json.dumps(value):.40}, not {kind}") from None
    return fields


def _whole(value: object) -> int:
    text = str(value).strip()
    if _THOUSANDS.fullmatch(text):
        if text.endswith(".000"):  # "1.000" may be one, or a thousand.
            raise ValueError
        text = re.sub(r"\D", "", text)
    with suppress(ValueError):
        return int(text)  # A float would round a long seed.
    number = _number(text)
    if not number.is_integer():
        raise ValueError
    return int(number)


def _count(value: object) -> int:
    count = _whole(value)
    if count < 0:
        raise ValueError
    return count


def _number(value: object) -> float:
    # A temperature is never in the thousands, so a comma is a decimal one.
    number = float(str(value).replace(",", "."))
    if not math.isfinite(number):
        raise ValueError
    return number


def _truth(value: object) -> bool:
    return _TRUTH[str(value).strip().lower()]


def _text_or_json(value: object) -> object:
    """A list or an object, also if a table's cell has it as text. Any other text stays."""
    if isinstance(value, str) and re.match(r'\s*(\[\s*["{\]]|\{\s*")', value):
        return json.loads(value)
    return value


def _stop(value: object) -> object:
    """It may well be the beginning of JSON, such as `["`."""
    with suppress(ValueError):
        return _text_or_json(value)
    return value


_COUNT = _count, "a whole number such as 1024"
_NUMBER = _number, "a number such as 0.7"
_JSON = _text_or_json, "JSON"
# A data set's other columns, such as an id or the answer, are not for the server.
_FIELDS: dict[str, tuple[Callable[[object], object], str]] = {
    "max_tokens": _COUNT,
    "max_completion_tokens": _COUNT,
    "min_tokens": _COUNT,
    "ignore_eos": (_truth, "true or false"),
    "temperature": _NUMBER,
    "top_p": _NUMBER,
    "seed": (_whole, "a whole number"),
    "stop": (_stop, "text or a list"),
    "tools": _JSON,
    "tool_choice": _JSON,
    "response_format": _JSON,
}
