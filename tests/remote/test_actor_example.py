from pathlib import Path

from asyncmon import runs

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"


def test_the_actor_example_shows_its_queue_tokens_a_second_and_memory(run_python, tmp_path):
    source = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    printed = run_python(source, EXAMPLE, "run").stdout
    rows = {line.split()[0]: line for line in printed.splitlines() if line}
    assert rows["tokens"].endswith("/s")
    assert "MiB" in rows["process/memory"]
    run = runs.load(tmp_path / "run")
    assert (run.status, run.summary("reward").count) == ("ok", 120)
    assert "queue" in rows
    assert 0 <= run.summary("queue").max <= 4
