#!/bin/bash
# Runs tensord's GPU suite and benchmark on this host. With --test-driver it needs no GPU.
set -u
cd "$(dirname "$0")" || exit
kit=$PWD
python=${PYTHON:-python3}
programs=$kit/python/tensord/bin
export TENSORD_PROGRAM=$programs/tensord PYTHONPATH=$kit/python${PYTHONPATH:+:$PYTHONPATH}
wanted='gpu and not test_driver' has_torch='assert torch.cuda.is_available()' sizes=()
case ${1:-} in
'') ;;
--test-driver)
    export LD_LIBRARY_PATH=$kit/test-driver
    wanted=gpu has_torch=pass sizes=(64 5000)
    ;;
*)
    echo "usage: $0 [--test-driver]" >&2
    exit 2
    ;;
esac

summary='' failures=0
note() {
    summary=$(printf '%s\n%-28s %s' "$summary" "$1" "$2")
}

step() {
    echo "=== $1"
    if "${@:2}"; then
        note "$1" ok
    else
        note "$1" FAILED
        failures=$((failures + 1))
    fi
}

# shellcheck disable=SC2317 # step calls it
python_tests() {
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest -q -p no:cacheprovider -m "$wanted" "$1"
}

all() {
    "$programs/tensorctl" --version
    uname -srm
    nvidia-smi 2>/dev/null && nvidia-smi topo -m
    step benchmark ./bench.sh "$programs" bin/bench "${sizes[@]}"
    for program in bin/test_*; do
        step "${program#bin/test_library_}" "$program"
    done
    if ! "$python" -c 'import numpy, tensord'; then
        note Python 'not run: it needs Python 3.10 or later, with NumPy'
    else
        step Python python_tests tests/python/test_gpu.py
        if "$python" -c "import torch; $has_torch" 2>/dev/null; then
            step PyTorch python_tests tests/python/test_gpu_frameworks.py
        else
            note PyTorch 'not run: this Python has none that sees a GPU'
        fi
    fi
    echo "$summary"
    [ $failures = 0 ]
}

all 2>&1 | tee report.txt
exit "${PIPESTATUS[0]}"
