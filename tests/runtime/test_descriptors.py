import os
import weakref

import pytest

from asyncmon._runtime import descriptors
from asyncmon._runtime.descriptors import Descriptor, stands_for


def opened(path):
    return Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT))


def test_one_that_is_dropped_is_closed(tmp_path):
    descriptor = opened(tmp_path / "a")
    held = descriptor.number, descriptor.status
    assert stands_for(*held)
    del descriptor
    assert not stands_for(*held)


def test_one_that_is_closed_never_closes_the_next_user_of_its_number(tmp_path):
    first = opened(tmp_path / "a")
    first.close()
    second = opened(tmp_path / "a")
    first.close()
    del first
    assert second.is_open()


def test_it_leaves_alone_the_finalizers_that_python_goes_through_at_exit(tmp_path):
    descriptor = opened(tmp_path / "a")
    finalized = [info.weakref() for info in weakref.finalize._registry.copy().values()]
    assert not any(one is descriptor for one in finalized)


@pytest.mark.parametrize("is_noticed", [True, False])
def test_it_stays_lost_and_leaves_a_successor_with_its_number_and_file_alone(
    tmp_path, monkeypatch, is_noticed
):
    first = opened(tmp_path / "a")
    number = first.number
    os.close(number)
    if is_noticed:
        assert not first.is_open()
    assert first.number == number  # another thread may be about to poll it

    def to_same_number(low):
        os.dup2(low, number)
        os.close(low)
        return number

    monkeypatch.setattr(descriptors, "moved_up", to_same_number)
    successor = opened(tmp_path / "a")
    assert not first.is_open()
    first.close()
    assert successor.is_open()
    successor.close()
