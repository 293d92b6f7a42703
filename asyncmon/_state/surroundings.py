"""What a state tells besides stacks: memory, and the collective under way."""

from collections import deque

from asyncmon._probes.resources import limits
from asyncmon._runtime import identity
from asyncmon._state.format import BEAT, Collective, Memory
from asyncmon._torch import distributed

_REMEMBERED = 10  # readings of the memory
_LIMIT_EVERY = 60.0  # seconds
_KILLS_EVERY = 5.0
_RECORDER_EVERY = 60.0  # seconds; reading all its entries takes up to 0.1 s


class MemoryWatch:
    def __init__(self) -> None:
        import psutil  # which a brief child can do without

        self._process = psutil.Process()
        self._readings: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED)
        self._cgroup = limits.oom_cgroup()
        self._limit = 0
        self._limit_due = 0.0
        self._kills = 0
        self._kills_due = 0.0

    def read(self, now: float, is_last: bool) -> Memory:
        if self._cgroup is not None and (is_last or now >= self._kills_due):
            self._kills = limits.oom_kills(self._cgroup) or 0
            self._kills_due = now + _KILLS_EVERY
        if now >= self._limit_due:
            self._limit = limits.memory_limit()
            self._limit_due = now + _LIMIT_EVERY
        used = self._process.memory_info().rss
        self._readings.append((now, used))
        then, earlier = self._readings[0]
        cgroup = None if self._cgroup is None else str(self._cgroup)
        return Memory(used, self._limit, earlier, round(now - then, 2), cgroup, self._kills)


class CollectiveWatch:
    """The collective that a rank waits for, by torch's flight recorder."""

    def __init__(self) -> None:
        self._unfinished: tuple[int, bool] | None = None
        self._since = 0.0
        self._name: str | None = None  # None until the recorder's entries have confirmed it
        self._is_checked = False
        self._check_due = 0.0

    def read(self, now: float, has_moved: bool) -> Collective | None:
        is_in_question = not has_moved and identity.process_group() is not None
        unfinished = distributed.unfinished_collective() if is_in_question else None
        if unfinished is None or unfinished != self._unfinished:
            self._unfinished = unfinished
            self._since = now
            self._name = None
            self._is_checked = False
            return None
        number, is_on_gpu = unfinished
        if is_on_gpu:  # to list its entries, the recorder would call the driver from our thread
            self._name = ""
        elif not self._is_checked and now >= self._check_due:
            self._name = distributed.name_of_unfinished()
            self._is_checked = True
            self._check_due = now + _RECORDER_EVERY
        if self._name is None:
            return None
        return Collective(self._name, number, round(now - self._since + BEAT, 2))
