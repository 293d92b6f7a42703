"""Noticing that this process has joined a process group."""

import contextlib
import functools
from types import ModuleType

from _asyncmon_hook.imports import after_import
from asyncmon._runtime import patching
from asyncmon._torch import distributed
from asyncmon._tracking import session
from asyncmon._tracking.merging import Merging


@functools.cache
def watch_process_groups() -> None:
    """From now on, have the session know at once when this process joins a group."""

    def set_group(original: patching.Function, group: object) -> None:
        original(group)
        present = session.current()
        if group is not None and present is not None:
            present.notice_group()

    def watch(module: ModuleType) -> None:
        with contextlib.suppress(AttributeError):  # a session also looks now and then
            patching.wrap(module, distributed.SET_GROUP, set_group)
            Merging.is_told_of_groups = True

    after_import(distributed.MODULE, watch)
