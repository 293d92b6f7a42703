"""Who holds the locks that others wait for.

None of the program's variables is read, so a lock goes by its name in the `with` statements around
each line.
"""

from asyncmon._sites.roles import entered_in, holds
from asyncmon._sites.waits import For, wait_of
from asyncmon._state.waiters import Waiter

_ENTERING = ("acquire", "__enter__", "__aenter__")


def wanted_by(waiter: Waiter) -> str | None:
    """Such as "self.lock". None unless it waits for a lock or a semaphore of a known name."""
    call = waiter.site.call
    if waiter.what is not For.LIMIT:
        return None
    if call.startswith("with "):
        return call.removeprefix("with ")
    owner, _, verb = call.rpartition(".")
    return owner if verb in _ENTERING and owner else None


def holders_for(waiter: Waiter, everyone: list[Waiter]) -> list[Waiter]:
    """By the whole name, or else by its last part, as one's `self.lock` is another's `job.lock`."""
    wanted = wanted_by(waiter)
    if wanted is None:
        return []
    alike = [one for one in everyone if one.is_task == waiter.is_task or not waiter.is_task]
    exact = [one for one in alike if wanted in entered_in(one.stack)]
    last_part = wanted.rpartition(".")[2]
    return exact or [one for one in alike if holds(one.stack, last_part)]


def cycle_among(everyone: list[Waiter]) -> list[Waiter]:
    """Those that each hold what the next waits for. Empty if there are none."""
    queued = [waiter for waiter in everyone if wanted_by(waiter) and entered_in(waiter.stack)]
    for first in queued:
        path = [first]
        while True:
            holders = holders_for(path[-1], everyone)
            if not holders or any(holder not in queued for holder in holders):
                break
            following = next((one for one in holders if one is not path[-1]), path[-1])
            if following in path:
                return path[path.index(following) :]
            path.append(following)
    return _cycle_of_arguments(queued, everyone)


def kind_of(waiter: Waiter) -> str:
    """Such as "a lock"."""
    return wait_of(waiter.stack).limit


def _cycle_of_arguments(queued: list[Waiter], everyone: list[Waiter]) -> list[Waiter]:
    """One function takes `first` and then `second`, and is called with them in both orders."""
    unexplained = [waiter for waiter in queued if not holders_for(waiter, everyone)]
    is_function = all(waiter.site.call.startswith("with ") for waiter in unexplained)
    return unexplained if is_function and sum(one.number for one in unexplained) > 1 else []
