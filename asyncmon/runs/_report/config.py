"""A run's config as a report shows it."""

import json
from typing import Any

from asyncmon._text.values import printable


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """One level of keys, in which nested ones are joined with a dot."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def config_text(value: Any) -> str:
    """A string as it is, and any other value as JSON."""
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return printable(value)
