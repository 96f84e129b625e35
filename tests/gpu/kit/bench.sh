#!/bin/bash
# bench.sh PROGRAMS BENCH [MIB [BLOCKS]]: the GPU benchmark, between two daemons of its own.
# PROGRAMS is the folder with tensord and tensorctl.
set -eu
programs=$1 bench=$2
shift 2
folder=$(mktemp -d)
daemons=()
trap 'kill "${daemons[@]}"; wait; rm -rf "$folder"' EXIT

"$programs/tensorctl" keygen "$folder/key" >/dev/null
for n in 1 2; do
    "$programs/tensord" --config /dev/null --set "daemon.socket=$folder/$n" \
        --set "daemon.key_file=$folder/key" --set daemon.listen=127.0.0.1:0 \
        --set daemon.transport=tcp --set tcp.encrypt=no 2>"$folder/log$n" &
    daemons+=($!)
    until "$programs/tensorctl" --socket "$folder/$n" status >/dev/null 2>&1; do
        kill -0 $! 2>/dev/null || { cat "$folder/log$n"; exit 1; }
        sleep 0.1
    done
done
"$bench" "$folder/1" "$folder/2" "$@"
