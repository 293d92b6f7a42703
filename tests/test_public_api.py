"""The public names and signatures, which every later release must keep working.

After adding to them, run this file as a script to rewrite public_api.txt.
"""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import msgspec

PACKAGES = [
    "asyncmon",
    *(f"asyncmon.{name}" for name in ("bench", "remote", "runs", "sinks", "testing", "training")),
]
MODULES = [*PACKAGES, "asyncmon.integrations.asgi"]
SUBPACKAGES = {"bench", "cli", "integrations", "remote", "runs", "sinks", "testing", "training"}
RECORD = Path(__file__).with_name("public_api.txt")
PROTOCOLS = {"__call__", "__enter__", "__aenter__", "__aiter__", "__getitem__"}


def signature_of(function):
    """Without annotations, whose text differs between Python versions."""
    parameters = inspect.signature(function).parameters.values()
    fields = getattr(function, "__struct_fields__", ())
    hidden = {"self", *(field for field in fields if field.startswith("_"))}
    public = [each for each in parameters if each.name not in hidden]
    bare = [each.replace(annotation=each.empty) for each in public]
    return str(inspect.Signature(bare))


def members_of(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("asyncmon")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def describe(name, value):
    if inspect.isclass(value):
        is_struct = issubclass(value, msgspec.Struct)
        has_init = inspect.isfunction(value.__init__) and not issubclass(value, enum.Enum)
        is_result = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen
        is_made_for_users = name.rpartition(".")[2] in {
            "Capture",
            "EventHandlerHandle",
            "Run",
            "Subscription",
            "Timer",
            "_WaitCounterTracker",
        }
        shown = (has_init or is_struct) and not is_result and not is_made_for_users
        yield f"class {name}{signature_of(value if is_struct else value.__init__) if shown else ''}"
        for member in members_of(value):
            attribute = getattr(value, member, None)
            yield from describe(f"{name}.{member}", attribute if callable(attribute) else None)
    elif inspect.isroutine(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}{name}{signature_of(value)}"
    else:
        yield f"{name} = {value!r}" if isinstance(value, str) else name


def public_api():
    modules = [importlib.import_module(name) for name in MODULES]
    return [
        line
        for module in modules
        for name in module.__all__
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_public_api_is_the_recorded_one():
    assert public_api() == RECORD.read_text().splitlines()


def test_nothing_else_looks_public():
    for package in PACKAGES:
        module = importlib.import_module(package)
        visible = {name for name in vars(module) if not name.startswith("_")}
        assert visible - set(module.__all__) <= SUBPACKAGES


def test_the_reference_has_every_public_name():
    reference = (RECORD.parent.parent / "docs/reference.md").read_text()
    mentioned = set(re.findall(r"[`.](\w+)", reference))
    for package in MODULES:
        assert set(importlib.import_module(package).__all__) <= mentioned


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in public_api()))
