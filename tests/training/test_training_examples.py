import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"


def test_the_actor_example_names_both_planted_faults_by_file_and_line():
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    lines = EXAMPLE.read_text().splitlines()
    hang, block = [number for number, line in enumerate(lines, 1) if "# planted" in line]
    assert f"asyncmon.stall: rollout at {EXAMPLE}:{hang} " in printed
    assert f"asyncmon.loop.blocked: the loop at {EXAMPLE}:{block} " in printed
