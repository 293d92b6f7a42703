"""numpy, which the packages below `runs` reach through this module.

Under `asyncmon run` a program may set numpy's variables before it imports it, or never import it.
So there numpy is loaded only once the program has imported it or asyncmon. Until then, our own few
samples are summarised in plain Python.
"""

import importlib
from typing import TYPE_CHECKING, Any

from asyncmon._runtime import masks
from asyncmon._runtime.late import OnFirstUse

__all__ = ["Array", "Floats", "Ints", "is_loaded", "load", "np"]

_numpy: Any = None


def load() -> Any:
    """Import it. Its BLAS starts threads, which must take no signal either."""
    global _numpy
    if _numpy is None:
        _numpy = masks.call_deaf(lambda: importlib.import_module("numpy"))
    return _numpy


def is_loaded() -> bool:
    return _numpy is not None


if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Array = NDArray[Any]
    Floats = NDArray[np.float64]
    Ints = NDArray[np.intp]
else:
    np = OnFirstUse(load)
    Array = Any
    Floats = Any
    Ints = Any
