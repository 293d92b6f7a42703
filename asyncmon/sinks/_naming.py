"""Names for systems that allow fewer characters than asyncmon does."""

import zlib
from collections.abc import Hashable, Iterable

from asyncmon._runtime.checks import brief
from asyncmon._runtime.warn import warn_once


def _fingerprint(name: str) -> str:
    checksum = zlib.crc32(name.encode(errors="surrogatepass"))
    return f"{checksum:08x}"


class Namespace:
    """Gives each owner a name of its own, and the same one every time. Case does not count."""

    def __init__(self, system: str, reserved: Iterable[str] = ()) -> None:
        self._system = system
        self._owners: dict[str, Hashable] = dict.fromkeys(reserved, system)

    def claim(self, name: str, wanted: str, suffixes: tuple[str, ...] = ("",)) -> str:
        """`wanted`, the valid form of `name`, or a longer one if that is taken with any suffix."""
        if not name.isascii():  # whole words may be gone, so do not wait for a collision
            wanted = f"{wanted}_{_fingerprint(name)}"
        given = wanted
        while not self._take(given, suffixes, owner=(name, suffixes)):
            given = f"{given}_{_fingerprint(name)}"
        if given != wanted:
            warn_once(
                (self._system, name),
                f"{brief(name)} is {given!r} in {self._system}, as {wanted!r} is taken; rename it",
            )
        return given

    def _take(self, stem: str, suffixes: tuple[str, ...], owner: Hashable) -> bool:
        names = [(stem + suffix).lower() for suffix in suffixes]
        if any(self._owners.get(name, owner) != owner for name in names):
            return False
        # `setdefault` settles a race between two scrapes.
        return all(self._owners.setdefault(name, owner) == owner for name in names)
