"""The arguments of the model's calls: from shapes, a tensor file or a factory."""

import itertools
import re
import sys
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from asyncmon.bench._callers.workload import Input
from asyncmon.cli._bench.failures import explained, refuse_placeholder, require_torch
from asyncmon.cli._bench.importing import find
from asyncmon.cli._errors import CommandError

_SHAPE = re.compile(
    r"(?:(?P<name>[^\W\d]\w*)=)?(?P<sizes>\d+(?:x\d+)*|scalar)(?::(?P<dtype>\w+))?(?::(?P<top>\d+))?"
)
_MOST_CALLS = 10_000  # to take from an iterator, which may never end


def from_shapes(shapes: Sequence[str], seed: int) -> list[Input]:
    """One call, with one random tensor for each shape."""
    args = []
    kwargs = {}
    for index, text in enumerate(shapes):
        shape = _SHAPE.fullmatch(text.strip())
        if not shape:
            raise CommandError(
                f"--input {text!r} is no shape; write 8x3x224x224, 8x128:int64:30000 or "
                "mask=8x128:bool, or give a file to --input-file"
            )
        require_torch("--input")
        with explained(f"cannot make --input {text}"):
            tensor = _random_tensor(shape, seed + index)
        if shape["name"] in kwargs:
            raise CommandError(f"--input names {shape['name']!r} twice; give it once")
        if shape["name"]:
            kwargs[shape["name"]] = tensor
        else:
            args.append(tensor)
    return [(tuple(args), kwargs)]


def _random_tensor(shape: re.Match[str], seed: int) -> Any:
    import torch

    sizes = [int(size) for size in re.findall(r"\d+", shape["sizes"])]
    dtype = vars(torch).get(shape["dtype"] or "float32")
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{shape['dtype']!r} is no dtype; use one such as float32, int64 or bool")
    generator = torch.Generator().manual_seed(seed)
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(int(shape["top"] or 2), sizes, generator=generator, dtype=dtype)
    if shape["top"]:
        raise ValueError("only whole numbers take a limit; drop the last part")
    return torch.randn(sizes, generator=generator).to(dtype)


def from_file(path: Path) -> list[Input]:
    """The calls in a file. Only tensors, numbers, text and their containers are unpickled."""
    refuse_placeholder(path)
    require_torch("--input-file")
    with path.open("rb") as file:
        start = file.read(9)
    read = _torch_file
    if start.startswith(b"\x93NUMPY") or _is_npz(path):
        read = _numpy_file
    elif start[8:] == b"{" or path.suffix.lower() == ".safetensors":  # A length, and then JSON.
        read = _safetensors_file
    with explained(f"cannot read {path} as tensors"):
        return _calls(read(path), str(path))


def _is_npz(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile:
        if path.suffix.lower() == ".npz":
            raise CommandError(f"{path} is not a whole .npz file; save or copy it again") from None
        return False


def _numpy_file(path: Path) -> object:
    import torch

    with path.open("rb") as file:
        saved = np.load(file, allow_pickle=False)
        if isinstance(saved, np.ndarray):
            return torch.from_numpy(saved)
        tensors = {name: torch.from_numpy(array) for name, array in saved.items()}
    # `savez` numbers the arrays that it is given without a name.
    numbered = [f"arr_{index}" for index in range(len(tensors))]
    if set(numbered) == set(tensors):
        return tuple(tensors[name] for name in numbered)
    return tensors


def _safetensors_file(path: Path) -> object:
    if find_spec("safetensors") is None:
        raise CommandError(f"{path} is a safetensors file; install the safetensors package")
    from safetensors.torch import load_file

    return load_file(path)


def _torch_file(path: Path) -> object:
    import torch

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # torch's own messages advise the unsafe way
        raise CommandError(
            f"{path} is not a whole torch.save of plain tensors, nor a .npy, .npz or .safetensors "
            "file, and nothing else is unpickled; make other inputs with --input-factory"
        ) from error


def from_factory(reference: str) -> list[Input]:
    """The calls that the reference names, or that the function which it names returns."""
    found = find(reference)
    with explained(f"{reference} failed"):
        if callable(found) and not reference.endswith("()"):
            found = found()
        return _calls(found, reference)


def of_export(model: Any) -> list[Input]:
    """The example that an export carries. For any other model, a call without arguments."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.export.ExportedProgram) and model.example_inputs:
        return [model.example_inputs]
    return [((), {})]


def _calls(given: object, source: str) -> list[Input]:
    """A list or an iterator holds several calls."""
    values: Iterable[object]
    if isinstance(given, list):
        values = given
    elif isinstance(given, Iterator):
        values = itertools.islice(given, _MOST_CALLS)
    else:
        values = [given]
    calls = [_as_input(value) for value in values]
    if not calls or given is None:
        raise CommandError(f"{source} gives no input; it needs a value, a tuple, a dict or a list")
    return calls


def _as_input(value: object) -> Input:
    if isinstance(value, Mapping):
        return (), dict(value)
    if isinstance(value, tuple):
        return value, {}
    return (value,), {}


def moved(value: Any, device: str) -> Any:
    """A copy of the value, with its tensors on the device."""
    import torch

    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) is dict:
        return {key: moved(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    return value
