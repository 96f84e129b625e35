#include "daemon/transport/large_writes.h"

#include <stdlib.h>

struct large_write {
    struct outbound *outbound;
    unsigned chunks; /* posted and not yet retired */
    struct large_write_list *list;
    TAILQ_ENTRY(large_write) link;
};

static void move(struct large_write *write, struct large_write_list *list)
{
    TAILQ_REMOVE(write->list, write, link);
    TAILQ_INSERT_TAIL(list, write, link);
    write->list = list;
}

void large_writes_init(struct large_writes *writes)
{
    TAILQ_INIT(&writes->posting);
    TAILQ_INIT(&writes->draining);
    TAILQ_INIT(&writes->ended);
}

void large_writes_release(struct large_writes *writes)
{
    TAILQ_CONCAT(&writes->ended, &writes->posting, link);
    TAILQ_CONCAT(&writes->ended, &writes->draining, link);
    struct large_write *write;
    struct large_write *next;
    TAILQ_FOREACH_SAFE (write, &writes->ended, link, next)
        free(write);
    TAILQ_INIT(&writes->ended);
}

bool large_writes_add(struct large_writes *writes, struct outbound *outbound, struct error *error)
{
    struct large_write *write = malloc(sizeof(*write));
    if (!write)
        return error_no_memory(error);
    *write = (struct large_write){.outbound = outbound, .list = &writes->posting};
    TAILQ_INSERT_TAIL(write->list, write, link);
    outbound->transport_data = write;
    return true;
}

struct outbound *large_writes_next(const struct large_writes *writes)
{
    return TAILQ_EMPTY(&writes->posting) ? NULL : TAILQ_FIRST(&writes->posting)->outbound;
}

void large_writes_post(struct large_writes *writes, struct outbound *outbound, uint64_t size)
{
    struct large_write *write = outbound->transport_data;
    write->chunks++;
    outbound->posted += size;
    move(write, outbound->posted < outbound->bytes ? &writes->posting : &writes->draining);
}

void large_writes_retire(struct large_writes *writes, struct outbound *outbound)
{
    struct large_write *write = outbound->transport_data;
    if (--write->chunks == 0 && write->list == &writes->draining)
        move(write, &writes->ended);
}

void large_writes_stop(struct large_writes *writes, struct outbound *outbound)
{
    struct large_write *write = outbound->transport_data;
    if (write && write->list == &writes->posting)
        move(write, write->chunks ? &writes->draining : &writes->ended);
}

struct outbound *large_writes_pop_ended(struct large_writes *writes)
{
    struct large_write *write = TAILQ_FIRST(&writes->ended);
    if (!write)
        return NULL;
    struct outbound *outbound = write->outbound;
    outbound->transport_data = NULL;
    TAILQ_REMOVE(&writes->ended, write, link);
    free(write);
    return outbound;
}
