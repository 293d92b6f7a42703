"""Which of the exceptions that end a timed block count as errors."""

from asyncmon._runtime.endings import outcome_of


def failure_name(kind: type[BaseException], error: BaseException | None) -> str | None:
    """The name to count it under. Only a failure counts, and the end of an iteration is none."""
    if issubclass(kind, StopIteration | StopAsyncIteration):
        return None
    if error is None:  # `__exit__` was called by hand, with only a type
        error = kind.__new__(kind)
    outcome = outcome_of(error)
    return kind.__name__ if outcome.status == "failed" else None
