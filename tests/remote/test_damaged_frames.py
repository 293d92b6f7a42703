import contextlib
import copy
import json
import pickle
import random
import struct
import zlib
from pathlib import Path

import msgspec
import pytest

import asyncmon
from asyncmon.remote import Outbox, absorb
from asyncmon.remote._frame import decode
from asyncmon.remote._table import from_table, merge

SAMPLE = Path(__file__).parents[1] / "samples" / "frame-v1.bin"
PREFIX = 13  # the name, the version and the checksum
ODD_NUMBERS = [float("nan"), float("inf"), -float("inf"), -1.0, 0.0, 0.5, 1.0, 2.0**53, 1e300]
ODD_VALUES = [
    None,
    -1,
    0,
    2**70,
    1.5,
    "",
    "x" * 5000,
    "gauge",
    [],
    [[]],
    [["b", "a"]] * 2,
    {},
    True,
]


def full_frame():
    """With something in every part."""
    actor = asyncmon.Bus()
    actor._registry.blocks.watch("test", "nesting")
    outbox = Outbox(bus=actor)
    actor.get_stat("reward", window_size=5, labels={"env": "a"}).add_many([-1, 0, 2.5, 2.5])
    actor.record("loss", 1e300, weight=0.5)
    actor.counter("tokens").inc(3)
    actor.gauge("depth", merge="max").set(4)
    actor.emit("asyncmon.stall", timer="rollout", labels={})
    with contextlib.suppress(KeyError), actor.timer("rollout"):
        raise KeyError
    with actor.timer("rollout"):
        return outbox.take()


def damaged(data, rng):
    start = rng.randrange(len(data))
    end = min(start + rng.choice([1, 1, 2, 8, 100]), len(data))
    flipped = bytes([data[start] ^ 1 << rng.randrange(8)])
    return rng.choice(
        [
            data[:start] + flipped + data[start + 1 :],
            data[:start] + rng.randbytes(end - start) + data[end:],
            data[:start] + data[end:],
            data[:end] + data[start:],
            data + rng.randbytes(end - start),
        ]
    )


def with_checksum(data, body):
    return data[: PREFIX - 4] + struct.pack("<I", zlib.crc32(body)) + body


def with_odd_value(tree, rng):
    tree = parent = copy.deepcopy(tree)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9):
            parent[key] = rng.choice(ODD_VALUES)
            return json.dumps(tree).encode()
        parent = parent[key]


def malformed(data, rng):
    """As a faulty sender would make it: one value is wrong, and the checksum is right."""
    sections = msgspec.msgpack.decode(data[PREFIX:])
    index = rng.randrange(len(sections))
    section = sections[index]
    if index == 0:
        section = with_odd_value(json.loads(section), rng)
    elif index == 1:
        section = zlib.compress(with_odd_value(json.loads(zlib.decompress(section)), rng))
    elif index in (4, 5) or rng.random() < 0.2:
        section = damaged(section, rng)
    else:
        at = rng.randrange(0, len(section), 8)
        section = section[:at] + struct.pack("<d", rng.choice(ODD_NUMBERS)) + section[at + 8 :]
    sections[index] = section
    return with_checksum(data, msgspec.msgpack.encode(sections))


def is_untouched(bus):
    registry = bus._registry
    return not (bus.collect() or registry.families or registry.remote_in_flight)


def test_damaged_bytes_raise_value_error_and_change_nothing(bus, events):
    data, rng = full_frame(), random.Random(0)
    cut = [data[:size] for size in range(len(data))]
    for bad in cut + [damaged(data, rng) for _ in range(3000)]:
        if bad != data:
            with pytest.raises(ValueError, match=r"not what Outbox.take\(\) returned"):
                absorb(bad, bus=bus)
    assert is_untouched(bus)
    assert len(events) == 0
    absorb(data, bus=bus)
    assert bus.counter("tokens").value == 3, "the whole frame still counts"


@pytest.mark.filterwarnings("error")
def test_a_malformed_frame_with_a_right_checksum_is_refused_whole_or_is_usable():
    data, rng, refused = SAMPLE.read_bytes(), random.Random(0), 0
    for _ in range(1000):
        bad, bus = malformed(data, rng), asyncmon.Bus()
        with contextlib.suppress(ValueError):  # as rank 0 and a scrape take it
            from_table(merge([decode(bad).table, decode(data).table]))
        try:
            absorb(bad, labels={"actor": 1}, bus=bus)
        except ValueError:
            refused += 1
            assert is_untouched(bus)
        else:
            for series in bus.collect():
                series.summary.quantile(0.5)
                asyncmon.Summary.from_dict(series.summary.to_dict())
    assert 500 < refused < 1000


def test_a_pickle_is_refused_and_never_loaded(bus, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    for data in (pickle.dumps(Trap()), with_checksum(full_frame(), pickle.dumps(Trap()))):
        with pytest.raises(ValueError, match=r"not what Outbox.take"):
            absorb(data, bus=bus)
    assert not list(tmp_path.iterdir())


def test_a_later_version_is_named(bus):
    data = bytearray(full_frame())
    data[8] = 2
    with pytest.raises(ValueError, match="version 2; run one version of asyncmon"):
        absorb(data, bus=bus)


def test_the_first_format_is_still_read(bus, events):
    absorb(SAMPLE.read_bytes(), bus=bus)
    found = {each.name: each for each in bus.collect()}
    assert found["reward"].summary == asyncmon.Summary.of([-1, 0, 2.5, 2.5])
    assert (found["loss"].summary.mean, found["loss"].summary.weight) == (1e300, 0.5)
    assert (found["tokens"].value, found["depth"].value) == (3, 4)
    assert (found["rollout"].errors, found["rollout"].in_flight) == ({"KeyError": 1}, 1)
    assert [each.name for each in events] == ["asyncmon.stall"]
