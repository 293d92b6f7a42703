"""The names of the events and stats that the library itself logs."""

from typing import Final, Literal, get_args

OWN_PREFIX = "asyncmon."  # of all but a window's event and a benchmark's

STAT_EVENT = "torch.monitor.Stat"
SPAN_EVENT = "asyncmon.span"
STACKS_EVENT = "asyncmon.stacks"
STEP_EVENT = "asyncmon.step"

DROPPED_EVENT = "asyncmon.dropped"
FAILED_EVENT = "asyncmon.failed"
LOSS_EVENTS = (DROPPED_EVENT, FAILED_EVENT)  # `collect()` has series of these names too

RUN_START = "asyncmon.run.start"
RUN_END = "asyncmon.run.end"
RUN_RECORDING = "asyncmon.run.recording"
MISSING_RANKS = "asyncmon.ranks.missing"
TRAINING_END = "asyncmon.training.end"
TRAINING_STALLED = "asyncmon.training.stalled"
TASK_FAILED = "asyncmon.task.failed"
CHILD_CRASHED = "asyncmon.child.crashed"
SLOW_REQUEST = "asyncmon.request.slow"

STALL_EVENT: Final = "asyncmon.stall"
BLOCKED_EVENT: Final = "asyncmon.loop.blocked"
WatchdogEvent = Literal[
    "asyncmon.stall", "asyncmon.stall.end", "asyncmon.loop.blocked", "asyncmon.loop.blocked.end"
]
WATCHDOG_EVENTS: tuple[WatchdogEvent, ...] = get_args(WatchdogEvent)

BENCH_START = "bench.start"
BENCH_FINISH = "bench.finish"
BENCH_LATENCY = "bench.latency"
BENCH_CALL = "bench.call"
BENCH_ITERATION = "bench.iteration"
BENCH_CALLER_START = "bench.caller.start"
BENCH_CALLER_FINISH = "bench.caller.finish"
_BENCH_REPORTS = (BENCH_START, BENCH_FINISH, BENCH_LATENCY, BENCH_CALLER_START, BENCH_CALLER_FINISH)
# Any other `bench.*` is the user's.
BENCH_EVENTS = frozenset({*_BENCH_REPORTS, BENCH_CALL, BENCH_ITERATION})

REQUEST_TIMER = "http/request"
UNMATCHED_ROUTE = "unmatched"
LAG_STAT = "asyncmon.loop.lag"
CPU_WAIT_STAT = "asyncmon.cpu_wait"
OVERFLOW_STAT = "asyncmon.overflow"

LOGGER_LABEL = "logger"  # of a script's own scalars, whose steps are counted apart
LOGGERS = ("tensorboard", "wandb")

# A handler hears these only if it names them in full.
OPT_IN = frozenset({SPAN_EVENT, STACKS_EVENT, STEP_EVENT, *LOSS_EVENTS, BENCH_CALL})

# Windows and the library's own reports, which no flood of other events may push out.
REPORTS = frozenset(
    {
        STAT_EVENT,
        STEP_EVENT,
        STACKS_EVENT,
        RUN_START,
        RUN_END,
        RUN_RECORDING,
        MISSING_RANKS,
        TRAINING_END,
        TRAINING_STALLED,
        TASK_FAILED,
        CHILD_CRASHED,
        SLOW_REQUEST,
        *LOSS_EVENTS,
        *WATCHDOG_EVENTS,
        *_BENCH_REPORTS,
    }
)
