"""An input at another batch size."""

import sys
from collections import UserDict
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np


def with_batch_size(arguments: Any, size: int) -> Any:
    """Repeat or cut the rows of the first batch in the arguments, and of all that are as long.

    A batch is a tensor, an array, or a list of anything but those.
    """
    rows = 0

    def resize(batch: Any) -> Any:
        nonlocal rows
        rows = rows or len(batch)
        if len(batch) != rows:
            return batch
        picks = [index % rows for index in range(size)]
        if isinstance(batch, list):
            return [batch[index] for index in picks]
        if isinstance(batch, np.ndarray):
            return batch[picks]
        return batch.detach()[picks].requires_grad_(batch.requires_grad)

    resized = _map_batches(resize, arguments)
    if not rows:
        raise ValueError(
            "batch_size needs a tensor, an array or a list in each input, and one has none: "
            "give add_input() a batch, even if of one row"
        )
    return resized


def _map_batches(change: Callable[[Any], Any], value: Any) -> Any:
    if _is_array(value):
        has_rows = value.ndim > 0 and len(value) > 0
        return change(value) if has_rows else value
    if isinstance(value, list) and value and not _is_array(value[0]):
        return change(value)
    if isinstance(value, list | tuple):
        items = [_map_batches(change, item) for item in value]
        rebuild = getattr(value, "_make", type(value))  # A named tuple has `_make`.
        return rebuild(items)
    if isinstance(value, dict | UserDict):  # A tokenizer's output is the latter.
        twin = copy(value)
        for key, item in value.items():
            twin[key] = _map_batches(change, item)
        return twin
    return value


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)
