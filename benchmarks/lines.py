"""Whether a tool names the line of a planted trouble, in programs that know nothing of it.

    python benchmarks/lines.py [--peers FOLDER] [NAME...]

`programs/planted` has one trouble in each file, at the line that is marked with the code of its
finding or bottleneck. `programs/healthy` must have no finding. FOLDER holds the commands py-spy and
pyinstrument, and a python with yappi and with the programs' own packages.

A peer names the line if that is the program's line with the most time in its output. yappi and
pyinstrument count functions, so for them the function that holds the line is enough.
"""

import argparse
import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from asyncmon import runs

PROGRAMS = Path(__file__).absolute().with_name("programs")
YAPPI = """
import json, runpy, sys, yappi
yappi.set_clock_type("wall")
yappi.start()
runpy.run_path(sys.argv[1], run_name="__main__")
yappi.stop()
own = [stat for stat in yappi.get_func_stats() if stat.module == sys.argv[1]]
def alone(stat):
    return stat.ttot - sum(child.ttot for child in stat.children if child.module == sys.argv[1])
with open("out", "w") as file:
    json.dump([(stat.lineno, alone(stat)) for stat in own], file)
"""


def planted_in(program: Path) -> tuple[int, str]:
    """The line, and the code."""
    for number, text in enumerate(program.read_text().splitlines(), 1):
        if mark := re.search(r"# planted: (\w+)", text):
            return number, mark[1]
    raise ValueError(f"{program} has no planted line")


def function_at(program: Path, line: int) -> int:
    """The first line of the function that holds a line, or 0."""
    nodes = ast.walk(ast.parse(program.read_text()))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    holding = [node.lineno for node in functions if node.lineno <= line <= (node.end_lineno or 0)]
    return max(holding, default=0)


def run_in(folder: str, *command: object) -> None:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OPENBLAS_NUM_THREADS": "1"}
    words = list(map(str, command))
    subprocess.run(words, cwd=folder, env=environment, capture_output=True, timeout=300)


def tracked(program: Path) -> runs.Run:
    with tempfile.TemporaryDirectory() as folder:
        run_in(folder, sys.executable, "-m", "asyncmon", "run", "--quiet", "--dir", "run", program)
        return runs.load(Path(folder, "run"))


def by_py_spy(tools: Path, program: Path, folder: str) -> Counter[int]:
    options = ["--subprocesses", "--idle", "--nonblocking", "--format", "raw", "--output", "out"]
    run_in(folder, tools / "py-spy", "record", *options, "--", sys.executable, program)
    lines: Counter[int] = Counter()
    for stack in Path(folder, "out").read_text().splitlines():
        own = re.findall(rf"\({program.name}:(\d+)\)", stack)
        if own and "importlib" not in stack:
            lines[int(own[-1])] += int(stack.split()[-1])
    return lines


def by_pyinstrument(tools: Path, program: Path, folder: str) -> Counter[int]:
    run_in(folder, tools / "pyinstrument", "--renderer", "json", "--outfile", "out", program)
    functions: Counter[int] = Counter()
    frames = [(json.loads(Path(folder, "out").read_text())["root_frame"], 0)]
    while frames:
        frame, function = frames.pop()
        if (frame["file_path"] or "").endswith(program.name):
            function = function_at(program, frame["line_no"])
        elif frame["function"] == "<module>" and "runpy" not in frame["file_path"]:
            continue  # an import
        functions[function] += frame["time"] - sum(child["time"] for child in frame["children"])
        frames += [(child, function) for child in frame["children"]]
    return functions


def by_yappi(tools: Path, program: Path, folder: str) -> Counter[int]:
    run_in(folder, tools / "python", "-c", YAPPI, program)
    functions: Counter[int] = Counter()
    for line, seconds in json.loads(Path(folder, "out").read_text()):
        functions[function_at(program, line)] += seconds
    return functions


def peers_on(tools: Path, program: Path) -> list[str]:
    line, _ = planted_in(program)
    function = function_at(program, line)
    verdicts = []
    for measure, wanted, word in (
        (by_py_spy, line, "line"),
        (by_pyinstrument, function, "function"),
        (by_yappi, function, "function"),
    ):
        with tempfile.TemporaryDirectory() as folder:
            try:
                largest = measure(tools, program, folder).most_common(1)
            except (OSError, ValueError):
                verdicts.append("failed")
                continue
        is_named = bool(largest) and largest[0][0] == wanted
        verdicts.append((word if wanted else "script") if is_named else "no")
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    misses = 0
    for program in sorted(PROGRAMS.glob("*/*.py"), reverse=True):
        if options.names and program.stem not in options.names:
            continue
        run = tracked(program)
        said = [finding for finding in (run.bottleneck, *run.findings) if finding]
        cells = [", ".join(finding.code for finding in said)]
        if program.parent.name == "healthy":
            is_right = run.status == "ok" and not run.findings
        else:
            wanted = (str(program), *planted_in(program))
            is_right = wanted in [(finding.file, finding.line, finding.code) for finding in said]
            if options.peers:
                cells += peers_on(options.peers, program)
        misses += not is_right
        print(f"{program.stem:22} {'right' if is_right else 'MISSED':7}", *cells, sep=" | ")
        if options.verbose or not is_right:
            print(*(f"    {finding}" for finding in said), sep="\n", flush=True)
    return min(misses, 1)


if __name__ == "__main__":
    sys.exit(main())
