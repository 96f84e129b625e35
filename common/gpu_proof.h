/* The pattern that goes through a GPU and an adapter before they first carry a tensor together.
 *
 * The client fills slot 0 of a dma-buf with pattern 0, and clears the rest. Adapter N, from 1,
 * sends slot 0 to the daemon's own memory, where it is checked, and writes pattern N to slot N. The
 * client then checks those slots through the GPU's driver. */
#pragma once

#include "common/util.h"

#define GPU_PROOF_BYTES (2 * MIB)
#define GPU_PROOF_SLOT_BYTES (64 * KIB)
#define GPU_PROOF_SLOTS (GPU_PROOF_BYTES / GPU_PROOF_SLOT_BYTES)
#define GPU_PROOF_SLOT_WORDS (GPU_PROOF_SLOT_BYTES / sizeof(uint64_t))

/* No two words of a proof are equal, so bytes that land in the wrong place are noticed. */
static inline uint64_t gpu_proof_word(uint64_t seed, uint64_t slot, uint64_t word)
{
    return seed + (slot * GPU_PROOF_SLOT_WORDS + word) * UINT64_C(0x9e3779b97f4a7c15);
}
