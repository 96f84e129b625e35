/* Serving a loan that is in GPU memory, which the daemon cannot read. It asks the lender for copies
 * of slices (Fetch), and writes or hashes each from the shared memory that the lender names
 * (Supply). A serve has a staging for the time of one write or checksum, or of a wait for a busy
 * GPU. */
#pragma once

#include "daemon/rendezvous/serve.h"

TAILQ_HEAD(slice_list, slice);
TAILQ_HEAD(staging_queue, staging);

/* A publication's part. */
struct gpu_loan {
    uint64_t bytes; /* with the annex */
    bool is_busy;
    struct slice *probe;          /* the Fetch that asks whether it still is, or NULL */
    struct staging_queue waiting; /* for that answer */
    struct slice_list unwanted;   /* unanswered, with no staging; the probe is one */
};

/* NULL without memory. */
struct gpu_loan *gpu_loan_new(uint64_t bytes, bool is_busy);
/* Once it has no holders. Accepts NULL. */
void gpu_loan_free(struct gpu_loan *loan);

static inline uint64_t publication_bytes(const struct publication *publication)
{
    return publication->gpu ? publication->gpu->bytes : publication->ranges->bytes;
}

/* Has the serve advanced once its GPU is no longer busy. */
bool staging_await_gpu(struct serve *serve, struct error *error);

/* Starts the serve's `outbound`, or its checksum, which the caller notes in `work`. */
bool staging_start(struct serve *serve, enum serve_work work, struct error *error);

/* Asks for no more. Unless a channel or a worker still reads a slice, the serve is idle on return.
 * The slices on a link that is lost are forgotten. */
void staging_stop(struct serve *serve, bool is_link_lost);

/* Whether the serve can do nothing until the lender answers. */
bool staging_awaits_lender(const struct serve *serve);

void staging_on_written(struct outbound *outbound, const struct error *error);
