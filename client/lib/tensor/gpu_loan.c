#include "client/lib/tensor/gpu_loan.h"

#include "client/lib/base/hash.h"
#include "client/lib/op/direct.h"
#include "client/lib/op/fence.h"
#include "client/lib/op/request.h"
#include "client/lib/op/staging.h"
#include "client/lib/op/thread.h"
#include "common/proto_convert.h"

#include <stdlib.h>

struct fetch {
    uint64_t ticket;
    struct range_list *selection;
};

/* The details of an operation that is never sent. It has tasks and a timer of its own, so that
 * nobody who waits for the publish, or fails to, delays a reader. */
struct gpu_loan {
    struct range_list *content; /* addresses, whose `memory` is their GPU or NULL */
    struct byte_queue fetches;
    int64_t since;
};

static struct gpu_loan *loan_of(const tensord_op *op)
{
    return op_details(op);
}

static void free_loan(tensord_op *op)
{
    struct gpu_loan *loan = loan_of(op);
    for (struct fetch fetch; byte_queue_take(&loan->fetches, &fetch, sizeof(fetch));)
        free(fetch.selection);
    byte_queue_release(&loan->fetches);
    free(loan->content);
    op->client->gpu_loans--;
}

/* The caller's index lists are copied, since they last only for the call. */
static struct range_list *list_content(const struct layout *layout, struct error *error)
{
    const struct segment *end = layout->segments + layout->count;
    size_t indexes = 0;
    for (const struct segment *segment = layout->segments; segment < end; segment++)
        indexes += segment->block && segment->range.indexes ? segment->range.count : 0;
    struct range_list *list = range_list_new(layout->count, indexes, error);
    for (const struct segment *segment = layout->segments; list && segment < end; segment++) {
        struct tensord_range from = layout_shared_range(layout, segment);
        struct range range = {.memory = segment->block ? segment->gpu : NULL,
                              .offset = (uintptr_t)from.base + from.offset,
                              .length = from.length,
                              .count = from.count,
                              .stride = from.stride,
                              .indexes = from.indexes};
        if (!range_list_add(list, &range, UINT64_MAX, error)) {
            free(list);
            return NULL;
        }
    }
    return list;
}

static bool copy_slice(tensord_op *op, const struct range_list *selection, uint64_t start,
                       uint64_t bytes, const tensord_block *block, struct error *error)
{
    struct range_walk walk = {.layout = loan_of(op)->content, .selection = selection};
    struct copier copier;
    staging_begin(op, &copier, block, INTO_BLOCK);
    for (uint64_t done = 0; done < bytes;) {
        struct piece piece = range_walk_at(&walk, start + done, bytes - done);
        copier_add(&copier, piece.memory, (uint8_t *)(uintptr_t)piece.offset, block->data + done,
                   piece.length);
        done += piece.length;
    }
    return staging_finish(op, &copier, error);
}

static bool is_connected(const tensord_op *publish)
{
    return publish && connection_is(&publish->client->connection, op_epoch(publish));
}

/* With no bytes: `failure` is NULL to say that they are final. */
static void answer(const tensord_op *publish, uint64_t ticket, const struct error *failure)
{
    Pb__Supply supply = PB__SUPPLY__INIT;
    supply.ticket = ticket;
    if (failure) {
        supply.code = failure->status;
        supply.message = bytes_to_proto(bytes_of_string(failure->message));
    }
    if (is_connected(publish))
        connection_tell(&publish->client->connection, &REQUEST(SUPPLY, .supply = &supply), -1);
}

/* The request keeps its block until the daemon has sent the bytes on. */
static bool send_supply(tensord_op *request, uint64_t ticket, struct error *error)
{
    struct arena arena;
    arena_init(&arena, SIZE_MAX);
    Pb__Supply supply = PB__SUPPLY__INIT;
    supply.ticket = ticket;
    bool ok = request_announce(&request->layout, error) &&
              layout_to_proto(&request->layout, &arena, &supply.ranges, &supply.n_ranges, error) &&
              request_queue(request, &REQUEST(SUPPLY, .supply = &supply), -1, error);
    request->client->connection.must_flush = true;
    arena_release(&arena);
    return ok;
}

static bool supply(tensord_op *op, const struct fetch *fetch, struct error *error)
{
    static const struct op_type type = {.name = "supply"};
    uint64_t bytes = fetch->selection->bytes;
    tensord_op *request = op_new(op->client, &type, &(struct op_key){0}, error);
    bool ok = request && (request->layout.stage = staging_allocate(op->client, bytes, error)) &&
              layout_add_space(&request->layout, bytes, 1, error) &&
              copy_slice(op, fetch->selection, 0, bytes, request->layout.stage, error) &&
              (!is_connected(op->lender) || send_supply(request, fetch->ticket, error));
    op_unref(request);
    return ok;
}

static void serve_next(tensord_op *op)
{
    struct gpu_loan *loan = loan_of(op);
    tensord_op *publish = op->lender;
    struct fetch fetch;
    struct error error;
    bool ok = fence_check(publish->fence, false, &error);
    if (ok && !publish->fence->has_passed) {
        op_set_timer(op, fence_next_check(loan->since), gpu_loan_wake);
        return;
    }
    byte_queue_take(&loan->fetches, &fetch, sizeof(fetch));
    if (ok && !fetch.selection->bytes)
        answer(publish, fetch.ticket, NULL);
    else if (!ok || !supply(op, &fetch, &error))
        answer(publish, fetch.ticket, &error);
    free(fetch.selection);
    gpu_loan_wake(op);
}

/* One at a time, so that other operations get their turn. A release waits meanwhile. */
static void serve(tensord_op *op)
{
    tensord_op *publish = op->lender;
    if (!publish || !byte_queue_size(&loan_of(op)->fetches))
        return;
    op_ref(publish)->is_being_read = true;
    serve_next(op);
    publish->is_being_read = false;
    if (publish->late_release)
        op_release(publish, publish->late_release);
    op_unref(publish);
}

void gpu_loan_wake(tensord_op *loan)
{
    if (loan->lender && loan->lender->state == OP_STANDING &&
        byte_queue_size(&loan_of(loan)->fetches))
        op_add_task(loan, serve);
}

static bool keep_fetch(struct gpu_loan *loan, const struct fetch *fetch, struct error *error)
{
    if (fetch->selection->end > loan->content->bytes ||
        fetch->selection->bytes > GPU_FETCH_BYTES_MAX)
        return error_set(error, STATUS_OUT_OF_RANGE,
                         "tensord has fetched bytes that were not lent");
    return byte_queue_append(&loan->fetches, (struct bytes){(uint8_t *)fetch, sizeof(*fetch)}) ||
           error_no_memory(error);
}

static void on_fetch(tensord_op *op, const Pb__Fetch *message)
{
    struct error error;
    struct fetch fetch = {
        message->ticket,
        ranges_from_proto(message->selection, message->n_selection, NULL, NULL, &error)};
    if (fetch.selection && keep_fetch(loan_of(op), &fetch, &error)) {
        gpu_loan_wake(op);
        return;
    }
    free(fetch.selection);
    answer(op->lender, fetch.ticket, &error);
}

static bool compute_checksum(tensord_op *op, uint64_t *checksum, struct error *error)
{
    uint64_t total = loan_of(op)->content->bytes;
    tensord_block *block = staging_allocate(op->client, MIN(total, STAGING_SLICE_MAX), error);
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset(&state);
    bool ok = block;
    for (uint64_t start = 0; ok && start < total; start += STAGING_SLICE_MAX) {
        uint64_t bytes = MIN(total - start, STAGING_SLICE_MAX);
        ok = copy_slice(op, NULL, start, bytes, block, error);
        client_unlock(op->client);
        XXH3_64bits_update(&state, block->data, ok ? bytes : 0);
        client_relock(op->client);
    }
    *checksum = XXH3_64bits_digest(&state);
    block_unref(block);
    return ok;
}

bool gpu_loan_begin(tensord_op *op, Pb__Publish *publish, struct error *error)
{
    static const struct op_type type = {.name = "loan",
                                        .details_size = sizeof(struct gpu_loan),
                                        .free_details = free_loan,
                                        .on_fetch = on_fetch};
    tensord_client *client = op->client;
    if (!request_connect(op, error) ||
        !connection_require(&client->connection, LOCAL_FEATURE_GPU, "lending GPU memory", error) ||
        !thread_ensure(client, error) ||
        !(op->loan = op_new(client, &type, &(struct op_key){0}, error)))
        return false;
    client->gpu_loans++;
    op->loan->lender = op;
    struct gpu_loan *loan = loan_of(op->loan);
    loan->since = monotonic_now();
    if (!(loan->content = list_content(&op->layout, error)) || !direct_export(op, error) ||
        !fence_check(op->fence, publish->has_checksum, error))
        return false;
    publish->is_on_gpu = publish->dies_with_client = true;
    publish->gpu_is_busy = !op->fence->has_passed;
    return !publish->has_checksum || compute_checksum(op->loan, &publish->checksum, error);
}

void gpu_loans_withdraw(tensord_client *client)
{
    for (struct ordered_node *node = ordered_first(&client->ops); node; node = ordered_next(node)) {
        const tensord_op *op = CONTAINER_OF(node, tensord_op, node);
        if (!op->loan || op->state != OP_STANDING || !is_connected(op))
            continue;
        Pb__Remove remove = PB__REMOVE__INIT;
        Pb__Request request = REQUEST(REMOVE, .remove = &remove, .step = op->key.step,
                                      .space = bytes_to_proto(bytes_of_string(op->key.space)),
                                      .name = bytes_to_proto(bytes_of_string(op->key.name)));
        connection_tell(&client->connection, &request, -1);
    }
}
