import gc
import importlib.util
import signal
import subprocess
import sys
import textwrap
import threading
import types

import pytest

import asyncmon
from asyncmon._events.handle import unregister
from asyncmon._events.secrets.known import forget_secrets
from asyncmon._runtime import clock as library_clock
from asyncmon._runtime import masks
from asyncmon._runtime.warn import wait_for_warnings
from asyncmon.testing import capture, manual_clock

# A shell ignores Ctrl-C for a job in the background, and the scripts under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

LOOPS = {"asyncio": "asyncio", "uvloop": ("asyncio", {"use_uvloop": True}), "trio": "trio"}


def pytest_collection_finish():
    """With torch's objects, a full collection takes half a second, which blocks a test's loop."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The scheduler would sleep by a made-up time, through the alarms of all later tests."""
    result = yield
    assert library_clock.real_ns is library_clock._real, "use the fixture `fake_real_time`"
    return result


@pytest.fixture
def fake_real_time(monkeypatch):
    """Call it to give the loaded modules of one package another `clock.real_ns`."""

    def fake(package, real_ns):
        class Clock(types.SimpleNamespace):
            def __getattr__(self, name):
                return getattr(library_clock, name)

        for name, module in list(sys.modules.items()):
            if name.startswith(package) and vars(module).get("clock") is library_clock:
                monkeypatch.setattr(module, "clock", Clock(real_ns=real_ns))

    return fake


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return LOOPS[request.param]


@pytest.fixture
def bus():
    private = asyncmon.Bus()
    yield private
    for target in private._router.routes.targets:  # or they would linger until exit
        unregister(private._router, target)
    # Or the collector would close its windows in a later test, when their device is gone.
    private._windows.forget_samples()


@pytest.fixture
def run_python(tmp_path):
    """Run source as a script in `tmp_path`, in a new interpreter, and return the process."""

    def run(source, *args, timeout=90, check=True):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        done = subprocess.run(
            [sys.executable, script, *args],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def caplog(caplog, monkeypatch):
    """pytest's, which first waits for the thread that passes asyncmon's warnings to the logger."""

    def after_warnings(original):
        return property(lambda self: (wait_for_warnings(), original.fget(self))[1])

    for name in ("records", "text"):
        monkeypatch.setattr(type(caplog), name, after_warnings(getattr(type(caplog), name)))
    return caplog


@pytest.fixture(autouse=True)
def _own_warnings():
    """Keep one test's warnings out of the next one's log."""
    yield
    wait_for_warnings()


@pytest.fixture(autouse=True)
def _own_secrets():
    """No test may pass or fail because an earlier one has made a secret known."""
    forget_secrets()


@pytest.fixture(autouse=True)
def _own_signal_mask():
    """A signal that stays blocked would reach neither this process nor its children."""
    before = masks.current()
    yield
    assert masks.current() == before


@pytest.fixture(autouse=True)
def _never_starved(monkeypatch):
    """Whatever else the machine is doing must not change a benchmark's verdict."""
    monkeypatch.setattr("asyncmon.bench._starvation._SHORTEST", float("inf"))


@pytest.fixture
def clock():
    with manual_clock() as manual:
        yield manual


@pytest.fixture
def events(bus):
    """All that is logged on the private `bus`."""
    with capture(bus=bus) as captured:
        yield captured


@pytest.fixture
def paused(bus):
    """A threaded handler that stays in its first call until `resume` is set."""

    class Paused:
        threaded = True

        def __init__(self):
            self.entered, self.resume, self.seen = threading.Event(), threading.Event(), []

        def __call__(self, event):
            self.entered.set()
            assert self.resume.wait(100)
            self.seen.append(event)

    handler = Paused()
    yield handler
    handler.resume.set()
