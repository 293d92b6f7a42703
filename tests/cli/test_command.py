import subprocess
import sys

import pytest

from asyncmon.cli import main


@pytest.mark.parametrize("missing", ["typer", "rich", "msgspec"])
def test_without_the_extra_one_line_names_it(missing, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(["--help"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert missing in line
    assert "asyncmon's 'cli' extra" in line


def test_without_arguments_it_lists_the_commands(cli):
    done = cli()
    assert done.code == 0
    assert all(name in done.out for name in ("report", "bench", "compare", "Run a program"))


def test_help_and_reports_do_not_import_torch(cli, write, window, run_python):
    write([window("loss", [1, 2], 0)])
    run_python(
        """
        import sys
        from asyncmon.cli import main

        for args in (["--help"], ["bench", "--help"], ["compare", "-h"], ["report", "run.jsonl"]):
            assert main(args) == 0
        assert "torch" not in sys.modules and "plotly" not in sys.modules
        """
    )


def test_python_m_runs_it_on_a_pipe_and_in_any_encoding(cli, write, window, monkeypatch):
    log = write([window("损失", [step], step) for step in range(3)])
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "asyncmon", "report", "/dev/stdin"]
    done = subprocess.run(command, input=log.read_bytes(), capture_output=True, check=True)
    assert rb"\u635f\u5931" in done.stdout
    assert b"_=#" in done.stdout
