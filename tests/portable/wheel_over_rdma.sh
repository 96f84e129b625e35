#!/bin/bash
# Runs on both guests of the lab. The first has Debian's libibverbs, and the second an old one.
set -euo pipefail

installed=$1 old_rdma_core=$2
export PATH=$installed/bin:$PATH TENSORD_SOCKET=/tmp/tensord.sock
old_library=()
[ "$NODE" = 1 ] || old_library=("LD_LIBRARY_PATH=$old_rdma_core/lib")
programs=$installed/lib/python3.10/site-packages/tensord/bin

[ "$NODE" = 2 ] || "$programs/tensorctl" keygen "$SHARED/key"
barrier key
env "${old_library[@]}" "$programs/tensord" --config /dev/null --set daemon.transport=rdma \
    --set "daemon.listen=192.0.2.$NODE:7470" --set "daemon.key_file=$SHARED/key" \
    --set timeouts.peer=120s --set timeouts.grace=60s &
daemon=$!
until "$programs/tensorctl" status >/dev/null 2>&1; do
    kill -0 "$daemon"
    sleep 0.5
done
barrier started

python - <<'PROGRAM'
import os, numpy as np, tensord
node, other = int(os.environ["NODE"]), int(os.environ["OTHER"])
with tensord.connect() as client:
    client.publish("x", np.arange(1 << 20, dtype="i4") * node)
    got = client.receive(f"192.0.2.{other}:7470", "x", timeout=600)
    assert (got == np.arange(1 << 20) * other).all()
PROGRAM
barrier received
echo "status: $("$programs/tensorctl" status --json | tr -d '\n')"
echo "library: $(grep -m 1 -o '/.*/libibverbs.so.*' "/proc/$daemon/maps")"
barrier finished
kill "$daemon"
wait "$daemon"
