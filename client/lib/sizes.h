/* How large each name's tensor was last time, so that a receive can offer a buffer before it is
 * asked for one. It is bounded, and only ever a guess. All of these need the client's lock. */
#pragma once

#include "client/lib/op.h"

/* What the other two know a peer, a namespace and a name by. */
uint64_t sizes_hash(const struct op_key *key);

/* 0 if it is not known. */
uint64_t sizes_recall(tensord_client *client, uint64_t hash);
void sizes_remember(tensord_client *client, uint64_t hash, uint64_t bytes);

void sizes_free(tensord_client *client);
