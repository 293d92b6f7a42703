import pytest

import asyncmon as mon


def log_some(bus):
    bus.configure(window_size="step")
    for name in ("train/a", "train/debug", "eval/a", "odd[1]"):
        bus.emit(name)
    bus.record("train/loss", 1)
    bus.record("gpu/load", 1)
    bus.step(0)


def names(events):
    return " ".join(getattr(each, "stat", each.name) for each in events)


CASES = [
    ("*", "*/debug", "train/a eval/a odd[1] train/loss gpu/load"),
    ("train/*", ["*/debug", "*/loss"], "train/a"),
    ("*", "gpu/*", "train/a train/debug eval/a odd[1] train/loss"),
    ("*", mon.STAT_EVENT, "train/a train/debug eval/a odd[1]"),
    (mon.STAT_EVENT, "train/*", "gpu/load"),
    (["odd*", "eval/a"], "odd[1]", "eval/a"),
    ("eval/*", "EVAL/*", "eval/a"),
    (["eval/a", "asyncmon.step"], "asyncmon.*", "eval/a"),
]


@pytest.mark.parametrize(("match", "exclude", "heard"), CASES)
@pytest.mark.parametrize("threaded", [False, True])
def test_a_handler_hears_what_matches_and_is_not_excluded(bus, match, exclude, heard, threaded):
    seen = []
    with bus.register_event_handler(
        seen.append, match=match, exclude=exclude, threaded=threaded
    ) as handle:
        log_some(bus)
    assert (names(seen), handle.statistics().accepted) == (heard, len(seen))


@pytest.mark.anyio
async def test_subscriptions_and_async_handlers_exclude_too(bus):
    seen = []

    async def handler(event):
        seen.append(event)

    async with (
        bus.register_event_handler(lambda event: handler(event), exclude=["train/*", "odd*"]),
        bus.subscribe(exclude=["train/*", "odd*"]) as events,
    ):
        log_some(bus)
        received = [await anext(events), await anext(events)]
    assert names(seen) == names(received) == "eval/a gpu/load"


def test_it_narrows_a_handlers_own_match(bus):
    class Sink(list):
        match = "train/*"
        __call__ = list.append

    with bus.register_event_handler(sink := Sink(), exclude="*/debug"):
        log_some(bus)
    assert names(sink) == "train/a train/loss"


@pytest.mark.parametrize("bad", [None, 3, b"a", ["a", 3]])
def test_what_is_no_glob_is_refused(bus, bad):
    with pytest.raises(TypeError, match="exclude"):
        bus.register_event_handler(print, exclude=bad)
    with pytest.raises(TypeError, match="exclude"):
        bus.subscribe(exclude=bad)
