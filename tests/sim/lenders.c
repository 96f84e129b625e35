/* Clients that lend GPU memory. They answer each Fetch late and in any order, and sometimes
 * wrongly. A supply is scribbled over at its Done, so a daemon that reads it for longer sends wrong
 * bytes. */
#include "tests/sim/sim.h"

#include <inttypes.h>

void lender_on_fetch(struct caller *caller, uint64_t tag, uint64_t ticket,
                     const struct range_list *selection)
{
    struct tensor *tensor = &world.tensors[tag - 1];
    struct host *host = tensor->host;
    REQUIRE(tensor->is_on_gpu && !tensor->is_released, "only a loan on a GPU is fetched");
    REQUIRE(!selection || !tensor->is_busy, "a busy GPU is left alone");
    REQUIRE(host->fetch_count < WORK_MAX, "the simulation has room");
    struct fetch *fetch = &host->fetches[host->fetch_count++];
    *fetch = (struct fetch){.tensor = tensor, .lender = caller->number, .ticket = ticket};
    struct range_walk walk = {.layout = selection};
    for (; selection && fetch->size < selection->bytes; fetch->size++)
        fetch->bytes[fetch->size] = tensor->content[range_walk_at(&walk, fetch->size, 1).offset];
}

static void supply(struct host *host, struct caller *lender, const struct fetch *fetch)
{
    size_t at = 0;
    while (host->supplies[at].is_lent)
        REQUIRE(++at < WORK_MAX, "the simulation has room");
    struct supply *lent = &host->supplies[at];
    lent->is_lent = true;
    memcpy(lent->bytes, fetch->bytes, fetch->size);
    world.supplies++;
    trace("%s supplies %zu bytes of tensor %d", host->name, fetch->size, fetch->tensor->serial);
    struct call call = {.site.caller = lender, .tag = SUPPLY_TAGS + at};
    if (one_in(30)) {
        rendezvous_supply(host->rv, &call, fetch->ticket, NULL,
                          &(struct error){STATUS_INTERNAL, "the GPU has failed"});
        return;
    }
    fetch->tensor->is_busy = false;
    size_t size = one_in(50) ? below(TENSOR_BYTES) : fetch->size;
    rendezvous_supply(host->rv, &call, fetch->ticket, whole(lent->bytes, size), NULL);
}

bool lender_answer(struct host *host)
{
    if (host->fetch_count == 0)
        return false;
    size_t chosen = below(host->fetch_count);
    struct fetch fetch = host->fetches[chosen];
    if (!one_in(20))
        host->fetches[chosen] = host->fetches[--host->fetch_count];
    struct caller *lender = &host->callers[fetch.tensor->user]->caller;
    if (lender->number == fetch.lender)
        supply(host, lender, &fetch);
    return true;
}

void lender_on_done(struct host *host, uint64_t tag, const struct outcome *outcome)
{
    struct supply *lent = &host->supplies[tag - SUPPLY_TAGS];
    REQUIRE(lent->is_lent && !outcome->failure, "a supply ends once, and well");
    REQUIRE(!is_being_read(host, lent->bytes), "a supply that has ended is not read");
    *lent = (struct supply){0};
}

void lenders_check_idle(const struct host *host)
{
    for (size_t at = 0; at < WORK_MAX; at++)
        REQUIRE(!host->supplies[at].is_lent, "every supply ends");
}
