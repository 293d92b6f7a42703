"""Call, inspect and pickle each kind of torch model."""

# ruff: noqa: SLF001 (torch has no public API for these)

import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_SCRIPTED: Any = (torch.jit.ScriptModule, torch.jit.ScriptFunction)


def entry_point(model: Any) -> Any:
    """What a caller calls."""
    if isinstance(model, torch.jit.ScriptModule):
        return getattr(model, "forward", None)
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    return model


def check_input(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise torch's own RuntimeError if a scripted model's schema does not take these."""
    check: Any = torch._C._check_schema_allow_fake_script_object
    if isinstance(model, torch.jit.ScriptFunction):
        check(model.schema, *args, **kwargs)
    elif isinstance(model, _SCRIPTED) and isinstance(model.forward, torch.ScriptMethod):
        check(model.forward.schema, model._c, *args, **kwargs)


def tensors_of(model: object, inputs: object) -> Iterator[torch.Tensor]:
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module | torch.export.ExportedProgram):
        yield from owner.parameters()
        yield from owner.buffers()
    yield from (leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor))


def is_model(model: object) -> bool:
    kinds = (torch.nn.Module, torch.export.ExportedProgram, _SCRIPTED)
    return isinstance(getattr(model, "__self__", model), kinds)


class TorchPickler(pickle.Pickler):
    """Takes the models that refuse pickle but have a file format, and writes a storage once."""

    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol)
        self._storages: dict[tuple[int, torch.dtype], object] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _SCRIPTED):
            return torch.jit.load, (io.BytesIO(value.save_to_buffer()),)
        if isinstance(value, torch.export.ExportedProgram):
            file = io.BytesIO()
            torch.export.save(value, file)
            file.seek(0)
            return torch.export.load, (file,)
        if isinstance(value, torch.TypedStorage):
            # Each view wraps its storage anew, so each row of a data set would carry all of it.
            key = value._untyped_storage._cdata, value.dtype
            first = self._storages.setdefault(key, value)
            if first is not value:
                return _same, (first,)
        return NotImplemented


def _same(value: object) -> object:
    return value
