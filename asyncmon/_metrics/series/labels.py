"""Labels, in a form that is the same for the same series."""

import enum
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
    pairs = [(check_name(key, "a label's name"), _text(labels[key])) for key in labels]
    return tuple(sorted(pairs))


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        value = value.value
    elif (is_tensor(value) or isinstance(value, np.ndarray)) and np.prod(value.shape) == 1:
        value = value.item()
    return check_name(str(value), "a label")
