"""What the plain loop and the trainers' callbacks share: who numbers the steps, and no raising."""

import pytest

from asyncmon._bus import core_of
from asyncmon._events.names import STEP_EVENT
from asyncmon.testing import capture

torch = pytest.importorskip("torch")

from asyncmon.integrations import _step_log, _steps  # noqa: E402 (they need torch)


@pytest.fixture
def timers(bus, monkeypatch):
    """They end the steps of the private `bus`."""
    monkeypatch.setattr(_step_log, "_core", core_of(bus))
    monkeypatch.setattr(_step_log, "default_bus", bus)
    return _steps.StepTimers()


@pytest.fixture
def ended(bus):
    """A function that lists the steps which have ended."""
    with capture(STEP_EVENT, bus=bus) as events:
        yield lambda: [event.step for event in events]


@pytest.fixture
def import_torch(bus):
    """What `asyncmon run` does to the private `bus` once the script imports torch."""
    return core_of(bus).steps.offer_to_program


def test_a_callback_that_the_program_passed_ends_steps_beside_the_programs(bus, timers, ended):
    timers.publish(0)
    bus.step(100)
    timers.publish(1)
    assert ended() == [0, 100, 1]


def test_under_the_command_the_scripts_first_step_takes_over(bus, timers, ended, import_torch):
    import_torch()
    timers.publish(0)
    timers.publish(1)
    bus.record_many({"loss": 1.0}, step=100)
    timers.publish(2)
    assert ended() == [0, 1, 100]


def test_a_step_before_the_script_has_torch_does_not_take_over(bus, timers, ended, import_torch):
    bus.step(100)
    import_torch()
    timers.publish(0)
    assert ended() == [100, 0]


def test_a_hook_that_fails_never_raises_and_is_reported_once(caplog):
    @_step_log.harmless
    def hook():
        raise RuntimeError("broken")

    hook()
    hook()
    [record] = caplog.records
    assert record.message.endswith("hook failed, so timings may be missing")
    assert record.exc_info[0] is RuntimeError
