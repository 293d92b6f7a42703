"""The name that warnings and comparisons still import, in place of `_text.values.duration`."""

from asyncmon._text.values import duration as time_text

__all__ = ["time_text"]
