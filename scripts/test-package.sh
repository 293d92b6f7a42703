#!/usr/bin/env bash
# Usage: test-package.sh PYTHON, a Python that has `build`. Tests the last commit as users get it.
set -euo pipefail
repository=$PWD
python=$(realpath --no-symlinks "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" source
"$python" -m build --outdir dist source # the wheel is built from the sdist
cp source/examples/order_service.py .

for origin in "$(echo "$scratch"/dist/*.whl)" "git+file://localhost$repository"; do
  rm -rf env
  "$python" -m venv env
  env/bin/pip install --quiet "$origin"
  env/bin/python order_service.py | grep order.paid
  if env/bin/asyncmon --help 2>message; then exit 1; fi
  grep "'cli' extra" message
  env/bin/asyncmon run order_service.py 2>message >/dev/null # it needs no extra
  grep "^order_service: ok" message

  address=$origin
  [[ $origin == git+* ]] || address=file://$origin
  env/bin/pip install --quiet -c source/requirements/dev.txt "asyncmon[torch,cli] @ $address"
  echo "import torch; model = torch.nn.Linear(8, 2)" >tiny.py
  env/bin/asyncmon bench tiny.py:model --input 4x8
  env/bin/asyncmon run source/examples/plain_loop.py 2>message
  grep "train/data takes" message
done
