/* A broadcast reader's offers to the next one in the chain.
 *
 * Reader R publishes tensord/relay/BOOT.PUBLICATION/R/joined, which is dead, and then each piece
 * under its offset in that folder. The names come from the source's publication, so no earlier
 * broadcast can leave a stale piece. A promise on the folder tells the next reader if R fails. */
#pragma once

#include "client/lib/flow/flow.h"
#include "common/byte_queue.h"

#define RELAY_JOINED "joined"

/* All zeros offers nothing. */
struct relay {
    tensord_op *promise;      /* NULL: it has not begun, or has stopped */
    struct byte_queue offers; /* operations, oldest first */
    const struct op_key *source;
    size_t rank;
    int64_t ttl;
};

struct relay_name {
    char text[96];
};

/* The key of `item` in reader `rank`'s folder. It points into `source` and `name`. */
struct op_key relay_key(const struct op_key *source, size_t rank, const char *item,
                        struct relay_name *name);

void relay_begin(tensord_op *op, struct relay *relay);

/* Offers the piece in `block`, without a copy, unless the relay has stopped. */
void relay_offer(tensord_op *op, struct relay *relay, uint64_t start, const tensord_block *block);

/* Forgets the offers that were taken, and stops if one was not. */
void relay_review(tensord_op *op, struct relay *relay);

/* Withdraws its offers, which sends the next reader to the source. */
void relay_stop(tensord_op *op, struct relay *relay, const char *why);

/* Makes no more offers, but leaves those that it has made. `error` is NULL if they are all there.
 */
void relay_end(struct relay *relay, const tensord_error *error);

/* Withdraws what reader `rank` has offered of one source. */
tensord_op *relay_clear(tensord_op *op, const struct op_key *source, size_t rank);

/* Frees memory by withdrawing every offer of this user in the namespace, older broadcasts' too. */
tensord_op *relay_clear_all(tensord_op *op, const struct op_key *source);
