"""The states that lie beside a reading's logs."""

from collections.abc import Iterable
from pathlib import Path

from asyncmon._state.format import Death, lost_path, state_path
from asyncmon._state.presence import Presence, Presences
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.series import Process


class States:
    """Look before the logs are read. A process removes its state only once its log has its end."""

    def __init__(self) -> None:
        self._presences = Presences()
        self._found: dict[Path, Presence] = {}

    def look(self, logs: Iterable[Path]) -> None:
        paths = [path_of(log) for log in logs for path_of in (state_path, lost_path)]
        self._found = self._presences.look(paths)

    def tell(self, process: Process, log: Path, run: Contents) -> None:
        """Give a log's latest process its state."""
        path = state_path(log)
        presence = self._found.get(path)
        if presence is not None and not _is_of(presence, process):
            presence = None
        process.presence = presence
        process.lost = self._found.get(lost_path(log))
        process.has_lock = path in self._presences.locked
        process.crash = _own_crash(presence)
        if process.crash is None and process.is_child:
            process.crash = run.deaths.crash_of(process)

    def notes_on(self, log: Path) -> list[str]:
        path = state_path(log)
        if path not in self._presences.unreadable:
            return []
        return [f"Left out {path.name}, which is cut short, or holds no state of this version."]


def _is_of(presence: Presence, process: Process) -> bool:
    start = process.start or {}
    names = ("run_id", "attempt", "host", "pid")
    return all(getattr(presence.state, name) == start.get(name) for name in names)


def _own_crash(presence: Presence | None) -> Death | None:
    if presence is None or presence.crash is None:
        return None
    line = presence.crash.line
    if line is None:
        return Death("process", presence.crash.signal)
    return Death("process", presence.crash.signal, line.file, line.number, line.function)
