"""The versions of Python and of some installed packages, for a run's start event."""

import contextlib
import os
import re
import sys

_PACKAGES = ("asyncmon", "numpy", "torch", "transformers", "lightning")
_INSTALLED = re.compile(rf"({'|'.join(_PACKAGES)})-(.+)\.dist-info")


def versions() -> dict[str, str]:
    """By the names of their folders, as `importlib.metadata` would add a sixth to our start-up."""
    found = {"python": sys.version.split()[0]}
    for folder in sys.path:
        with contextlib.suppress(OSError, TypeError, ValueError):
            for match in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder or "."))):
                found.setdefault(match[1], match[2])
    return found
