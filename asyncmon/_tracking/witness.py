"""All that a session keeps of how its process fares: its state, its deaths, and what it tells."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.names import STALL_EVENT
from asyncmon._probes import alerts, crashes
from asyncmon._runtime.loops import Loop
from asyncmon._tracking import child_crashes
from asyncmon._tracking.deaths import Deaths
from asyncmon._tracking.keeper import Keeper
from asyncmon._tracking.telling import Teller


class Witness:
    """Each method is harmless where nothing was set up, and may be called again.

    `who` gives the fields that name the process. A child has no state until it has a log.
    """

    def __init__(
        self,
        folder: Callable[[], Path],
        who: Callable[[], dict[str, Any]],
        stall_after_ns: int | None,
    ) -> None:
        self._who = who
        self._stall_after_ns = stall_after_ns
        self._teller = Teller(folder, who)
        self._deaths = Deaths(self._teller.of_death)
        self._keeper: Keeper | None = None
        self._is_watching = False

    def open(self, log_path: Callable[[], Path]) -> None:
        """Just before the log begins."""
        who = self._who()
        self._keeper = Keeper(log_path, who, self._stall_after_ns, self._deaths, self._teller)
        self._keeper.open()

    def start(self) -> None:
        self._watch()
        if self._keeper is not None:
            self._keeper.start()

    def start_as_child(self, parents_crashes: Path | None) -> None:
        self._watch()
        if parents_crashes is not None:
            child_crashes.report_to(parents_crashes)

    def events(self) -> list[Event]:
        """Of the deaths that are not yet logged."""
        return self._deaths.take_events()

    def events_before_exec(self) -> list[Event]:
        self._deaths.count_held(self._loops())
        return self.events()

    def last_events(self) -> list[Event]:
        """The same, with the tasks whose errors nobody has taken by now."""
        if self._keeper is not None:
            self._keeper.stop_looking()
        if self._is_watching:
            self._deaths.stop(self._loops())
            self._is_watching = False
        return self.events()

    def write_last_words(self, end: dict[str, Any]) -> None:
        """`end` has the fields of the end event."""
        if self._keeper is not None:
            self._keeper.write_last_words(end)

    def pause(self, end: dict[str, Any]) -> None:
        """Leave all as if the process ended now. If it goes on, so does its state."""
        if self._keeper is not None:
            self._keeper.pause(end)

    def resume(self) -> None:
        if self._keeper is not None:
            self._keeper.resume()

    def stop(self, keeps_state: bool) -> None:
        self.last_events()
        if self._on_alert in alerts.on_report:
            alerts.on_report.remove(self._on_alert)
        crashes.release()
        self._teller.finish()
        if self._keeper is not None:
            self._keeper.tidy_up(keeps_state)

    def leave_to_parent(self) -> None:
        crashes.release()
        if self._keeper is not None:
            self._keeper.close_files()

    def _loops(self) -> list[Loop]:
        return [] if self._keeper is None else self._keeper.loops

    def _watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._deaths.start()
            alerts.on_report.append(self._on_alert)

    def _on_alert(self, name: str, fields: dict[str, Any]) -> None:
        if name == STALL_EVENT:
            self._teller.of_stall(fields)
