/* Proves that a GPU and its nearest adapters work together, as common/gpu_proof.h describes. */
#pragma once

#include "daemon/transport/memory.h"

struct rdma;

/* `slots` adapters have passed. If that is none, `error` says why, and otherwise it is NULL. */
typedef void proof_done(void *argument, uint64_t slots, const struct error *error);

/* Unless it fails, `done` follows on a later turn, and the memory's GPU then has the result. */
bool proof_start(struct rdma *rdma, struct memory *memory, uint64_t seed, proof_done *done,
                 void *argument, struct error *error);
