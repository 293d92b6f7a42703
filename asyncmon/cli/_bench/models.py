"""The model that a TARGET names."""

import inspect
import logging
import os
import pickle
import re
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from asyncmon.cli._bench.failures import explained, refuse_placeholder, require_torch
from asyncmon.cli._bench.importing import find
from asyncmon.cli._errors import CommandError

_KINDS = "module:name, file.py:name, a TorchScript file, a .pt2 export or an http:// URL"


def load_model(target: str, device: str | None) -> Any:
    """Load or import the model. A class is called to make it, a torch module put in eval mode."""
    path = Path(target)
    if target.endswith(".py"):
        raise CommandError(f"say which object of {target} to call, as in {target}:model")
    if os.path.isfile(path):
        model = _load_file(path)
    elif re.match(r"[\w.-]+:\d+(/|$)", target):
        raise CommandError("that looks like a server's address; begin it with http://")
    elif ":" in target.removeprefix(path.drive):
        model = find(target)
    else:
        raise CommandError(f"{target}: no such file; a target is {_KINDS}")
    if inspect.isclass(model):
        with explained(f"cannot make a {model.__name__} without arguments"):
            model = model()
    if sys.modules.get("torch") is None:
        return model
    with explained(f"cannot prepare {target}"):
        return _prepared(model, device)


def _prepared(model: Any, device: str | None) -> Any:
    import torch
    from torch.export.passes import move_to_device_pass

    if isinstance(model, torch.export.ExportedProgram) and device:
        return move_to_device_pass(model, device)
    if isinstance(model, torch.nn.Module):
        with suppress(NotImplementedError):  # an export's module is fixed in the mode that it had
            model.eval()
        if device:
            return model.to(device)
    return model


def _load_file(path: Path) -> Any:
    refuse_placeholder(path)
    try:
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
    except zipfile.BadZipFile:
        names = set()
    is_export = not names.isdisjoint({"archive_format", "serialized_exported_program.json"})
    if not is_export and "constants.pkl" not in names:
        if "data.pkl" in names:
            raise CommandError(
                f"{path} is from torch.save, which may hold any pickle, so it is not loaded; "
                "build the model in a file of your own, and give file.py:model"
            )
        raise CommandError(f"{path} is no model file; a target is {_KINDS}")
    require_torch(str(path))
    import torch

    with explained(f"cannot load {path}"), _quietly():
        if not is_export:
            return torch.jit.load(path, map_location="cpu")
        with _weights_only(), path.open("rb") as file:
            try:
                return torch.export.load(file)
            except pickle.UnpicklingError:
                raise CommandError(
                    f"cannot load {path}: it holds pickled objects other than plain tensors; if "
                    "you trust it, load it in a file of your own, and give file.py:model"
                ) from None


@contextmanager
def _weights_only() -> Iterator[None]:
    """Have torch unpickle nothing but tensors from an export. Its graph is code anyway."""
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    usual = {name: os.environ.get(name, "0") for name in forced}
    os.environ.update(forced)
    try:
        yield
    finally:
        os.environ.update(usual)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence torch: it logs a traceback before it raises, and warns of what only it can mend."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
