#!/usr/bin/env bash
# Installs the package beside each supported MXNet, Python and numpy, and tests it there.
# Each python3.N must be on the PATH, or installed by pyenv; conda-forge has them all.
# ROWS=regex picks rows.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
checkout=$PWD
failed=0
package_for() {
    ls "$checkout"/dist/*-cp"${1/./}"-*.whl 2>/dev/null || ls "$checkout"/dist/*.tar.gz
}
while read -r version mxnet numpy; do
    [[ "$version $mxnet $numpy" =~ ${ROWS:-.} ]] || continue
    venv=$checkout/.venv-matrix-$version-$mxnet-$numpy
    # Other releases of MXNet are no oracle for 1.9.1's estimator, so they get the portable tests.
    tests=(test_portable.py)
    [ "$mxnet" = 1.9.1 ] && tests+=(test_repairs.py test_differential.py metrics/test_corrections.py metrics/test_engine.py)
    # MXNet asks for numpy 1, so beside numpy 2 it goes in without its requirements.
    resolved=("numpy==$numpy")
    [[ $numpy = 1.* ]] && resolved+=("mxnet==$mxnet")
    if [ ! -d "$venv" ]; then
        PYENV_VERSION=$(pyenv latest "$version" 2>/dev/null) "python$version" -m venv "$venv"
    fi
    "$venv/bin/python" -m pip uninstall -q -y gluon-estimator 2>/dev/null
    # From a folder of its own, so that the installed package is the one that is tested.
    if "$venv/bin/python" -m pip install -q "${resolved[@]}" pytest pytest-timeout \
            hypothesis "$(package_for "$version")" >"$venv/log" 2>&1 &&
        "$venv/bin/python" -m pip install -q --no-deps "mxnet==$mxnet" >>"$venv/log" 2>&1 &&
        (cd "$venv" && bin/python -m pytest -q "${tests[@]/#/$checkout/tests/}" >>log 2>&1); then
        result=$(tail -n 1 "$venv/log")
    else
        result="FAILED: see $venv/log"
        failed=1
    fi
    echo "| $version | $mxnet | $numpy | $result |"
done <<'ROWS'
3.9 1.9.1 1.23.5
3.10 1.9.1 1.26.4
3.11 1.9.1 1.26.4
3.12 1.9.1 1.26.4
3.13 1.9.1 2.1.3
3.14 1.9.1 2.5.5
3.9 1.6.0 1.23.5
3.10 1.7.0.post2 1.23.5
3.11 1.8.0.post0 1.26.4
3.11 2.0.0b1 1.23.5
ROWS
exit $failed
