/* What each name looked like when it was last received, so that the next request can bring a
 * buffer. An entry is only a guess: the sender compares, and corrects a wrong one. */
#pragma once

#include "daemon/rendezvous/core.h"

/* The user is part of it, so that nobody learns the shape of a tensor that it may not read. */
uint64_t cache_key(const struct rendezvous *rv, const char *user, const struct tensor_key *key);

/* Copies the entry out. `has_details`: the tensor came with a checksum or user data. */
bool cache_find(struct rv_peer *peer, uint64_t key, struct tensor_meta *meta, bool *has_details);

void cache_store(struct rv_peer *peer, uint64_t key, const struct tensor_meta *meta,
                 bool has_details);

/* Evicts towards that size, but no more than `most` entries. */
void cache_trim(struct rendezvous *rv, size_t entries, size_t most);
