"""Labels, in a form that is the same for the same series."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

from asyncmon._events.values import is_tensor
from asyncmon._numpy import np
from asyncmon._runtime.checks import brief, check_name

Labels = Mapping[str, object]
LabelKey = tuple[tuple[str, str], ...]

MAX_LABELS = 64


def label_key(labels: Labels | None) -> LabelKey:
    """Sorted by name, with each value as text."""
    if labels is None:
        return ()
    if type(labels) is not dict and not isinstance(labels, Mapping):
        raise TypeError(
            f"labels must be a mapping such as {{'split': 'eval'}}, not {brief(labels)}"
        )
    if len(labels) > MAX_LABELS:
        raise ValueError(f"{len(labels)} labels are too many; use {MAX_LABELS} or fewer")
    pairs = tuple(labels.items())
    for _, value in pairs:
        if type(value) is not str:
            return _key_of(pairs)
    return _key_of_texts(pairs)


def _key_of(pairs: tuple[tuple[str, object], ...]) -> LabelKey:
    checked = [(check_name(name, "a label's name"), _text(value)) for name, value in pairs]
    return tuple(sorted(checked))


# Other values may change, or be equal and read otherwise, as 1 and 1.0 do.
_key_of_texts = functools.lru_cache(maxsize=1024)(_key_of)


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    elif (is_tensor(value) or isinstance(value, np.ndarray)) and np.prod(value.shape) == 1:
        value = value.item()
    return check_name(str(value), "a label")
