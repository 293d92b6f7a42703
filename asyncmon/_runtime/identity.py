"""Who this process is: its host, its place in a job of ranks, and how it stands to others."""

import contextlib
import enum
import functools
import multiprocessing
import os
import socket
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

TICKET = "asyncmon"

_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")
_CLOCK_SLACK = 2.0  # seconds; the system knows only roughly when a process was created

# As torchrun and its like, srun and mpirun set them. Outside srun, SLURM_NTASKS is set too.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "MASTER_ADDR", "MASTER_PORT")
_RESTART_VARIABLES = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


class Place(NamedTuple):
    """Both are None outside a job of ranks."""

    rank: int | None = None
    world_size: int | None = None


_token = os.urandom(8).hex()
_places_at_fork: list[Place] | None = None  # None unless this process is a fork of one with us
_group_at_fork: object = None


def token() -> str:
    """A name for this process. Unlike a pid, no other process ever has it."""
    return _token


def host() -> str:
    return socket.gethostname()


def is_inline() -> bool:
    """Whether its program has no file, as with `-c` or stdin."""
    return sys.argv[:1] in ([""], ["-"], ["-c"])


def as_fields() -> dict[str, Any]:
    """How an event names this process."""
    return {"host": host(), "pid": os.getpid()}


@functools.cache
def pid_space() -> str:
    """Equal in processes that can see each other's pids: the same machine and container."""
    parts = [host()]
    with contextlib.suppress(OSError):  # only Linux has these
        parts += Path("/proc/sys/kernel/random/boot_id").read_text().split()
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def is_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    return multiprocessing.parent_process() is not None or is_importing_parents_script()


def only_starts_others() -> bool:
    """Whether it is a fork server, or a fork of `subprocess` that is about to become a program."""
    if _places_at_fork is None:
        is_servers = any("multiprocessing.forkserver import" in word for word in sys.orig_argv[:8])
        return is_servers and not is_worker()
    return any(frame.f_code.co_name == "_execute_child" for frame, _ in traceback.walk_stack(None))


def is_importing_parents_script() -> bool:
    """Whether this is a spawned worker that is starting up, and does not know its parent yet."""
    return hasattr(multiprocessing.current_process(), "_inheriting")


def workers() -> list[Any]:
    """This process's `multiprocessing` children. Unlike `active_children`, it reaps none."""
    children = list(vars(multiprocessing.process)["_children"])
    return [child for child in children if child.pid and LocalProcess(child.pid).is_alive()]


def subprocesses() -> list[int]:
    """The pids of its living children that are not `multiprocessing`'s. It reaps none."""
    import psutil

    known = {child.pid for child in vars(multiprocessing.process)["_children"].copy()}
    pids = []
    for child in children_of(psutil.Process()):
        if child.pid in known or "from multiprocessing." in " ".join(command_line_of(child.pid)):
            continue
        if LocalProcess(child.pid).is_alive():
            pids.append(child.pid)
    return pids


def with_descendants(pids: list[int]) -> list[int]:
    import psutil

    found = pids.copy()
    for pid in pids:
        with contextlib.suppress(psutil.Error):  # it has ended
            found += [child.pid for child in children_of(psutil.Process(pid), recursive=True)]
    return found


def children_of(parent: Any, *, recursive: bool = False) -> Iterator[Any]:
    """Of a `psutil.Process`. From Linux's own lists if it has them, as psutil reads all /proc."""
    import psutil

    with contextlib.suppress(psutil.Error, OSError):  # it has ended, or a sandbox hides it
        if not _LISTS_CHILDREN:
            yield from parent.children(recursive=recursive)
            return
        folder = f"/proc/{parent.pid}/task"
        for thread in os.listdir(folder):
            for pid in _listed_in(Path(folder, thread, "children")):
                with contextlib.suppress(psutil.Error):
                    child = psutil.Process(pid)
                    yield child
                    if recursive:
                        yield from children_of(child, recursive=True)


def _listed_in(file: Path) -> list[int]:
    with contextlib.suppress(OSError):  # the thread has ended
        return [int(pid) for pid in file.read_bytes().split()]
    return []


def worker_settings() -> dict[str, Any]:
    """What a `multiprocessing.Process` copies from the process that makes it, and takes along."""
    settings: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return settings


def workers_ticket() -> str | None:
    """In a spawned worker: what its parent has put under `TICKET`, if it tracks a run."""
    text = worker_settings().get(TICKET)
    return text if text and isinstance(text, str) else None


def place() -> Place:
    """Its place in the process group, or else the launcher's word. A rank's child has none."""
    if (group := process_group()) is not None:
        return Place(group.rank(), group.size())
    for given in _places_in(os.environ):
        if given not in _parents_places():
            return given
    return Place()


def process_group() -> Any:
    """torch's default group, if this process has joined one. A fork's copy does not count."""
    group = _default_group()
    return None if group is _group_at_fork else group


def job_id() -> str | None:
    """What the launcher calls the job. It is equal in all ranks."""
    parts = [os.environ[name] for name in _JOB_VARIABLES if name in os.environ]
    return " ".join(parts) or None


def allocation() -> str | None:
    """The scheduler's id of this job. Each member of an array has its own."""
    return os.environ.get("SLURM_JOB_ID")


def allocation_step() -> str:
    """Which launch within that job this is."""
    return os.environ.get("SLURM_STEP_ID", "0")


def agent() -> str | None:
    """Which of torchrun's agents, one for each host, started this process."""
    return os.environ.get("GROUP_RANK")


def agent_has_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def agents_restarts() -> str:
    """How often that agent has started its ranks again. It may differ between agents."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def has_local_rank() -> bool:
    """Whether a launcher has given it a device of this host, with or without a rank."""
    return "LOCAL_RANK" in os.environ


def is_restart() -> bool:
    """Whether the launcher says that the job has run before."""
    return any(os.environ.get(name, "0") != "0" for name in _RESTART_VARIABLES)


def has_other_hosts() -> bool:
    """Whether the launcher says that the job spans several hosts."""
    counts = ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES", "OMPI_MCA_orte_num_nodes")
    return any(os.environ.get(name, "1") != "1" for name in counts)


def created() -> float:
    """A time since the Unix epoch, in seconds, before which this process did not exist."""
    import psutil

    return psutil.Process().create_time() - _CLOCK_SLACK


def birth_of(pid: int) -> str:
    """It tells a process from others that have had its pid. Setting the clock does not move it.

    Raises `OSError` if there is none.
    """
    if sys.platform != "linux":
        import psutil

        try:
            return str(psutil.Process(pid).create_time())
        except psutil.Error:
            raise ProcessLookupError(pid) from None
    return str(stat_field(pid, StatField.START_TIME))


class StatField(enum.IntEnum):
    """Its place among those of Linux's /proc/PID/stat that follow the name."""

    FLAGS = 6
    MINOR_FAULTS = 7
    START_TIME = 19


def stat_field(pid: int, field: StatField) -> int:
    """Raises `OSError` if there is no such process, or this is not Linux."""
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[field])


def command_line_of(pid: int) -> list[str]:
    """Empty if that process is gone."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


def descends_from(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return any(ancestor.pid == pid for ancestor in psutil.Process().parents())
    return False


def is_child_of_rank(its_files: str) -> bool:
    """Whether an ancestor has the same place, and has a file open that matches this glob."""
    import psutil

    places = _places_in(os.environ)
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            # It may have set its place only after it began, which the system does not show.
            if _places_in(ancestor.environ()) not in (places, []):
                break
            if any(Path(file.path).match(its_files) for file in ancestor.open_files()):
                return True
    return False


class LocalProcess:
    """A process in this `pid_space`. A later one that gets its pid is not taken for it.

    `seen_at` is when it was known to have that pid, in seconds since the Unix epoch, if not now.
    """

    def __init__(self, pid: int, seen_at: float | None = None) -> None:
        import psutil

        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            process = psutil.Process(pid)
            if seen_at is None or process.create_time() < seen_at + _CLOCK_SLACK:
                self._process = process

    def is_alive(self) -> bool:
        import psutil

        if self._process is None:
            return False
        try:
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def is_suspended(self) -> bool:
        """Whether a signal or a debugger has stopped it."""
        import psutil

        stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        try:
            return self._process is not None and self._process.status() in stopped
        except psutil.Error:
            return False


def _default_group() -> Any:
    # Another thread may be in the middle of importing it.
    group = getattr(sys.modules.get("torch.distributed"), "group", None)
    return getattr(group, "WORLD", None)


def _places_in(environment: Mapping[str, str]) -> list[Place]:
    """What the launchers say, the innermost first."""
    places = []
    for rank_name, size_name in _RANK_VARIABLES:
        rank = environment.get(rank_name, "")
        size = environment.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            places.append(Place(int(rank), int(size)))
    return places


@functools.cache
def _parents_places() -> list[Place]:
    """Of the Python process that forked or spawned this one. A shell around a rank is not one."""
    if _places_at_fork is not None:
        return _places_at_fork
    if not is_worker():
        return []
    import psutil

    parent = multiprocessing.parent_process()  # which need not be the one that forked it
    pid = parent.pid if parent else os.getppid()
    try:
        return _places_in(psutil.Process(pid).environ())
    except psutil.Error:
        return _places_in(os.environ)


def after_fork() -> None:
    global _token, _places_at_fork, _group_at_fork
    _token = os.urandom(8).hex()
    _places_at_fork = _places_in(os.environ)
    _group_at_fork = _default_group()
    pid_space.cache_clear()
    _parents_places.cache_clear()
