"""The run in a process that `asyncmon run` has started, with no tracked one above it."""

from asyncmon._log.unasked import make_unasked
from asyncmon._runtime import identity
from asyncmon._tracking import command
from asyncmon._tracking.attempt import Applicant, CommandsApplicant
from asyncmon._tracking.job import Membership, find_job
from asyncmon._tracking.retries import Try
from asyncmon._tracking.session import Session


class CommandSession(Session):
    """It lasts until the process ends, or until the program calls `track` itself."""

    gives_way = True
    _try: Try | None = None  # if the job's shell may start this script again

    def _make_folder(self) -> None:
        make_unasked(self._folder)

    def _find_job(self) -> Membership:
        return find_job(self._folder, may_import_torch=False)

    def _apply(self, job: Membership) -> Applicant:
        launch = command.current()
        assert launch is not None
        failed = None
        if not (identity.is_inline() or launch.has_this_process()):
            self._try = Try(self._folder, launch.id, job.rank)
            failed = self._try.begin()
        return CommandsApplicant(self._folder, job, self._config, launch, failed)

    def _children_go_on(self) -> bool:
        return not self._is_withdrawing

    def _note_end(self) -> None:
        super()._note_end()
        if self._try is not None and self._outcomes[0].is_ok:
            self._try.forget()
