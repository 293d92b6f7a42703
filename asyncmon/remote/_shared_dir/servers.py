"""The private folder that the workers of one server find by themselves.

It is named for their master process. So two servers never share one, whoever has started them.
"""

import itertools
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from pathlib import Path

from asyncmon._core import Core
from asyncmon._probes import stacks
from asyncmon._runtime import identity
from asyncmon._runtime.frames import module_of

# The modules of the functions that a server gives to `multiprocessing`, to run as its workers.
_WORKERS = (
    "granian.server.mp",
    "hypercorn.asyncio.run",
    "hypercorn.trio.run",
    "uvicorn._subprocess",
)
_PREFIX = "asyncmon-server-"
_FORGOTTEN_AFTER = 7 * 86_400  # seconds with no sample and no worker's start
_MASTER = re.compile(r"(?P<pid>\d+)-(?P<birth>[\d.]+)-\d+")


def servers_folder(core: Core) -> Path | None:
    """For that bus. None unless a server's worker calls. It removes those of servers that are gone.

    Raises `OSError` if there is no place for it.
    """
    master = _master_pid()
    if master is None:
        return None
    place = Path(tempfile.gettempdir())
    prefix = f"{_PREFIX}{zlib.crc32(identity.pid_space().encode()):08x}-"
    for folder in place.glob(f"{_PREFIX}*"):
        if _is_left_over(folder, prefix):
            shutil.rmtree(folder, ignore_errors=True)
    folder = place / f"{prefix}{master}-{identity.birth_of(master)}-{core.number}"
    if folder.is_symlink():  # anyone can work its name out
        raise PermissionError(f"{str(folder)!r} is a link; delete it, or pass a shared_dir")
    return folder


def _master_pid() -> int | None:
    frames = stacks.frames_up_from(sys._getframe(1))
    for caller, called in reversed(list(itertools.pairwise(frames))):
        function = module_of(caller), caller.f_code.co_name
        if function == ("gunicorn.arbiter", "spawn_worker"):
            return os.getppid()
        if function == ("multiprocessing.process", "run"):
            parent = multiprocessing.parent_process()
            return parent.pid if parent and module_of(called) in _WORKERS else None
    return None


def _is_left_over(folder: Path, own_prefix: str) -> bool:
    """Of a server in another container, or before a reboot, only its age can tell."""
    master = _MASTER.fullmatch(folder.name.removeprefix(own_prefix))
    try:
        if master is None:
            return time.time() - folder.stat().st_mtime > _FORGOTTEN_AFTER
        return identity.birth_of(int(master["pid"])) != master["birth"]
    except OSError:
        return True
