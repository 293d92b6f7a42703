import importlib.util
import subprocess
import sys
import textwrap

import pytest

import asyncmon

LOOPS = {"asyncio": "asyncio", "uvloop": ("asyncio", {"use_uvloop": True}), "trio": "trio"}


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return LOOPS[request.param]


@pytest.fixture
def bus():
    return asyncmon.Bus()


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
