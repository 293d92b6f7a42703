"""torch's profiler across threads, with an error wherever torch would crash."""

# ruff: noqa: SLF001 (torch has no public API for these)

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig, _RecordFunctionFast

_autograd: Any = torch.autograd
marker: Callable[[str], AbstractContextManager[Any]] = _RecordFunctionFast

_BUSY = (
    "a torch profiler is already active, and two at once crash the process: "
    "stop the other one first"
)
_claim_lock = threading.Lock()
_started: "AllThreadsProfile | None" = None
_local = threading.local()


class AllThreadsProfile(torch.profiler.profile):
    """A profiler that records every thread. Stopping it twice is harmless."""

    def __init__(self, **options: Any) -> None:
        if options.get("profile_memory"):
            raise ValueError(
                "profile_memory=True records nothing when all threads are profiled: leave it "
                "out, or use torch.profiler.profile, which records the memory of one thread"
            )
        options["experimental_config"] = _with_all_threads(options.get("experimental_config"))
        super().__init__(**options)
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        global _started
        _check_parked("start")
        with _claim_lock:
            if _started is not None or torch.autograd.profiler._is_profiler_enabled:
                raise RuntimeError(_BUSY)
            self._thread = threading.current_thread()
            _started = self
        try:
            super().start()
        except BaseException:
            _started = None
            raise

    def prepare_trace(self) -> None:
        # The full check belongs here, as a schedule may get here many steps after start().
        if _any_in_session():
            raise RuntimeError(_BUSY)
        super().prepare_trace()

    def step(self) -> None:
        _check_parked("step")
        if _started is not self:
            raise RuntimeError("step() on a profiler that is not running: call start() first")
        super().step()

    def stop(self) -> None:
        global _started
        if _started is not self:
            return
        _check_parked("stop")
        try:
            super().stop()
        finally:
            _started = None

    def _transit_action(self, prev_action: Any, current_action: Any) -> None:
        try:
            super()._transit_action(prev_action, current_action)
        except BaseException:
            # on_trace_ready raised, say. torch would go on to stop a trace that never began.
            self.current_action = torch.profiler.ProfilerAction.NONE
            raise


def check_idle() -> None:
    if _started is not None or _any_in_session():
        raise RuntimeError(_BUSY)


def stop_own() -> None:
    """Stop the profiler that this thread started, if it left one running.

    Of torch's own kind, only one that is recording can be traced to its thread.
    """
    if _started is not None and _started._thread is threading.current_thread():
        _started.stop()
    elif _autograd._profiler_enabled():  # True only for torch's own, thread-local kind.
        for session in _sessions():
            session.__exit__(None, None, None)


@contextmanager
def among_other_threads(*, recorded: bool) -> Iterator[None]:
    """Work beside other threads, which rules out steering a profiler; and maybe hide from it."""
    _local.others_working = True
    _autograd._enable_record_function(recorded)
    try:
        yield
    finally:
        _autograd._enable_record_function(True)
        _local.others_working = False


def _check_parked(method: str) -> None:
    if getattr(_local, "others_working", False):
        raise RuntimeError(
            f"the profiler's {method}() can crash torch while other threads work: "
            "call it in on_iteration_start(), not in emulate_training()"
        )


def _any_in_session() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled or _sessions())


def _sessions() -> list[Any]:
    # torch has no flag for a profiler in its warm-up, yet one crashes once another has run.
    kind = torch.autograd.profiler.profile
    instances = [referrer for referrer in gc.get_referrers(kind) if type(referrer) is kind]
    return [session for session in instances if _in_session(session)]


def _in_session(session: Any) -> bool:
    return getattr(session, "entered", False) and session.kineto_results is None


def _with_all_threads(config: Any) -> _ExperimentalConfig:
    plain: Any = _ExperimentalConfig()
    all_threads: Any = _ExperimentalConfig(profile_all_threads=True)
    if config is None:
        return all_threads  # type: ignore[no-any-return]
    # The fields cannot be read or assigned, but the pickled state lists them.
    own_state = config.__getstate__()
    fields = zip(own_state, plain.__getstate__(), all_threads.__getstate__(), strict=True)
    state = tuple(own if off == on else on for own, off, on in fields)
    if state != own_state:
        config = _ExperimentalConfig.__new__(_ExperimentalConfig)
        try:
            config.__setstate__(state)
        except RuntimeError:
            raise ValueError(
                f"torch {torch.__version__} cannot copy an experimental_config: "
                "make yours with profile_all_threads=True"
            ) from None
    return config  # type: ignore[no-any-return]
