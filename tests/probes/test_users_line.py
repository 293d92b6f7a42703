import dataclasses
import json
import subprocess
import sys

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
        lambda: Frozen().__delattr__("value"),
    ],
    ids=["in the standard library", "in asyncmon", "in generated code"],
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
