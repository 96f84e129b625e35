/* Before a GPU and an adapter first carry a tensor, the pattern of common/gpu_proof.h goes through
 * them both ways. A machine can be set up so that such writes succeed and land elsewhere. */
#pragma once

#include "client/lib/op/client.h"

/* Whether the GPU has passed on this connection. The first call runs the proof, and so does one a
 * while after a failure. It needs the client's lock, and may let go of it. */
bool proof_holds(tensord_op *op, struct gpu *gpu, struct error *why_not);

/* Makes what adapters have written visible to the GPU. It needs no lock. */
bool proof_flush(const struct gpu *gpu, struct error *error);
