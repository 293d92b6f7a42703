import dataclasses
import json
import subprocess
import sys
import types

import numpy as np
import pytest

import asyncmon
from asyncmon._probes import stacks


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: int = 0


@pytest.mark.parametrize(
    "fail",
    [
        lambda: json.loads("{"),
        lambda: asyncmon.Summary.of("text"),
        lambda: np.random.choice(-1),
        lambda: Frozen().__delattr__("value"),
    ],
    ids=["in the standard library", "in asyncmon", "in Cython", "in generated code"],
)
def test_an_error_in_other_code_is_put_at_the_users_line(fail):
    with pytest.raises((AttributeError, TypeError, ValueError)) as caught:
        fail()
    line = stacks.users_line(stacks.of_error(caught.value))
    assert (line.file, line.number) == (__file__, fail.__code__.co_firstlineno)


def test_a_program_that_was_typed_is_the_users():
    program = (
        "import json\n"
        "from asyncmon._probes import stacks\n"
        "try: json.loads('{')\n"
        "except ValueError as error: print(*stacks.users_line(stacks.of_error(error))[:2])"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=90)
    assert printed == "<string> 3\n"


def test_code_without_a_file_is_judged_by_its_module_whatever_came_before(monkeypatch):
    def origin_in(module):
        """What a function of this module gets, whose file is called "<string>"."""
        names = {"__name__": module, "stacks": stacks, "sys": sys}
        return eval("stacks.origin_of(sys._getframe())", names)

    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))  # as if typed
    files = [origin_in(module)[0] for module in ("generated", "__main__", "generated")]
    assert files == [__file__, "<string>", __file__]


@pytest.mark.parametrize(
    ("file", "module"), [("<python-input-1>", "__main__"), ("/app/outcome.py", "outcome")]
)
def test_a_prompts_line_and_a_file_that_is_named_like_a_library_are_the_users(file, module):
    assert stacks.Line(file, 1, "work", module).is_users


def test_a_main_module_whose_file_is_none_counts_as_typed(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", None, raising=False)
    assert stacks.Line("<string>", 1, "work", "__main__").is_users


@pytest.mark.parametrize("file", ["<template>", "<lambdifygenerated-1>", "<eval_with_key>.0"])
def test_code_that_a_library_generates_is_not_the_users(file):
    assert not stacks.Line(file, 1, "work", "None").is_users


def test_a_frame_of_cython_is_the_users_only_if_its_package_is(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(__file__="/src/mine/a.py"))
    assert stacks.Line("mine/reader.pyx", 1, "read", "None").is_users
    assert not stacks.Line("numpy/reader.pyx", 1, "read", "None").is_users


def test_a_command_starts_the_package_that_it_imports_from_and_not_click(tmp_path, monkeypatch):
    (tmp_path / "tool").write_text("import sys\nfrom tool.cli import main\nsys.exit(main())")
    main = types.ModuleType("__main__")
    main.__file__ = str(tmp_path / "tool")
    main.main = type("Group", (), {"__module__": "click.core", "__call__": print})()
    monkeypatch.setattr(stacks, "_SCRIPTS", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert stacks.Line("/site-packages/tool/work.py", 1, "work", "tool.work").is_started
    assert not stacks.Line("/site-packages/click/core.py", 1, "invoke", "click.core").is_started


def test_an_installed_app_that_a_server_was_given_stands_for_the_users_code(monkeypatch):
    monkeypatch.setattr(stacks, "_launched_packages", lambda: {"uvicorn"})
    monkeypatch.setattr(sys, "argv", ["uvicorn", "--uds", "unix:/run/a", "shop.main:app"])
    stack = [
        stacks.Line(f"/site-packages/{module}.py", 1, "call", module)
        for module in ("uvicorn.protocols", "shop.orders", "starlette.requests", "uvicorn.flow")
    ]
    assert stacks.users_line(stack).module == "shop.orders"
