from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"

# The planted call blocks until both reports are out, however slow the machine is.
DRIVER = """
import queue, sys, types, anyio, asyncmon
sys.path.insert(0, sys.argv[1])
import actor_learner

awaited, release = {"hang", "block"}, queue.SimpleQueue()

def note(event):
    stack = event.data["stack"]
    if stack.endswith("never answers"):
        awaited.discard("hang")
    if "blocked" in event.name and "in save_checkpoint" in stack:
        awaited.discard("block")
    if not awaited:
        release.put(None)

asyncmon.register_event_handler(note, match=["asyncmon.stall", "asyncmon.loop.blocked"])
actor_learner.time = types.SimpleNamespace(sleep=release.get)
anyio.run(actor_learner.main)
"""


def test_the_actor_example_names_both_planted_faults_by_file_and_line(run_python):
    printed = run_python(DRIVER, EXAMPLE.parent).stdout
    lines = EXAMPLE.read_text().splitlines()
    hang, block = [number for number, line in enumerate(lines, 1) if "# planted" in line]
    assert f"asyncmon.stall: rollout at {EXAMPLE}:{hang} " in printed
    assert f"asyncmon.loop.blocked: the loop at {EXAMPLE}:{block} " in printed
