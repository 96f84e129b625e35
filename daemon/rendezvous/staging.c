#include "daemon/rendezvous/staging.h"

#include "common/features.h"
#include "common/gpu_slices.h"
#include "daemon/rendezvous/receive.h"

#include <inttypes.h>
#include <stdlib.h>

/* What one lender may be asked to hold in slices at once, in the pace's unit of 1 MiB. */
#define WINDOW_UNITS 64
/* A slice counts as a unit for each 64 KiB of its selection, and as a sixteenth of one at least.
 * That bounds the events that a lender has not read. */
#define SELECTION_PER_UNIT (64 * KIB)
#define SELECTION_MIN (4 * KIB)
#define SELECTION_MAX (256 * KIB)
/* A reader whose permits bring nothing asks this daemon for no more until it hears from it. */
#define SIGN_OF_LIFE_INTERVAL (100 * MILLISECOND)

/* One lender's slices for one peer. It gets only a part of the lender's window, so a peer that has
 * stalled holds up no other. It lasts while it has a slice or a staging. */
struct outlet {
    struct ordered_node node; /* by lender and by the peer's boot identity */
    struct caller *lender;
    uint64_t bytes;
    struct staging_queue turns; /* those with more to ask for */
    struct sweep sweep;
    struct timer timer;
};

struct staging {
    struct serve *serve;
    struct staging_queue *queue; /* that it waits in, or NULL */
    TAILQ_ENTRY(staging) link;
    struct slice_list slices; /* in the order of their bytes */
    uint64_t start;           /* in the serve's content */
    uint64_t bytes;
    uint64_t asked;
    uint64_t slice_size;
    bool is_stopped;
};

struct slice {
    enum {
        SLICE_ASKED,
        SLICE_SUPPLIED,
        SLICE_IN_USE, /* a channel or a worker reads it */
    } state;
    struct ordered_node by_ticket; /* while it is asked */
    struct publication *publication;
    struct staging *staging; /* or NULL */
    TAILQ_ENTRY(slice) link;
    struct outlet *outlet; /* NULL for a probe */
    uint64_t cost;
    uint64_t offset; /* in its staging */
    uint64_t bytes;

    uint64_t supply_tag;
    struct range_list *ranges;
    size_t charged;
    struct outbound outbound;
};

static struct caller *lender_of(const struct publication *publication)
{
    return publication->site.caller;
}

static struct rendezvous *rendezvous_of(const struct publication *publication)
{
    return lender_of(publication)->account->rv;
}

static struct slice_list *list_of(const struct slice *slice)
{
    return slice->staging ? &slice->staging->slices : &slice->publication->gpu->unwanted;
}

/* Sends the Fetch. NULL without memory. */
static struct slice *slice_ask(struct publication *publication, struct staging *staging,
                               const struct range_list *selection)
{
    struct rendezvous *rv = rendezvous_of(publication);
    struct slice *slice = calloc(1, sizeof(*slice));
    if (!slice)
        return NULL;
    slice->publication = publication;
    slice->staging = staging;
    slice->bytes = selection ? selection->bytes : 0;
    TAILQ_INSERT_TAIL(list_of(slice), slice, link);
    ordered_insert(&rv->fetches, &slice->by_ticket, 0, ++rv->last_ticket);
    rv->io->fetch(lender_of(publication), publication->tag, rv->last_ticket, selection);
    return slice;
}

static void end_supply(struct rendezvous *rv, struct caller *lender, uint64_t tag,
                       struct range_list *ranges)
{
    if (ranges)
        rv->io->free_ranges(ranges);
    rv->io->done(lender, tag, &(struct outcome){0});
}

static void slice_free(struct slice *slice)
{
    struct rendezvous *rv = rendezvous_of(slice->publication);
    struct caller *lender = lender_of(slice->publication);
    TAILQ_REMOVE(list_of(slice), slice, link);
    if (slice->state == SLICE_ASKED)
        ordered_remove(&rv->fetches, &slice->by_ticket);
    else
        end_supply(rv, lender, slice->supply_tag, slice->ranges);
    bookkeeping_refund(lender->account, &slice->charged);
    if (slice->outlet) {
        slice->outlet->bytes -= slice->cost;
        lender->slice_bytes -= slice->cost;
        sweep_queue(rv, &slice->outlet->sweep);
    }
    free(slice);
}

struct gpu_loan *gpu_loan_new(uint64_t bytes, bool is_busy)
{
    struct gpu_loan *loan = malloc(sizeof(*loan));
    if (!loan)
        return NULL;
    *loan = (struct gpu_loan){.bytes = bytes, .is_busy = is_busy};
    TAILQ_INIT(&loan->waiting);
    TAILQ_INIT(&loan->unwanted);
    return loan;
}

void gpu_loan_free(struct gpu_loan *loan)
{
    if (!loan)
        return;
    struct slice *slice;
    struct slice *next;
    TAILQ_FOREACH_SAFE (slice, &loan->unwanted, link, next)
        slice_free(slice);
    free(loan);
}

/* NULL only takes it out of its queue. */
static void move_to_queue(struct staging *staging, struct staging_queue *queue)
{
    if (staging->queue)
        TAILQ_REMOVE(staging->queue, staging, link);
    if ((staging->queue = queue))
        TAILQ_INSERT_TAIL(queue, staging, link);
}

static struct staging *staging_new(struct serve *serve, struct staging_queue *queue)
{
    struct staging *staging = serve->staging = calloc(1, sizeof(*staging));
    if (staging) {
        staging->serve = serve;
        TAILQ_INIT(&staging->slices);
        move_to_queue(staging, queue);
    }
    return staging;
}

/* Frees a staging that has no slice and wants none. */
static bool end_if_over(struct staging *staging)
{
    if (staging->queue || !TAILQ_EMPTY(&staging->slices))
        return false;
    struct serve *serve = staging->serve;
    free(serve->digest.carry);
    serve->digest.carry = NULL;
    serve->staging = NULL;
    serve->work = SERVE_IDLE;
    free(staging);
    return true;
}

void staging_stop(struct serve *serve, bool is_link_lost)
{
    struct staging *staging = serve->staging;
    bool is_writing = serve->work == SERVE_WRITING;
    struct slice *slice;
    struct slice *next;
    TAILQ_FOREACH_SAFE (slice, &staging->slices, link, next) {
        if (slice->state == SLICE_ASKED) {
            /* It still counts, or cancels would pile up work for a lender that is slow. */
            TAILQ_REMOVE(&staging->slices, slice, link);
            slice->staging = NULL;
            TAILQ_INSERT_TAIL(list_of(slice), slice, link);
        } else if (slice->state == SLICE_SUPPLIED || (is_writing && is_link_lost)) {
            slice_free(slice);
        } else if (is_writing && !staging->is_stopped) {
            serve->peer->io->stop_write(serve->peer->link, &slice->outbound);
        }
    }
    staging->is_stopped = true;
    move_to_queue(staging, NULL);
    if (!end_if_over(staging) && !is_writing)
        serve_abandon_digest(serve);
}

bool staging_awaits_lender(const struct serve *serve)
{
    if (!serve->staging)
        return false;
    const struct slice *slice;
    TAILQ_FOREACH (slice, &serve->staging->slices, link)
        if (slice->state == SLICE_IN_USE)
            return false;
    return true;
}

/* 0 if it has to wait. A peer may have three quarters of what the others leave, or one slice. */
static uint64_t next_slice_size(const struct outlet *outlet, const struct staging *staging)
{
    uint64_t others = outlet->lender->slice_bytes - outlet->bytes;
    uint64_t unit = staging->serve->rv->pace.gpu_unit;
    uint64_t share = (WINDOW_UNITS * unit - MIN(others, WINDOW_UNITS * unit)) / 4 * 3;
    uint64_t size = staging->slice_size;
    while (size > unit && 2 * size > share)
        size /= 2;
    size = MIN(size, staging->bytes - staging->asked);
    return !outlet->bytes || outlet->bytes + size <= share ? size : 0;
}

static bool ask_for_slice(struct outlet *outlet, struct staging *staging, uint64_t size,
                          struct error *error)
{
    struct serve *serve = staging->serve;
    struct range_list *selection;
    while ((selection = serve_select(serve, staging->start + staging->asked, size, error)) &&
           range_list_footprint(selection) > SELECTION_MAX) {
        free(selection);
        while (staging->slice_size >= size)
            staging->slice_size /= 2;
        size = staging->slice_size;
    }
    struct slice *slice = selection ? slice_ask(serve->publication, staging, selection) : NULL;
    if (slice) {
        slice->outlet = outlet;
        uint64_t footprint = MAX(range_list_footprint(selection), SELECTION_MIN);
        slice->cost = MAX(size, footprint * serve->rv->pace.gpu_unit / SELECTION_PER_UNIT);
        slice->offset = staging->asked;
        outlet->bytes += slice->cost;
        outlet->lender->slice_bytes += slice->cost;
        staging->asked += size;
        move_to_queue(staging, staging->asked < staging->bytes ? &outlet->turns : NULL);
    }
    free(selection);
    return slice || error_no_memory(error);
}

static bool give_one_turn(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    struct outlet *outlet = CONTAINER_OF(sweep, struct outlet, sweep);
    struct staging *staging = TAILQ_FIRST(&outlet->turns);
    if (!staging)
        return false;
    struct serve *serve = staging->serve;
    if (serve->epoch != serve->peer->epoch) {
        serve_catch_up(serve);
        return true;
    }
    struct error error;
    uint64_t size = next_slice_size(outlet, staging);
    if (size && !ask_for_slice(outlet, staging, size, &error))
        serve_fail_with(serve, &error);
    return size != 0;
}

static void free_if_idle(struct rendezvous *rv, struct sweep *sweep)
{
    struct outlet *outlet = CONTAINER_OF(sweep, struct outlet, sweep);
    if (outlet->bytes)
        return;
    timer_clear(rv, &outlet->timer);
    ordered_remove(&rv->outlets, &outlet->node);
    caller_unref(outlet->lender);
    free(outlet);
}

static void give_sign_of_life(struct rendezvous *rv, struct timer *timer)
{
    const struct outlet *outlet = CONTAINER_OF(timer, struct outlet, timer);
    struct rv_peer *peer;
    LIST_FOREACH (peer, &rv->peers, link_in_all) {
        if (peer->boot == outlet->node.minor && peer->moving && !peer_is_self(peer)) {
            settles_acknowledge(peer);
            timer_set(rv, timer, now(rv) + SIGN_OF_LIFE_INTERVAL, give_sign_of_life);
        }
    }
}

/* Its sweep is queued, and frees it if nothing has come of it. NULL without memory. */
static struct outlet *wake_outlet(const struct serve *serve)
{
    struct rendezvous *rv = serve->rv;
    struct caller *lender = lender_of(serve->publication);
    struct outlet *outlet = ORDERED_OWNER(
        ordered_find(&rv->outlets, (intptr_t)lender, serve->peer->boot), struct outlet, node);
    if (!outlet) {
        if (!(outlet = malloc(sizeof(*outlet))))
            return NULL;
        *outlet = (struct outlet){.lender = lender,
                                  .sweep = {.step = give_one_turn, .finish = free_if_idle}};
        TAILQ_INIT(&outlet->turns);
        lender->references++;
        ordered_insert(&rv->outlets, &outlet->node, (intptr_t)lender, serve->peer->boot);
    }
    if (!outlet->timer.fire)
        timer_set(rv, &outlet->timer, now(rv) + SIGN_OF_LIFE_INTERVAL, give_sign_of_life);
    sweep_queue(rv, &outlet->sweep);
    return outlet;
}

bool staging_start(struct serve *serve, enum serve_work work, struct error *error)
{
    struct outlet *outlet = wake_outlet(serve);
    struct staging *staging = outlet ? staging_new(serve, &outlet->turns) : NULL;
    if (!staging)
        return error_no_memory(error);
    staging->start = work == SERVE_WRITING ? serve->part_end - serve->outbound.bytes : 0;
    staging->bytes = work == SERVE_WRITING ? serve->outbound.bytes : serve_content_bytes(serve);
    staging->slice_size =
        gpu_slice_size(staging->bytes, serve->rv->pace.gpu_unit, GPU_FETCH_BYTES_MAX);
    return true;
}

static void send_slice(struct slice *slice)
{
    struct serve *serve = slice->staging->serve;
    slice->outbound = (struct outbound){
        .index = serve->outbound.index,
        .layout = slice->ranges,
        .bytes = slice->bytes,
        .offset = slice->offset,
        .target = serve->outbound.target,
        .is_slice = true,
    };
    struct error error;
    if (serve->peer->io->write(serve->peer->link, &slice->outbound, &error))
        slice->state = SLICE_IN_USE;
    else
        serve_fail_with(serve, &error);
}

void staging_on_written(struct outbound *outbound, const struct error *error)
{
    struct slice *slice = CONTAINER_OF(outbound, struct slice, outbound);
    struct staging *staging = slice->staging;
    struct serve *serve = staging->serve;
    serve->outbound.posted += outbound->posted;
    slice_free(slice);
    if (end_if_over(staging))
        serve_on_written(serve, error);
    else if (error && !staging->is_stopped)
        serve_fail_with(serve, error);
}

static void hash_next_slice(struct staging *staging);

static void on_slice_hashed(struct digest *digest)
{
    struct serve *serve = CONTAINER_OF(digest, struct serve, digest);
    struct staging *staging = serve->staging;
    serve_catch_up(serve);
    serve->rv->abandoned_digests -= digest->is_abandoned;
    slice_free(TAILQ_FIRST(&staging->slices));
    if (!end_if_over(staging)) {
        hash_next_slice(staging);
        return;
    }
    serve->has_digest = !digest->is_abandoned;
    serve_advance(serve);
}

static void hash_next_slice(struct staging *staging)
{
    struct serve *serve = staging->serve;
    struct slice *slice = TAILQ_FIRST(&staging->slices);
    if (!slice || slice->state != SLICE_SUPPLIED)
        return;
    serve->digest = (struct digest){
        .source.layout = slice->ranges,
        .bytes = slice->bytes,
        .is_piecemeal = true,
        .carry = serve->digest.carry,
        .finish = on_slice_hashed,
    };
    struct error error;
    if (serve->rv->io->digest(serve->rv->host, &serve->digest) == DIGEST_PENDING)
        slice->state = SLICE_IN_USE;
    else if (!error_no_memory(&error))
        serve_fail_with(serve, &error);
}

bool staging_await_gpu(struct serve *serve, struct error *error)
{
    struct gpu_loan *loan = serve->publication->gpu;
    if (!loan->probe)
        loan->probe = slice_ask(serve->publication, NULL, NULL);
    return (loan->probe && staging_new(serve, &loan->waiting)) || error_no_memory(error);
}

/* A sweep over the serves that waited for a probe. */
struct resumption {
    struct sweep sweep;
    struct publication *publication;
    struct cause *cause; /* NULL if the bytes are final */
};

static bool resume_one(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    const struct resumption *resumption = (struct resumption *)sweep;
    const struct staging *staging = TAILQ_FIRST(&resumption->publication->gpu->waiting);
    if (!staging)
        return false;
    struct serve *serve = staging->serve;
    staging_stop(serve, false);
    if (!serve_catch_up(serve))
        return true;
    if (resumption->cause)
        serve_fail(serve, resumption->cause);
    else
        serve_advance(serve);
    return true;
}

static void finish_resuming(struct rendezvous *rv, struct sweep *sweep)
{
    cause_unref(((struct resumption *)sweep)->cause);
    publication_unpin(rv, ((struct resumption *)sweep)->publication);
}

static void take_probe(struct rendezvous *rv, struct slice *probe, struct cause *cause)
{
    struct publication *publication = probe->publication;
    slice_free(probe);
    publication->gpu->probe = NULL;
    publication->gpu->is_busy = cause != NULL;
    publication->pins++;
    struct resumption resumption = {{.step = resume_one, .finish = finish_resuming},
                                    publication,
                                    cause ? cause_ref(cause) : NULL};
    sweep_run_copy(rv, &resumption.sweep, sizeof(resumption));
}

static bool check_supply(struct slice *slice, const struct error *failure, struct error *error)
{
    const struct range_list *ranges = slice->ranges;
    if (failure) {
        *error = *failure;
        return false;
    }
    if (ranges->is_on_gpu)
        return error_set(error, STATUS_INTERNAL, "it supplied GPU memory");
    if (ranges->bytes != slice->bytes)
        return error_set(error, STATUS_INTERNAL, "it supplied %" PRIu64 " bytes of %" PRIu64,
                         ranges->bytes, slice->bytes);
    return bookkeeping_charge(lender_of(slice->publication)->account, &slice->charged,
                              range_list_footprint(ranges), error);
}

static struct slice *find_asked(struct rendezvous *rv, const struct caller *lender, uint64_t ticket)
{
    struct slice *slice =
        ORDERED_OWNER(ordered_find(&rv->fetches, 0, ticket), struct slice, by_ticket);
    return slice && lender_of(slice->publication) == lender ? slice : NULL;
}

void rendezvous_supply(struct rendezvous *rv, const struct call *call, uint64_t ticket,
                       struct range_list *ranges, const struct error *failure)
{
    struct caller *lender = call->site.caller;
    struct slice *slice = find_asked(rv, lender, ticket);
    if (slice && slice->staging && !serve_catch_up(slice->staging->serve))
        slice = find_asked(rv, lender, ticket);
    if (!slice) {
        end_supply(rv, lender, call->tag, ranges);
        return;
    }
    ordered_remove(&rv->fetches, &slice->by_ticket);
    slice->state = SLICE_SUPPLIED;
    slice->supply_tag = call->tag;
    slice->ranges = ranges;
    struct error error;
    struct cause *cause = NULL;
    if (check_supply(slice, failure, &error)) {
        rv->counters->gpu_fetched_bytes += slice->bytes;
    } else {
        error_prefix(&error, "the lender, %s (pid %" PRIu32 "), could not copy it from its GPU",
                     lender->process, lender->pid);
        cause = cause_new(error.status, &slice->publication->site, ROLE_PUBLISHED,
                          bytes_of_string(error.message));
    }
    if (!slice->outlet)
        take_probe(rv, slice, cause);
    else if (!slice->staging)
        slice_free(slice);
    else if (cause)
        serve_fail(slice->staging->serve, cause);
    else if (slice->staging->serve->work == SERVE_WRITING)
        send_slice(slice);
    else
        hash_next_slice(slice->staging);
    cause_unref(cause);
}
