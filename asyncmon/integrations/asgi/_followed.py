"""Which of the requests in flight are looked at. One that is taken up is followed to its end.

Invariant: any thread adds and removes requests. Only that of the looks takes them up.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from asyncmon.integrations.asgi._request import Request
from asyncmon.integrations.asgi._trail import Trail

_MOST_OF_A_ROUTE = 16
_MANY = 48  # with more in all, each route has only its fewest
_FEWEST_OF_A_ROUTE = 2
_CANDIDATES = 32  # of the oldest, and as many of the newest
_HOPELESS = 200  # gaps. A stream that finds no room must not stay ahead of all others for ever.


class Followed:
    """Times are the library's, in nanoseconds."""

    def __init__(self) -> None:
        self._unseen: dict[Request, int] = {}  # with their starts, the oldest first
        self._trails: dict[Request, tuple[str, Trail]] = {}  # each with its route
        self._looked_ns = 0
        self._prefers_newest = False

    def __bool__(self) -> bool:
        return bool(self._unseen or self._trails)

    def follows_any(self) -> bool:
        return bool(self._trails)

    def add(self, request: Request, start_ns: int) -> None:
        self._unseen[request] = start_ns

    def remove(self, request: Request) -> None:
        if self._unseen.pop(request, None) is None:
            self._trails.pop(request, None)

    def due(self, now: int, gap_ns: int) -> list[tuple[Request, Trail]]:
        """Those to look at now."""
        self._take_up(now, gap_ns)
        self._looked_ns = now
        trails = self._trails.copy()
        for request in [request for request in trails if request.has_ended]:
            self._trails.pop(request, None)  # it has ended just as it was taken up
        return [(request, trail) for request, (_, trail) in trails.items() if trail.due_ns <= now]

    def _take_up(self, now: int, gap_ns: int) -> None:
        counts = Counter(route for route, _ in self._trails.copy().values())
        # One that was passed over at the last look was not seen up to then.
        earliest_ns = min(self._looked_ns, now) - gap_ns // 2
        for request, start_ns in self._candidates(now - gap_ns // 2):
            route = str(request)
            most = _MOST_OF_A_ROUTE if counts.total() < _MANY else _FEWEST_OF_A_ROUTE
            if counts[route] >= most:
                if now - start_ns > _HOPELESS * gap_ns:
                    self._unseen.pop(request, None)
            elif self._unseen.pop(request, None) is not None:
                request.trail = Trail(start_ns, max(start_ns, earliest_ns), gap_ns)
                self._trails[request] = route, request.trail
                counts[route] += 1

    def _candidates(self, latest_start_ns: int) -> Iterator[tuple[Request, int]]:
        """The oldest, which may be outliers. In a crowd also the newest, to be seen all along."""
        unseen = self._unseen.copy().items()
        oldest = [one for one in itertools.islice(unseen, _CANDIDATES) if one[1] <= latest_start_ns]
        if len(oldest) < _CANDIDATES:
            return iter(oldest)
        newest = list(itertools.islice(reversed(unseen), _CANDIDATES))
        self._prefers_newest = not self._prefers_newest
        ends = (newest, oldest) if self._prefers_newest else (oldest, newest)
        return itertools.chain.from_iterable(zip(*ends, strict=True))
