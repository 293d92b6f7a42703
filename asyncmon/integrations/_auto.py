"""What `asyncmon run` starts in each process. `_frameworks.py` has what it patches."""

import contextlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import _asyncmon_hook
from asyncmon._bus import core_of
from asyncmon._core import Core
from asyncmon._events.secrets import mask_command
from asyncmon._runtime import endings, identity, patching
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Phase, ahead_of_exit_hooks, at_exit
from asyncmon._tracking import children, command, exit_code, session
from asyncmon._tracking.as_text import from_text
from asyncmon._tracking.command_session import CommandSession
from asyncmon._tracking.family import Ticket
from asyncmon._tracking.groups import watch_process_groups
from asyncmon._tracking.job import rank_zeros_folder
from asyncmon._tracking.options import Options
from asyncmon._tracking.session import Session
from asyncmon.integrations import _frameworks

_core = core_of(None)
_latest: Session | None = None  # this process's own or, once it calls `track`, the program's


def start() -> None:
    """Raises `OSError` if the run's folder cannot be written."""
    ticket = _asyncmon_hook.parents_ticket()
    session.after_opening.append(_note_session)
    at_exit(Phase.WARNINGS, _ask_for_summary_if_sudden)
    if ticket is None:
        _track_for_command()
    elif session.current() is None:
        children.adopt(from_text(ticket, Ticket))
    ahead_of_exit_hooks(_leave)  # of those that the session has added too
    exit_code.watch()
    watch_process_groups()
    _frameworks.install()
    _frameworks.hook("torch.distributed.elastic.agent.server.api", _hook_torchrun)
    _frameworks.hook("asyncmon.remote._ranks.merge", _hook_merge_ranks)


def finish() -> None:
    """The last thing at exit."""
    _leave()
    with contextlib.suppress(KeyboardInterrupt):  # `atexit` would print our traceback for it
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed
                stream.flush()
        _ask_for_summary()


def _track_for_command() -> None:
    job = command.current()
    assert job is not None
    exit_code.note_missing_script()
    if not job.has_this_process():
        mask_command(identity.command_line_of(job.pid))  # its secrets may turn up here
    folder = Path(job.folder)
    if job.is_new_folder and identity.agent_has_store() and "torch" in sys.modules:
        folder = rank_zeros_folder(folder)  # each host's command has made one up
    options = Options(sample_interval=job.sample_interval)
    own = CommandSession(folder, job.name, {"command": job.words}, options)
    try:
        own.claim()
        own.open_log()
        own.start()
    except BaseException as error:
        own.leave(endings.outcome_of(error))
        raise


def _note_session(opened: Session) -> None:
    global _latest
    _latest = opened
    job = command.current()
    if job is not None and not (opened.gives_way and opened.folder == Path(job.folder)):
        job.tell_of_folder(opened.folder)


def _leave() -> None:
    """End the run at exit, so that it covers the program's threads and its `atexit` functions."""
    present = session.current()
    if present is not None and present.gives_way:
        with contextlib.suppress(KeyboardInterrupt):
            present.leave(exit_code.outcome())


def _ask_for_summary_if_sudden(deadline: Deadline) -> None:
    if endings.is_sudden():
        _ask_for_summary()


def _ask_for_summary() -> None:
    job = command.current()
    if job is None or not job.has_this_process():
        return
    # Only this process knows where a folder went that was renamed.
    has_failed = exit_code.outcome().status == "failed"
    has_moved = _latest is not None and _latest.folder != Path(job.folder)
    job.wait_for_summary(_latest.folder if _latest is not None and has_moved else None, has_failed)


def _hook_torchrun(module: ModuleType) -> None:
    """An agent only starts the ranks. They are the job, and each is tracked by itself."""

    def run(original: patching.Function, *args: Any, **kwargs: Any) -> Any:
        present = session.current()
        if isinstance(present, CommandSession) and _core.steps.latest is None:
            present.withdraw(is_launcher=True)
            os.environ.pop(_asyncmon_hook.PARENT, None)
        return original(*args, **kwargs)

    patching.wrap(module.SimpleElasticAgent, "run", run)


def _hook_merge_ranks(module: ModuleType) -> None:
    def give_way(core: Core) -> None:
        present = session.current()
        if core == _core and present is not None and present.gives_way:
            present.stop_merging()

    module.before_merging.append(give_way)
