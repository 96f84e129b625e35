#!/bin/bash
# Runs on both guests of the lab: prefill on the first, decode on the second.
set -euo pipefail

package=$1
export PYTHONPATH=${package%/*} TENSORD_SOCKET=/tmp/tensord.sock OMP_NUM_THREADS=1

[ "$NODE" = 2 ] || "$package/bin/tensorctl" keygen "$SHARED/key"
barrier key
"$package/bin/tensord" --config /dev/null --set "daemon.socket=$TENSORD_SOCKET" \
    --set "daemon.listen=192.0.2.$NODE:7470" --set daemon.transport=rdma \
    --set "daemon.key_file=$SHARED/key" --set timeouts.peer=120s --set timeouts.grace=60s &
daemon=$!
until "$package/bin/tensorctl" status >/dev/null 2>&1; do
    kill -0 "$daemon"
    sleep 1
done
barrier started

role=(prefill)
[ "$NODE" = 1 ] || role=(decode 192.0.2.1:7470)
python3 kv_handoff.py "${role[@]}" --timeout 600
echo "status: $("$package/bin/tensorctl" status --json | tr -d '\n')"
barrier finished
kill "$daemon"
wait "$daemon"
