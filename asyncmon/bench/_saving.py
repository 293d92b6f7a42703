"""The saved form of every result."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

from asyncmon._summary.summary import Summary
from asyncmon.bench._config import BenchmarkConfig, as_data

FORMAT = "asyncmon.bench"
VERSION = 3


class Saveable:
    """A dataclass whose fields are stored, beside some properties for readers of the JSON."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]
    _derived: ClassVar[tuple[str, ...]] = ()

    def to_dict(self) -> dict[str, Any]:
        """What `save` writes: plain data that is valid as strict JSON."""
        return {"format": FORMAT, "version": VERSION, "kind": self.kind, **_plain(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result as JSON, for `asyncmon.bench.load`."""
        Path(path).write_text(json.dumps(self.to_dict(), allow_nan=False) + "\n", encoding="utf-8")


def _plain(value: Any) -> Any:
    match value:
        case Saveable():
            stored = [field.name for field in fields(value)]
            names = [*value._derived, *stored]  # noqa: SLF001
            return {name: _plain(getattr(value, name)) for name in names}
        case Summary():
            return value.to_dict()
        case BenchmarkConfig():
            return as_data(value)
        case tuple():
            return list(map(_plain, value))
        case dict():
            return dict(value)
    return value
