"""A child's connection to its tracked parent, which tells it of its steps and of its end."""

import contextlib
import json
import signal
from collections.abc import Callable

from asyncmon._runtime import signals
from asyncmon._runtime.threads import call_between_forks, start_thread
from asyncmon._tracking.family import Ticket
from asyncmon.remote._workers.connection import ParentConnection, tell_parent_of_sigterm
from asyncmon.remote._workers.protocol import NUMBER, STEP, TERMINATED


class Link:
    """Making one waits briefly until the parent knows this child. The callbacks get a thread."""

    def __init__(
        self, ticket: Ticket, on_step: Callable[[int], None], on_end: Callable[[], None]
    ) -> None:
        self._address = ticket.address
        self._on_step = on_step
        self._on_end = on_end
        self._connection: ParentConnection | None = None
        self._is_greeted = False
        self.is_welcome = True
        """False if the parent has left the run."""
        self.first_step: int | None = None
        if ticket.address is None:
            return
        try:
            self._connection = ParentConnection(ticket.address, run_token=ticket.token)
            if self._connection.has_message():  # else the parent is frozen for now
                self._take_greeting(self._connection)
        except ConnectionResetError:
            self.is_welcome = False
        except OSError:  # the parent is gone, or cannot listen
            pass

    def start(self, catches_signals: bool) -> None:
        connection = self._connection
        if connection is None or self._address is None:
            return
        if catches_signals:
            tell_parent_of_sigterm(self._address)
        start_thread("asyncmon-child", lambda: self._serve(connection))

    def close(self) -> None:
        if self._connection is not None:
            self._connection.socket.close()

    def _take_greeting(self, connection: ParentConnection) -> None:
        self.first_step = json.loads(connection.receive(None) or b"")
        self._is_greeted = True

    def _serve(self, connection: ParentConnection) -> None:
        try:
            if not self._is_greeted:
                self._take_greeting(connection)
            while True:
                self._obey(connection, connection.receive(None) or b"")
        except OSError:
            signals.tell_of_sigterm(None)

    def _obey(self, connection: ParentConnection, message: bytes) -> None:
        [request] = NUMBER.unpack_from(message)
        if request == TERMINATED:
            signals.terminate(signal.SIGTERM)
        elif request == STEP:
            step = json.loads(message[NUMBER.size :])
            call_between_forks(lambda: self._on_step(step))
        else:
            with contextlib.suppress(Exception):  # its parent waits for the answer
                self._on_end()
            connection.send(NUMBER.pack(request))
