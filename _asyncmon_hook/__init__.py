"""What each Python process of `asyncmon run` does as it starts.

It lies outside the package, as most of a job's processes never need that. A process is tracked at
once if no other is above it. A child sleeps until it imports asyncmon or torch, or fails.

PYTEST_DONT_REWRITE, or pytest would warn that it has been imported already.
"""

import atexit
import os
import sys

from _asyncmon_hook import imports

COMMAND = "ASYNCMON_COMMAND"
"""The variable that describes the job."""
PARENT = "ASYNCMON_PARENT"
"""The variable that holds the host and the pid of the nearest tracked process, and its ticket."""
STARTUP = "ASYNCMON_STARTUP"
"""The variable that names the folder of our `sitecustomize`, for the `.pth` file."""

is_starting = False
"""Whether this hook is the one that imports asyncmon, and not the program."""
_has_begun = False


def start() -> None:
    if COMMAND not in os.environ or "asyncmon" in sys.modules:
        return
    atexit.register(_at_exit)  # before all others, so that it runs after them
    if parents_ticket() is not None or _needs_torch_to_start():
        imports.after_import("asyncmon", _wake)
        imports.after_import("torch", _wake)
    else:
        _start_ahead_of_script()


def parents_ticket() -> str | None:
    """None unless another process of this host is tracked, and this one descends from it."""
    if PARENT not in os.environ:
        return None
    process, _, ticket = os.environ[PARENT].partition("\n")
    host, _, pid = process.rpartition(" ")
    is_other_process = pid != str(os.getpid())  # `os.exec` keeps the pid
    return ticket if host == _host() and is_other_process else None


def hand_down(ticket: str) -> None:
    os.environ[PARENT] = f"{_host()} {os.getpid()}\n{ticket}"


def _host() -> str:
    import _socket

    return _socket.gethostname()


def _needs_torch_to_start() -> bool:
    """Whether it is one of torchrun's ranks on several hosts, which agree through torch's store."""
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return has_store and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def _start_ahead_of_script() -> None:
    before = set(sys.modules)
    _wake(None)
    imports.unshadow(sys.modules.keys() - before)
    # The program's own import of it then runs `asyncmon/__init__.py` again, which loads numpy.
    if sys.modules.pop("asyncmon", None) is not None:
        numpy = sys.modules["asyncmon._numpy"]
        imports.after_import("numpy", lambda module: numpy.load())


def _wake(imported: object) -> None:
    """Begin to track. Whatever goes wrong, the program runs."""
    global _has_begun, is_starting
    if _has_begun:
        return
    _has_begun = True
    is_starting = imported is None
    try:
        from asyncmon.integrations import _auto

        _auto.start()
    except ModuleNotFoundError:  # it has our folder on its path, but not what we depend on
        pass
    except Exception as error:
        reason = getattr(error, "strerror", None) or repr(error)
        print(f"asyncmon: process {os.getpid()} is not tracked: {reason}", file=sys.stderr)
    finally:
        is_starting = False


def _at_exit() -> None:
    if isinstance(getattr(sys, "last_value", None), Exception):
        _wake(None)
    auto = sys.modules.get("asyncmon.integrations._auto")
    if auto is not None:
        auto.finish()
