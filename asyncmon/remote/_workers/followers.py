"""The parent's side of its children in a tracked run. They write their own logs, and only listen.

A child follows its parent from run to run, as a pool may serve several. It answers a `Word` with
one zero byte. Any other byte is what SIGTERM has written to the same connection.

Invariant: `_lock` orders a new child's first word with those that go to all, so it misses none.
"""

import contextlib
from collections.abc import Callable
from typing import Literal

import msgspec

from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.wakeup import Wakeup
from asyncmon.remote._messages import with_length
from asyncmon.remote._workers.protocol import Socket

ANSWER = b"\0"


class Word(msgspec.Struct):
    """What a parent tells its children.

    - "run": it tracks the run of `ticket`.
    - "step": it has ended `step`.
    - "left": it tracks no run.
    - "exiting": it has left the command's run, which lasts as long as any process of the job.
    - "killing": it is about to kill this child.
    - "terminated": the child has been sent SIGTERM.
    """

    kind: Literal["run", "step", "left", "exiting", "killing", "terminated"]
    ticket: str = ""
    step: str = ""  # as text, since it may have more than 64 bits
    wants_answer: bool = False


def _in_no_run() -> Word:
    return Word("left")


_lock = native.RLock()
_followers: set["Follower"] = set()
_answers = Wakeup()
_state: Callable[[], Word] = _in_no_run


class Follower:
    def __init__(self, connection: Socket, pid: int) -> None:
        self.pid = pid
        self._connection = connection
        self._asked = 0
        self._answered = 0
        with _lock:
            self.tell(_state())
            _followers.add(self)

    def tell(self, word: Word) -> None:
        with contextlib.suppress(OSError):  # it is gone, or frozen with its buffer full
            self._connection.write(with_length(msgspec.msgpack.encode(word)))
            self._asked += word.wants_answer

    def has_answered(self) -> bool:
        return self._answered >= self._asked or self not in _followers

    def take_in(self, data: bytes) -> bool:
        """Return whether it has been sent SIGTERM."""
        answers = data.count(ANSWER)
        self._answered += answers
        _answers.notify()
        return len(data) > answers

    def end(self) -> None:
        _followers.discard(self)
        _answers.notify()


def announce(state: Callable[[], Word], deadline: Deadline) -> None:
    """Tell this to all children, now and when more come. Wait until they have acted on it."""
    global _state
    with _lock:
        _state = state
        told = list(_followers)
        for follower in told:
            follower.tell(msgspec.structs.replace(state(), wants_answer=True))
    _wait_for(told, deadline)


def tell_of_kill(is_hit: Callable[[int], bool], deadline: Deadline) -> None:
    """Wait until the children with such pids have logged their stacks, unless they are stuck."""
    with _lock:
        told = [one for one in list(_followers) if is_hit(one.pid) and one.has_answered()]
        for follower in told:
            follower.tell(Word("killing", wants_answer=True))
    _wait_for(told, deadline)


def _wait_for(told: list[Follower], deadline: Deadline) -> None:
    _answers.wait(lambda: all(follower.has_answered() for follower in told), deadline.left)


def tell_step(step: int) -> None:
    with _lock:
        for follower in list(_followers):
            follower.tell(Word("step", step=str(step)))


def _reset_in_child() -> None:
    global _lock, _state
    _lock = native.RLock()
    _state = _in_no_run
    _followers.clear()
    _answers.waiters.clear()


after_fork(Layer.FEATURES, _reset_in_child)
