"""The one rule for what is a secret in all that the library captures by itself.

A value is a secret by the name that it stands under (`names`, `values`), by its form (`forms`), or
by being known (`known`): it was masked before, or the environment holds it. `text` and `commands`
find the names in a text and in a command line, and `masking` applies all that to plain data.

Invariants: nothing here takes a lock, so it is safe from a signal handler. Time is linear in the
length of a text: a pattern reads a bounded stretch, or else the search goes on behind its match.
"""

from asyncmon._events.secrets.known import is_on, remember
from asyncmon._events.secrets.masking import mask, mask_command
from asyncmon._events.secrets.names import KeyTest
from asyncmon._events.secrets.spans import REDACTED
from asyncmon._events.secrets.values import is_secret
from asyncmon._runtime import warn

__all__ = ["REDACTED", "KeyTest", "is_on", "is_secret", "mask", "mask_command", "remember"]

warn.filter_with(mask)
