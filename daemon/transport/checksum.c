#include "daemon/transport/checksum.h"

#include "daemon/transport/memory.h"

#include <stdlib.h>
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#define INLINE_BYTES (64 * KIB)

struct checksum_job {
    struct job job;
    struct digest *digest;
};

static void compute(struct digest *digest)
{
    XXH3_state_t state;
    XXH3_64bits_reset(&state);
    for (uint64_t done = 0; done < digest->bytes;) {
        struct piece piece = range_walk_at(&digest->source, done, digest->bytes - done);
        const struct memory *memory = piece.memory;
        XXH3_64bits_update(&state, memory->base + piece.offset, piece.length);
        done += piece.length;
    }
    digest->value = XXH3_64bits_digest(&state);
}

static void run(struct job *job)
{
    compute(CONTAINER_OF(job, struct checksum_job, job)->digest);
}

static void finish(struct job *job)
{
    struct checksum_job *checksum = CONTAINER_OF(job, struct checksum_job, job);
    struct digest *digest = checksum->digest;
    free(checksum);
    digest->finish(digest);
}

enum digest_start checksum_start(struct context *context, struct digest *digest)
{
    if (digest->bytes <= INLINE_BYTES) {
        compute(digest);
        return DIGEST_READY;
    }
    struct checksum_job *checksum = malloc(sizeof(*checksum));
    if (!checksum)
        return DIGEST_NO_MEMORY;
    *checksum = (struct checksum_job){{.run = run, .finish = finish}, digest};
    workers_submit(context->workers, QUEUE_COMPUTE, &checksum->job);
    return DIGEST_PENDING;
}
