#!/bin/bash
# Moves a NumPy array between two daemons on this host, and then shows a failure. Run by `make demo`.
set -euo pipefail

build=$(realpath "${BUILD:-$(dirname "$0")/../build}")
python=${PYTHON:-python3}
# Not under TMPDIR, which may be too long for a socket's path.
work=$(mktemp -d /tmp/tensord-demo.XXXXXX)
daemons=()

clean_up() {
    if ((${#daemons[@]})); then
        kill "${daemons[@]}" 2>/dev/null || true
        wait
    fi
    rm -rf "$work"
}
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

die() {
    echo "demo: $1" >&2
    tail -n 20 "$work"/*.log >&2
    exit 1
}

# on DAEMON ARGUMENT...: runs tensorctl there.
on() {
    "$build/tensorctl" --socket "$work/$1.sock" "${@:2}"
}

show() {
    echo "$1\$ tensorctl ${*:2}"
}

field() {
    "$python" -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1"
}

# The daemons make their shared key in the home folder, which is ours for the demo.
start() {
    HOME=$work XDG_CONFIG_HOME='' "$build/tensord" --set daemon.socket="$work/$1.sock" \
        --set daemon.listen=127.0.0.1:0 2>"$work/$1.log" &
    daemons+=($!)
    for _ in $(seq 600); do
        on "$1" status >/dev/null 2>&1 && return
        kill -0 $! 2>/dev/null || break
        sleep 0.05
    done
    die "daemon $1 did not start"
}

cd "$work"
start one
start two
peer=$(on one status --json | field address)
echo "Two daemons run with no configuration; the first is at $peer."

echo
echo "== A transfer"
"$python" -c 'import numpy
numpy.save("sent.npy", numpy.random.default_rng(1).random((4096, 4096), dtype=numpy.float32))'
show one put weights sent.npy --step 7
on one put weights sent.npy --step 7
show two ping "$peer"
on two ping "$peer"
show two get "$peer" weights --step 7 -o received.npy
on two get "$peer" weights --step 7 -o received.npy --json >get.json
"$python" - "$(on two ping "$peer" --json | field transport)" <<'PYTHON' || die "the arrays differ"
import json, sys, numpy
sent, received = numpy.load("sent.npy"), numpy.load("received.npy")
if sent.dtype != received.dtype or not numpy.array_equal(sent, received):
    sys.exit(1)
with open("get.json") as summary:
    seconds = json.load(summary)["seconds"]
size = received.nbytes / 2**20
print(f"The arrays are identical: {received.dtype}{list(received.shape)}, {size:.0f} MiB.")
print(f"Transport: {sys.argv[1]}. Throughput: {size / seconds:.0f} MiB/s, into fresh memory.")
PYTHON

echo
echo "== A failure, with the call stacks of both sides"
show one fail attention --step 812 --code RESOURCE_EXHAUSTED --message "'out of memory'"
on one fail attention --step 812 --code RESOURCE_EXHAUSTED --message 'out of memory'
show two get "$peer" attention --step 812 -o attention.npy
if on two get "$peer" attention --step 812 -o attention.npy 2>report.txt; then
    die "the failed tensor was received"
fi
cat report.txt
grep -q 'requested on' report.txt || die "the report lacks the reader's stack"
grep -q 'failed on' report.txt || die "the report lacks the producer's stack"
