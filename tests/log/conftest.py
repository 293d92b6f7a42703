import pytest


@pytest.fixture(autouse=True)
def patient_unregistering(monkeypatch):
    """These tests read what a sink wrote once it is unregistered, however slow the machine is."""
    monkeypatch.setattr("asyncmon._events.handle.DRAIN_TIMEOUT", 100)
