"""What each Python process of `asyncmon run` does as it starts.

It lies outside the package, which is slow to import. A process is tracked at once if no other is
above it. A child sleeps until it imports asyncmon or torch, fails, or turns out to be a worker of
`multiprocessing`. Until then it only keeps a tally of its stacks.

PYTEST_DONT_REWRITE, or pytest would warn that it has been imported already.
"""

import _thread
import atexit
import os
import sys

from _asyncmon_hook import imports

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from _asyncmon_hook.ticker import Ticker

COMMAND = "ASYNCMON_COMMAND"
"""The variable that describes the job."""
PARENT = "ASYNCMON_PARENT"
"""The variable that holds the host and the pid of the nearest tracked process, and its ticket."""
MAILBOX = "ASYNCMON_MAILBOX"
"""The variable that says how to send that process a tally."""
STARTUP = "ASYNCMON_STARTUP"
"""The variable that names the folder of our `sitecustomize`, for the `.pth` file."""
UNSAMPLED = "ASYNCMON_UNSAMPLED"
"""The variable that is set if the job's stacks are not wanted."""

is_starting = False
"""Whether this hook is the one that imports asyncmon, and not the program."""
_has_begun = False
_ticker: "Ticker | None" = None
_imported: "set[str]" = set()  # by us, ahead of a worker's script


def start() -> None:
    if COMMAND not in os.environ or "asyncmon" in sys.modules:
        return
    atexit.register(_at_exit)  # before all others, so that it runs after them
    if parents_ticket() is None and not _needs_torch_to_start():
        imports.unshadow(_start_ahead_of_script(), imports.scripts_folder())
        return
    imports.after_import("asyncmon", _wake)
    imports.after_import("torch", _wake)
    if UNSAMPLED not in os.environ and not _has_begun:
        _arrange_for_stacks()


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


def _arrange_for_stacks() -> None:
    global _ticker
    if _was_started_with("from multiprocessing."):
        imports.after_import("multiprocessing.spawn", _wake_in_workers)
        if _was_started_with("from multiprocessing.forkserver"):
            imports.after_import("multiprocessing.forkserver", _wake_in_server)
    elif MAILBOX in os.environ and not _needs_torch_to_start():
        before = set(sys.modules)
        try:
            from _asyncmon_hook.tally import Tally
            from _asyncmon_hook.ticker import Ticker
        except ImportError:  # this Python has no ctypes
            return
        imports.unshadow(sys.modules.keys() - before, imports.scripts_folder())
        _ticker = Ticker(Tally(os.environ[MAILBOX]))


def _host() -> str:
    import _socket

    return _socket.gethostname()


def _needs_torch_to_start() -> bool:
    """Whether it is one of torchrun's ranks on several hosts, which agree through torch's store."""
    has_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return has_store and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"


def _was_started_with(code: str) -> bool:
    return any(code in word for word in sys.orig_argv[:8])


def _wake_in_workers(spawn: "Any") -> None:
    """Their stacks are wanted, whatever they import."""
    prepare = spawn.prepare
    import_main_path = spawn.import_main_path

    def wake_and_prepare(data: "Any") -> None:
        spawn.prepare = prepare
        _wake_beside(data["sys_path"][0])
        prepare(data)

    def wake_and_import(main_path: str) -> None:
        _wake_beside(os.path.dirname(main_path))
        import_main_path(main_path)

    spawn.prepare = wake_and_prepare
    spawn.import_main_path = wake_and_import


def _wake_in_server(forkserver: object) -> None:
    """It does the importing for all its workers."""
    _wake_beside()


def _wake_beside(*scripts_folders: str) -> None:
    """Those, and all that come ahead of the standard library, may hold such files as `queue.py`."""
    path = sys.path[:]
    ahead = path[: path.index(imports.STANDARD)] if imports.STANDARD in path else []
    if not _has_begun:
        standard = [entry for entry in path if entry.startswith(imports.STANDARD)]
        sys.path[:0] = [entry for entry in standard if "-packages" not in entry]
        try:
            _imported.update(_start_ahead_of_script())
        finally:
            sys.path[:] = path
    for folder in (*ahead, *scripts_folders):
        _imported.intersection_update(sys.modules)
        imports.unshadow(_imported, folder)
    _imported.intersection_update(sys.modules)  # what takes their place is the script's


def _start_ahead_of_script() -> "set[str]":
    """Return the names of the modules that it has imported."""
    before = set(sys.modules)
    _wake(None)
    imported = sys.modules.keys() - before
    # The program's own import of it then runs `asyncmon/__init__.py` again, which loads numpy.
    if sys.modules.pop("asyncmon", None) is not None:
        numpy = sys.modules["asyncmon._numpy"]
        imports.after_import("numpy", lambda module: numpy.load())
    return imported & sys.modules.keys()


def _wake(imported: object) -> None:
    """Begin to track. Whatever goes wrong, the program runs."""
    global _has_begun, is_starting
    if _has_begun:
        return
    _has_begun = True
    if _ticker is not None:
        _ticker.stop()
    is_starting = imported is None
    try:
        from asyncmon.integrations import _auto

        _auto.start()
    except ModuleNotFoundError:  # it has our folder on its path, but not what we depend on
        pass
    except Exception as error:
        if imported is None and parents_ticket() is not None:
            return  # the child has not asked for this, and its output is its parent's to read
        reason = getattr(error, "strerror", None) or repr(error)
        print(f"asyncmon: process {os.getpid()} is not tracked: {reason}", file=sys.stderr)
    finally:
        is_starting = False


def _at_exit() -> None:
    # Beside a busy thread, the import would wait for the GIL at each file, for many seconds.
    if isinstance(getattr(sys, "last_value", None), Exception) and not _thread._count():
        _wake(None)
    if _ticker is not None:
        try:  # noqa: SIM105 (`contextlib` is slow to import)
            _ticker.stop()
        except KeyboardInterrupt:  # `atexit` would print our traceback
            pass
    auto = sys.modules.get("asyncmon.integrations._auto")
    if auto is not None:
        auto.finish()
