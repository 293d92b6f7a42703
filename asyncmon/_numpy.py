"""numpy, imported before all else. Its BLAS starts threads, which must take no signal either."""

from asyncmon._runtime import masks

with masks.deaf():
    import numpy  # noqa: F401
