"""Sums that never fall, as servers that scrape them expect."""

import math
from collections.abc import Hashable


class RisingSums:
    """Hides the falls that rounding causes, as samples are added up again in another order.

    A server takes any fall for a restart, and would count the whole sum a second time.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, float] = {}

    def steady(self, key: Hashable, total: float) -> float:
        last = self._last.get(key, total)
        if total < last and math.isclose(total, last, rel_tol=1e-12):
            return last
        self._last[key] = total
        return total
