"""The durable log."""

import os
from collections import Counter

from asyncmon._events.delivery.batch import takes_batches
from asyncmon._events.event import Event
from asyncmon._events.names import LOSS_EVENTS
from asyncmon._log.encoder import encode
from asyncmon._log.file import LogFile
from asyncmon._runtime.checks import StrPath, check_int, check_path


class JsonlSink:
    """Appends each event to `path` as one line of strict JSON, which `read_events` reads back.

    Several processes may share a path. With `max_bytes`, a full file is renamed to
    `<path>.000001`, the next to `<path>.000002`, and so on. `backups` keeps only that many.
    """

    __module__ = "asyncmon.sinks"

    threaded = True
    match: tuple[str, ...] = ("*", *LOSS_EVENTS)  # so that a log says what is missing from it
    _moves_with_folder = False

    def __init__(
        self, path: StrPath, *, max_bytes: int | None = None, backups: int | None = None
    ) -> None:
        target = check_path(path).absolute()
        if target.suffix == ".gz":
            raise ValueError(
                f"{target.name!r} would hold plain text; drop the '.gz', and compress it afterwards"
            )
        if max_bytes is not None:
            max_bytes = check_int(max_bytes, "max_bytes", 1)
        if backups is not None:
            backups = check_int(backups, "backups", 1)
            if max_bytes is None:
                raise ValueError(f"backups={backups} counts rotated files; give max_bytes too")
        self._file = LogFile(target, max_bytes, backups, self._moves_with_folder)
        # Losses that a failed write kept out of the log, by process, since a fork inherits them.
        self._untold: Counter[tuple[int, str, str]] = Counter()

    @takes_batches
    def handle_batch(self, events: list[Event]) -> None:
        self._write(events, opening=[])

    def _write(self, events: list[Event], opening: list[Event]) -> None:
        """`opening` is what a new file must begin with."""
        pid = os.getpid()
        overdue = [
            Event(name, data={"handler": handler, "count": count})
            for (owner, name, handler), count in self._untold.items()
            if owner == pid
        ]
        try:
            self._file.append(encode(opening + overdue + events))
        except OSError:
            for event in events:
                if isinstance(event, Event) and event.name in LOSS_EVENTS:
                    self._untold[pid, event.name, event.data["handler"]] += event.data["count"]
            raise
        self._untold.clear()

    def close(self) -> None:
        self._file.close()
