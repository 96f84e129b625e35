/* Checksums of tensor content: XXH3, 64 bits, seed 0. Loop thread only. */
#pragma once

#include "daemon/context.h"
#include "daemon/rendezvous/rendezvous.h"

/* Computes a small one at once, and a large one on a worker. */
enum digest_start checksum_start(struct context *context, struct digest *digest);
