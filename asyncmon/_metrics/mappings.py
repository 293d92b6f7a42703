"""The numbers in a dict, as trainers log it."""

import math
import numbers
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from asyncmon._events.values import MAX_NESTING, is_tensor
from asyncmon._numpy import np
from asyncmon._runtime.checks import brief
from asyncmon._runtime.warn import warn_once


def numbers_in(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[Any]:
    """Each name and number. Nested keys join with "/", and all else is skipped with a warning."""
    for key, value in list(values.items()):
        name = key
        if prefix or type(key) is not str:
            name = f"{prefix}{key}"
        if type(value) is float or is_number(value):
            yield name, value
        elif isinstance(value, Mapping) and depth < MAX_NESTING:
            yield from numbers_in(value, f"{name}/", depth + 1)
        else:
            warn_once(
                (numbers_in, name),
                f"record_many skips {brief(name)}: it holds a {type(value).__qualname__}, not one "
                "real number; log it with emit(), or reduce it",
            )


def is_number(value: Any) -> bool:
    if is_tensor(value):
        return math.prod(value.shape) == 1 and not value.is_complex()
    if isinstance(value, np.ndarray | np.generic):
        return value.size == 1 and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Real | Decimal)
