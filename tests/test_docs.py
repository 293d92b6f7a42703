"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [each for each in PAGES if code_of(each)], ids=name_of)
def test_a_pages_python_blocks_run_in_order(page, run_python, tmp_path):
    pytest.importorskip("torch")  # and with it the other extras, which the pages use freely
    code = code_of(page)
    assert "Traceback" not in run_python(code).stderr
    if "\ndef test_" in code or "\nasync def test_" in code:
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "script.py"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=90)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_lowest_versions_that_are_tried_are_the_declared_ones():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    tried = re.findall(
        r"^(\w+)==(\d+\.\d+)\.0$", (ROOT / "requirements/lowest.txt").read_text(), re.M
    )
    assert declared == [f"{name}>={version}" for name, version in tried]


def test_the_demo_learns_and_benchmarks(tmp_path):
    pytest.importorskip("sklearn")
    command = [sys.executable, ROOT / "examples/train_async.py", "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(re.search(r"train\.done.*accuracy=([\d.]+)", done.stdout)[1]) > 0.9
    assert done.stdout.count("Total number of iterations: 10000") == 2
    assert "input_bound" in done.stdout
