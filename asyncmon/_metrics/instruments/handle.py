"""What `Stat`, `Counter` and `Gauge` share: each is a handle on one series' cell."""

from typing import Any, Self, TypeVar

from asyncmon._metrics.registry import Registry, family_at
from asyncmon._metrics.series.family import Family, FamilyAddress
from asyncmon._metrics.series.labels import LabelKey

H = TypeVar("H", bound="Handle")


class Handle:
    def _attach(self, registry: Registry, family: Family, labels: LabelKey) -> None:
        self._registry = registry
        self._family = family
        self._cell = family.cell(labels)

    @property
    def name(self) -> str:
        return self._cell.info.name

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._cell.info.labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its samples, which the original still reports."""
        return _restore, (self._restored_as(), self._family.address(), self._cell.info.labels)

    def __repr__(self) -> str:
        labels = f" {self.labels}" if self.labels else ""
        return f"<{self._restored_as().__name__} {self.name!r}{labels}>"

    def _restored_as(self) -> type[Self]:
        """The library's class, since a user's subclass may have state that a pickle lacks."""
        return next(kind for kind in type(self).__mro__ if Handle in kind.__bases__)


def handle_of(kind: type[H], registry: Registry, family: Family, labels: LabelKey) -> H:
    """The handle of a series. There is one for each series that is found by name."""

    def make() -> H:
        handle = kind.__new__(kind)
        handle._attach(registry, family, labels)
        return handle

    if not family.is_named:
        return make()
    return registry.handle(kind, family.cell(labels), make)


def _restore(kind: type[H], address: FamilyAddress, labels: LabelKey) -> H:
    registry, family = family_at(address)
    return handle_of(kind, registry, family, labels)
