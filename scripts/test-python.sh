#!/usr/bin/env bash
# Usage: test-python.sh FOLDER CONDA_PACKAGE. Runs the tests that need no extra on that Python.
set -euo pipefail
folder=$PWD/$1
[ -x "$folder/bin/python" ] || micromamba create --quiet -y -p "$folder" -c conda-forge "$2" pip
"$folder/bin/python" -m pip install --quiet -e . -r requirements/runner.txt
"$folder/bin/python" -VV
"$folder/bin/python" -m pytest -n 2 --dist worksteal -q
