"""Logs that processes use one after another, so that a thousand short ones leave only a few.

A process holds its slot by a lock on one byte of a hidden file. The system frees that however the
process ends, and a fork does not inherit it.
"""

import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

from asyncmon._log.unasked import make_unasked
from asyncmon._runtime.descriptors import Descriptor

_LOCKS = ".slots"


class Slot(NamedTuple):
    number: int
    lock: Descriptor  # closing it frees the slot


def take_slot(folder: Path) -> Slot | None:
    """The first that is free. None where files cannot be locked."""
    if sys.platform == "win32":
        return None
    import fcntl

    make_unasked(folder)  # the program may have deleted it
    lock = Descriptor(os.open(folder / _LOCKS, os.O_RDWR | os.O_CREAT, 0o666))
    for number in itertools.count(1):
        try:
            fcntl.lockf(lock.number, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except (BlockingIOError, PermissionError):  # it is taken
            continue
        except OSError:
            break
        return Slot(number, lock)
    lock.close()
    return None
