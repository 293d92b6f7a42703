"""The labels that the user's function gives a request. Nothing that it does fails that request."""

import inspect
from collections.abc import Callable
from typing import Any

from asyncmon._metrics.series.family import MAX_SERIES_PER_NAME, OVERFLOW_LABELS
from asyncmon._metrics.series.labels import Labels, label_key
from asyncmon._runtime.checks import brief
from asyncmon._runtime.warn import warn_once
from asyncmon.integrations.asgi._types import Scope

# The other half is for the routes and statuses that come later.
_MOST_SERIES = MAX_SERIES_PER_NAME // 2


class UsersLabels:
    def __init__(self, function: Callable[[Scope], Labels | None]) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                "labels must be a plain function of the scope, such as "
                f"lambda scope: {{'scheme': scope['scheme']}}, not {brief(function)}"
            )
        self._function = function
        self._series: set[object] = set()

    def of(self, scope: Scope, ours: dict[str, Any]) -> dict[str, str]:
        """Those to add to ours."""
        try:
            theirs = dict(label_key(self._function(scope)))
            label_key(ours | theirs)  # which checks their number
        except Exception as error:
            message = f"requests go without your labels where that function fails: {error!r}"
            warn_once((UsersLabels, type(error).__name__), message)
            return {}
        if taken := sorted(theirs.keys() & ours.keys()):
            warn_once(UsersLabels, f"the label {taken[0]!r} is the middleware's; use another name")
            theirs = {name: value for name, value in theirs.items() if name not in taken}
        series = frozenset((ours | theirs).items())
        return theirs if not theirs or self._has_room_for(series) else dict(OVERFLOW_LABELS)

    def _has_room_for(self, series: object) -> bool:
        if len(self._series) < _MOST_SERIES:
            self._series.add(series)
        if series in self._series:
            return True
        warn_once(
            (UsersLabels, _MOST_SERIES),
            f"your labels have made {_MOST_SERIES:,} series of requests, so new ones get "
            f"{dict(OVERFLOW_LABELS)} in their place; keep ids out of labels",
        )
        return False
