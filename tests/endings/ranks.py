"""The folder of a job on other hosts, written from a short notation."""

import fcntl
import json
import time

from asyncmon._probes.sampling.window import CodeLine, Source
from asyncmon._state.format import (
    Collective,
    Memory,
    Position,
    ProcessState,
    encode,
    state_path,
)

TORCH = "torch.distributed.distributed_c10d"


def own(function, line, call=""):
    return CodeLine("/job/train.py", "__main__", line, function, Source(call=call))


def waiting(*lines, still=600):
    return Position("waiting", "main thread", 1, still, lines)


def in_collective(name, line, number=412):
    called = CodeLine("/lib/site-packages/torch/c10d.py", TORCH, 3252, name, None)
    outer = [own(f"layer{depth}", depth + 100) for depth in range(20)]
    position = waiting(*outer, own("main", line, f"dist.{name}"), called)
    return {"positions": (position,), "collective": Collective(name, number, 600), "quiet": 600}


IN_ALL_REDUCE = in_collective("all_reduce", 88)
IN_READ = {"positions": (waiting(own("read", 31, "file.read")),), "quiet": 600}
AT_WORK = {"positions": (Position("running", "main thread", 1, 0, (own("evaluate", 50),)),)}


class Ranks:
    """`skew` is how far their clocks are ahead of ours, in seconds."""

    def __init__(self, folder, states, skew=0):
        self._folder = folder
        self._skew = skew
        self._locks = []
        self.states = dict(enumerate(states))
        for rank in self.states:
            start = {"asyncmon": 1, "event": "asyncmon.run.start", "time_ns": self._now() - 10**12}
            self._log(rank).write_text(json.dumps(start | self._who(rank)) + "\n")
            self.write(rank)

    def path(self, rank):
        return state_path(self._log(rank))

    def write(self, rank):
        fields = {"memory": Memory(2**30, 2**34, 2**30, 9, "/job"), "catches_crashes": True}
        state = ProcessState(
            format="asyncmon.state",
            version=1,
            **self._who(rank),
            pid_space=f"node{rank // 8}",
            stall_after=60,
            time_ns=self._now(),
            monotonic_ns=1,
            step=411,
            **fields | self.states[rank],
        )
        with self.path(rank).open("r+b" if self.path(rank).exists() else "wb") as file:
            file.write(encode(state) + b"\n")

    def lock(self, ranks):
        for rank in ranks:
            self._locks.append(self.path(rank).open("rb"))
            fcntl.flock(self._locks[-1], fcntl.LOCK_EX)

    def close(self):
        for file in self._locks:
            file.close()

    def _now(self):
        return time.time_ns() + self._skew * 10**9

    def _log(self, rank):
        return self._folder / f"attempt1-rank{rank}-abcdef.jsonl"

    def _who(self, rank):
        place = {"rank": rank, "world_size": len(self.states)}
        return {"run_id": "a", "attempt": 1, "host": f"node{rank // 8}", "pid": 100 + rank, **place}
