"""numpy, imported before all else. Its BLAS starts threads, which must take no signal either."""

import importlib

from asyncmon._runtime import masks

masks.call_deaf(lambda: importlib.import_module("numpy"))
