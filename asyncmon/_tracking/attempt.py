"""Which run and attempt a process belongs to. All processes of a job come to the same answer.

Ranks that share a store have one of them decide, so their folders may differ. Other processes
agree through the folder: they join an attempt of their job that is going on.
"""

import hashlib
import os
import sys
import uuid
from pathlib import Path
from typing import Any

from asyncmon._events.secrets import mask_command
from asyncmon._log.parts import Listing
from asyncmon._runtime import identity, native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.warn import warn
from asyncmon._tracking import command
from asyncmon._tracking.folder import Attempt, Peer, Visit
from asyncmon._tracking.job import Membership
from asyncmon._tracking.retries import FailedTry
from asyncmon.remote._ranks.store import Store, first_line

_POLL = 0.02
_PATIENCE = 30.0  # seconds for the rank that decides
# Seconds for which a rank with an empty folder lets one go first that may know of earlier attempts.
_DEFERENCE = 1.0
_DEFERENCE_AFTER_RESTART = 5.0


class Applicant:
    """This process, as it asks for its place in a folder."""

    def __init__(self, folder: Path, job: Membership, config: dict[str, Any]) -> None:
        self._folder = folder
        self._job = job
        self._has_config = bool(config)
        self._is_rank = (job.world_size or 1) > 1
        self._job_id = identity.job_id() if self._is_rank else None
        words = mask_command(sys.argv)
        self._script = os.path.basename(words[0]) if words else None
        launch = command.current()
        self._launch = None if launch is None else launch.id
        self._experiment = _digest(config, words)
        self.claim: Path | None = None
        """The file with which it began a new attempt, if it did."""

    def fields(self, attempt: Attempt) -> dict[str, Any]:
        """What later applicants need to know of it."""
        return {
            "run_id": attempt.run_id,
            "attempt": attempt.number,
            **identity.as_fields(),
            "rank": self._job.rank,
            "world_size": self._job.world_size,
            "job": self._job_id,
            "allocation": identity.allocation(),
            "script": self._script,
            "experiment": self._experiment,
            "launch": self._launch,
        }

    def shares_file(self) -> bool:
        """Whether it is one of many, which use a log in turn. Ask once it has found its attempt."""
        return False

    def find_attempt(self) -> Attempt:
        if self._job.store is not None:
            try:
                return self._agree_through(self._job.store)
            except RuntimeError as error:
                warn(f"rank {self._job.rank} lost the job's store: {first_line(error)}")
        return self._decide(may_join=True)

    def _agree_through(self, store: Store) -> Attempt:
        """The first rank to get here decides. If it takes too long, another does."""
        if identity.has_other_hosts() and not Listing(self._folder).logs():
            self._let_others_go_first(store)
        is_first = store.add("deciding", 1) == 1
        deadline = Deadline(0 if is_first else _PATIENCE)
        while not store.check(["attempt"]):
            if deadline.left:
                native.sleep(_POLL)
            else:
                store.compare_set("attempt", "", str(self._decide(may_join=False)))
        agreed_number, agreed_id = store.get("attempt").decode().split(" ", 1)
        return Attempt(agreed_id, int(agreed_number))

    def _let_others_go_first(self, store: Store) -> None:
        """Wait a little for a rank to begin deciding, unless the folders of all are empty."""
        store.add("empty", 1)
        deadline = Deadline(_DEFERENCE_AFTER_RESTART if identity.is_restart() else _DEFERENCE)
        while deadline.left and not store.add("deciding", 0):  # adding 0 reads it, and never waits
            if store.add("empty", 0) == self._job.world_size:
                return
            native.sleep(_POLL)

    def _decide(self, may_join: bool) -> Attempt:
        """Join an attempt that is going on, or else claim a new one."""
        while True:
            visit = Visit(self._folder)
            runs = sorted(visit.last_attempts, key=self._unlikeness)
            for peers in runs:
                if self._joins(peers, may_join):
                    return peers[0].attempt
            attempt = self._following(runs)
            self.claim = visit.claim(self.fields(attempt))
            if self.claim is None:
                continue
            if runs and attempt.number == 1:
                warn(f"{self._folder} holds another job's run, so this is a run of its own")
            return attempt

    def _following(self, runs: list[list[Peer]]) -> Attempt:
        """The next attempt of the run that it resumes, or else the first of a new run."""
        peers = self._run_to_resume(runs)
        if peers is None:
            return Attempt(uuid.uuid4().hex, 1)
        run_id, number = peers[0].attempt
        return Attempt(run_id, number + 1)

    def _run_to_resume(self, runs: list[list[Peer]]) -> list[Peer] | None:
        """This job's own run, or the only one that it can be, if that has stopped."""
        for peers in runs:
            if self._is_own_run(peers):
                return peers
        if len(runs) > 1:
            runs = [peers for peers in runs if peers[0].has(script=self._script)]
        if len(runs) == 1 and not any(map(_is_running, runs[0])):
            return runs[0]
        return None

    def _unlikeness(self, peers: list[Peer]) -> tuple[bool, bool]:
        """A key that sorts first the runs that look like this job, if nothing else decides."""
        return _is_of_other_allocation(peers[0]), not self._is_same_experiment(peers)

    def _is_same_experiment(self, peers: list[Peer]) -> bool:
        return any(peer.has(experiment=self._experiment) for peer in peers)

    def _is_own_run(self, peers: list[Peer]) -> bool:
        if any(_is_of_other_allocation(peer) and _is_running(peer) for peer in peers):
            return False
        if self._is_same_experiment(peers):
            return True
        if not self._job_id:
            return False
        return any(peer.has(job=self._job_id) and peer.is_running_here() for peer in peers)

    def _joins(self, peers: list[Peer], may_join: bool) -> bool:
        return may_join and self._belongs_with(peers)

    def _belongs_with(self, peers: list[Peer]) -> bool:
        """Whether it is one more process of this attempt."""
        if any(map(self._takes_place_of, peers)):
            return False
        return any(self._is_fellow_rank(peer) or self._is_relative(peer) for peer in peers)

    def _takes_place_of(self, peer: Peer) -> bool:
        if "parent" in peer.fields and peer.is_this_process():  # it was a child until now
            return False
        return peer.is_this_process() or (self._is_rank and peer.has(rank=self._job.rank))

    def _is_fellow_rank(self, peer: Peer) -> bool:
        """Whether it is a rank of this job. It may be on another host, or have ended already."""
        if not (self._is_rank and peer.has(world_size=self._job.world_size, job=self._job_id)):
            return False
        return peer.has_written_since(identity.created()) or peer.is_running_here()

    def _is_relative(self, peer: Peer) -> bool:
        """The same program, or its parent, unless this is a trial with a config of its own."""
        if _is_of_other_allocation(peer) or not peer.is_running_here():
            return False
        if peer.has(experiment=self._experiment):
            is_other_jobs_rank = self._is_rank and peer.fields.get("job")
            return not is_other_jobs_rank
        is_helper = not self._has_config or identity.has_local_rank()
        return is_helper and identity.descends_from(peer.pid)


class CommandsApplicant(Applicant):
    """A process that `asyncmon run` has started. All of those are alike, whatever each runs.

    `failed` is the try that it repeats, if a shell has started its script again.
    """

    def __init__(
        self,
        folder: Path,
        job: Membership,
        config: dict[str, Any],
        launch: command.Command,
        failed: FailedTry | None,
    ) -> None:
        super().__init__(folder, job, config)
        self._script = launch.script
        self._experiment = _digest(config, launch.words)
        self._failed = failed

    def fields(self, attempt: Attempt) -> dict[str, Any]:
        fields = super().fields(attempt)
        if self._failed is not None:
            fields["repeats"] = self._failed.pid
        return fields

    def shares_file(self) -> bool:
        return self._job.rank is None and self.claim is None

    def _joins(self, peers: list[Peer], may_join: bool) -> bool:
        """All that one command starts is one attempt, until its training is started again."""
        if not any(peer.has(launch=self._launch) for peer in peers):
            return super()._joins(peers, may_join)
        if self._job.rank is not None:
            is_restarted = self._failed is not None or identity.is_restart()
            return not (is_restarted and any(peer.has(rank=self._job.rank) for peer in peers))
        if self._failed is None:
            return True
        pid = self._failed.pid
        trainers = [one for peer in peers for one in peer.steppers_since(self._failed.began)]
        others = [one for one in trainers if not (one.has(pid=pid) or one.has(parent=pid))]
        has_trained = len(others) < len(trainers)
        # A new attempt would replace the steps of another training that is still going on.
        return not has_trained or any(map(_is_running, others))


def _is_of_other_allocation(peer: Peer) -> bool:
    """Whether the scheduler calls it another job, as in an array, where commands are equal."""
    return "allocation" in peer.fields and not peer.has(allocation=identity.allocation())


def _is_running(peer: Peer) -> bool:
    # After a restart, a log that has just stopped on another host is this job's own.
    return peer.is_running_here() or (peer.seems_running_elsewhere() and not identity.is_restart())


def _digest(config: dict[str, Any], words: list[str]) -> str:
    """Equal for equal configs and commands."""
    text = repr((sorted(config.items()), words))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
