"""Turning what users record into float64."""

import contextlib
import math
import struct
from collections.abc import Iterable
from typing import Any

from asyncmon._events.values import is_tensor
from asyncmon._numpy import Array, Floats, np
from asyncmon._runtime.checks import brief

_PACK_CHUNK = 8192  # a call with more arguments than this falls out of the cache


def as_float(value: Any, what: str = "a sample") -> float:
    if is_tensor(value):
        if value.numel() != 1:  # faster than looking at its shape
            require_single(value, what)
        if hasattr(value, "placements"):  # a DTensor, whose `item` would give this rank's part
            from asyncmon._torch.samples import as_tensor

            value = as_tensor(value)
        value = value.item()
    elif type(value) is int and value.bit_length() < 64:
        return float(value)
    elif isinstance(value, np.ndarray):
        require_single(value, what)
        value = value.item()
    if not isinstance(value, str | bytes | bytearray | np.complexfloating):
        try:
            return float(value)
        except OverflowError:
            return math.inf if value > 0 else -math.inf
        except TypeError:
            pass
    raise TypeError(f"{what} must be a real number, not {brief(value)}")


def require_single(array: Any, what: str) -> None:
    if math.prod(array.shape) != 1:
        raise TypeError(
            f"{what} must be one number, not an array of shape {tuple(array.shape)}; "
            "reduce it, or use add_many()"
        )


def as_weight(weight: Any) -> float:
    number = as_float(weight, "a weight")
    if not 0 <= number < math.inf:
        raise ValueError(f"a weight must be finite and 0 or more, not {number}")
    return number


def as_arrays(values: Any, weights: Any = None) -> tuple[Floats, Floats | None]:
    """Flat samples and their weights. Samples of weight 0 or False are left out."""
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):  # a masked array
        shown = ~np.ma.getmaskarray(values)
        if weights is not None:
            weights = np.broadcast_to(_array(weights, "weights"), values.shape)[shown]
        values = np.asarray(values)[shown]
    samples = _array(values, "values").astype(np.float64, copy=False)
    if weights is None:
        return samples.ravel(), None
    shares = _array(weights, "weights")
    require_fit(samples.shape, shares.shape)
    shares = np.broadcast_to(shares, samples.shape)
    if shares.dtype == bool:
        return samples[shares], None
    shares = shares.astype(np.float64).ravel()
    is_valid = (shares >= 0) & (shares < math.inf)
    if not is_valid.all():
        raise ValueError(f"weights must be finite and 0 or more, not {shares[~is_valid][0]}")
    has_weight = shares > 0
    return samples.ravel()[has_weight], shares[has_weight]


def require_fit(values: tuple[int, ...], weights: tuple[int, ...]) -> None:
    """Raise `ValueError` unless the weights' shape broadcasts to that of the values."""
    axes = zip(reversed(values), reversed(weights), strict=False)
    axes_fit = all(theirs in (ours, 1) for ours, theirs in axes)
    if len(weights) > len(values) or not axes_fit:
        raise ValueError(
            f"weights of shape {tuple(weights)} do not fit values of shape {tuple(values)}; "
            "give one weight for each value"
        )


def pack(floats: list[Any] | tuple[Any, ...]) -> Floats:
    """An array, in a third of `np.array`'s time. Raises `struct.error` if an item is no number."""
    if len(floats) <= _PACK_CHUNK:
        return np.frombuffer(struct.Struct(f"{len(floats)}d").pack(*floats))
    starts = range(0, len(floats), _PACK_CHUNK)
    return np.concatenate([pack(floats[start : start + _PACK_CHUNK]) for start in starts])


def _array(values: Any, what: str) -> Array:
    if is_tensor(values):
        from asyncmon._torch.samples import to_numpy

        values = to_numpy(values)
    elif isinstance(values, Iterable) and not (
        isinstance(values, str | bytes) or hasattr(values, "__array__")
    ):
        if not isinstance(values, list | tuple):
            values = list(values)
        if values and is_tensor(values[0]):
            values = [_array(tensor, what) for tensor in values]
        elif values and type(values[0]) is float:
            with contextlib.suppress(struct.error):
                return pack(values)
    array = np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    numbers = [as_float(value, f"each of {what}") for value in np.asarray(values, object).flat]
    return np.array(numbers).reshape(array.shape)
