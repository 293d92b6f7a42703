"""Argument checks of this package."""

import math
import numbers
from datetime import timedelta

from asyncmon._runtime.checks import brief

Duration = timedelta | float


def check_duration(value: Duration, what: str) -> int:
    """In nanoseconds."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{what} must be seconds or a timedelta, not {brief(value)}")
    if not 0.001 <= seconds < math.inf:
        raise ValueError(f"{what} must be finite and 0.001 seconds or more, not {value!r}")
    return round(float(seconds) * 1e9)
