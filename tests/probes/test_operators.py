"""Operators that keep the GIL, which no sample can land on."""

import contextlib
import hashlib
import inspect
import itertools
import json
import sys
import time
import types

import pytest

import asyncmon as mon
from asyncmon import runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs the CPU timer")

MANY = list(range(100_000))
TEXT = "a" * 1_000_000


def note(value):
    pass


def thinned(number):
    return TEXT[::number]  # slow


class Batch:
    def __init__(self, items):
        self.items = items

    def has(self, item):
        return item in self.items  # slow

    def append(self, item):
        return item in self.items  # slow

    @property
    def every_third(self):
        return TEXT[::3]  # slow


def membership(number):
    if -number - 1 not in MANY:  # slow
        json.dumps(number)


def branch_not_taken(number):
    if number - 10**9 in MANY:  # slow
        print(number)
    note(number)


def joining(number):
    longer = MANY + [number]  # noqa: RUF005  # slow
    number += 1
    longer = None
    note(longer)


def slicing(number):
    copy = TEXT[::3]  # slow
    size = len(copy)
    Batch(size)


def iterator(number):
    for item in itertools.islice(MANY, len(MANY) - 1, None):  # slow
        note(item)


def end_of_a_function(number):
    text = thinned(number)
    note(text)


def end_of_a_method(number):
    batch = Batch(MANY)
    is_there = batch.has(-1)
    note(is_there)


def end_of_an_unknown_function(number, function=thinned):
    big = function(number)  # slow
    note(big)


def contains(batch, item):
    return batch.has(item)


def two_returns(number):
    is_there = contains(Batch(MANY), -1)
    note(is_there)


def end_of_a_property(number):
    first = Batch(MANY).every_third[0]
    note(first)


async def noting(value):
    pass


async def before_an_await(number):
    is_there = -number in MANY  # slow
    await noting(is_there)


def in_a_coroutine(number):
    with contextlib.suppress(StopIteration):
        before_an_await(number).send(None)


def raising(number):
    try:
        MANY.remove(-number)  # slow
    except ValueError:
        number += 1
    note(number)


def raising_in_a_with(number):
    with contextlib.suppress(ValueError):
        MANY.remove(-number)  # slow


def after_a_try(number, same=MANY.copy()):  # noqa: B008
    try:
        number = int(number)
    except ValueError:
        number = 0
    is_equal = same == MANY  # slow
    note(is_equal)


def bottleneck_of(step, folder):
    with mon.track(folder, sample_interval=0.002, resource_interval=None):
        end = time.thread_time() + 0.4
        while time.thread_time() < end:
            step(3)
    return runs.load(folder).bottleneck


def line_with(text, function):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


@pytest.mark.parametrize(
    ("step", "slow"),
    [
        (membership, membership),
        (branch_not_taken, branch_not_taken),
        (joining, joining),
        (slicing, slicing),
        (iterator, iterator),
        (raising, raising),
        (raising_in_a_with, raising_in_a_with),
        (end_of_a_function, thinned),
        (end_of_a_method, Batch.has),
        (two_returns, Batch.has),
        (end_of_a_property, Batch.every_third.fget),
        (in_a_coroutine, before_an_await),
        (end_of_an_unknown_function, end_of_an_unknown_function),
    ],
)
def test_the_operator_is_named_and_not_the_call_after_it(tmp_path, step, slow):
    bottleneck = bottleneck_of(step, tmp_path)
    assert (bottleneck.function, bottleneck.line) == (slow.__name__, line_with("# slow", slow))
    assert "cannot be interrupted" not in bottleneck.message


def test_a_call_into_c_keeps_its_time_and_the_operator_before_it_is_mentioned(tmp_path):
    def step(number):
        size = number * number
        return sum(MANY, size)

    bottleneck = bottleneck_of(step, tmp_path)
    assert bottleneck.line == line_with("sum(", step)
    assert f"may belong to line {line_with('size =', step)}." in bottleneck.message


def test_a_call_that_raises_is_mentioned_with_the_call_that_its_handler_makes(tmp_path):
    def step(number):
        try:
            MANY.remove(-number)
        except ValueError:
            abs(number)

    bottleneck = bottleneck_of(step, tmp_path)
    assert f"may belong to line {line_with('MANY.remove', step)}." in bottleneck.message


def test_an_operator_is_likelier_than_a_call_that_may_have_raised(tmp_path):
    assert bottleneck_of(after_a_try, tmp_path).line == line_with("# slow", after_a_try)


def test_of_two_operators_in_a_row_the_other_is_mentioned(tmp_path):
    def step(number, empty=()):
        big = TEXT % empty
        square = number * number
        note((big, square))

    bottleneck = bottleneck_of(step, tmp_path)
    assert bottleneck.line == line_with("square =", step)
    callee = f"an operator, or line {line_with('big =', step)}"
    assert runs.load(tmp_path).hotspots()[0].callee == callee
    assert "may be any of them" in bottleneck.message


def test_a_method_with_the_name_of_a_quick_builtin_keeps_its_time(tmp_path):
    texts = types.SimpleNamespace(len=TEXT.count)

    def step(number):
        letter = "a" * number
        return texts.len(letter)

    assert bottleneck_of(step, tmp_path).line == line_with("texts.len(", step)


def test_a_method_that_a_list_has_too_is_named_along_with_its_call(tmp_path):
    def step(number):
        batch = Batch(MANY)
        batch.append(-number)
        note(number)

    bottleneck = bottleneck_of(step, tmp_path)
    assert bottleneck.function == "append"
    assert f"or line {line_with('batch.append', step)}" in bottleneck.message


def test_c_code_that_calls_back_keeps_its_time(tmp_path):
    def step(number):
        start = number * number
        blocks = itertools.repeat(bytes(2000), 200)
        return start, list(map(note, map(hashlib.md5, blocks)))

    assert bottleneck_of(step, tmp_path).line == line_with("list(", step)
