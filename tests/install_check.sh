#!/usr/bin/env bash
# Installs the package in each of the ways that users do, and runs the example elsewhere.
set -euo pipefail
python=${1:-python3}
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$checkout/examples/digits.py" "$work"
cd "$work"
for source in "file://$(ls "$checkout"/dist/*.whl)" "file://$(ls "$checkout"/dist/*.tar.gz)" \
    "git+file://localhost$checkout"; do
    rm -rf venv checkpoints
    "$python" -m venv venv
    venv/bin/python -m pip install -q "gluon-estimator[cpu] @ $source" scikit-learn
    venv/bin/python -m pip install -q --no-deps mxnet==1.9.1  # for Python 3.13 and later
    echo "$source: $(venv/bin/python digits.py | tail -n 1)" | grep -E 'images: 0\.9[5-9]'
done
