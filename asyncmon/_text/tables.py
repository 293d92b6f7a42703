"""The names of `values` that the command still imports from here."""

from asyncmon._text.values import counted, printable, setting
from asyncmon._text.values import format_value as number

__all__ = ["counted", "number", "printable", "setting"]
