from types import SimpleNamespace

import pytest

from asyncmon._runtime import patching


def test_torch_compile_traces_through_the_wrapper_of_a_python_function():
    torch = pytest.importorskip("torch")
    library = SimpleNamespace(double=lambda value: value * 2)
    patching.wrap(library, "double", lambda original, value: original(value) + 1)
    compiled = torch.compile(lambda value: library.double(value), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 3
