"""Structs for the fast paths."""

from typing import Any, TypeVar

import msgspec

S = TypeVar("S", bound=type[msgspec.Struct])


def with_plain_stores(struct: S) -> S:
    """Make a store to a field four times as quick. It is only for a Struct with `gc=False`.

    msgspec's own `__setattr__` tells the garbage collector of the new value, which such a Struct
    has no use for. Python speeds a store up only where the class has `object`'s. That cannot be
    said in the class's body, which msgspec overrides.
    """
    assert not struct.__struct_config__.gc
    changed: Any = struct
    changed.__setattr__ = object.__setattr__
    changed.__delattr__ = object.__delattr__  # the two share one slot of the type
    return struct
