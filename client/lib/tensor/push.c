/* tensord_push: a publish under this client's own member name, whose request waits in the library
 * while too many earlier ones are unreleased. Its snapshot is taken before it waits. */
#include "client/lib/op/call.h"
#include "client/lib/op/watch.h"
#include "client/lib/tensor/cache.h"
#include "client/lib/tensor/member.h"
#include "client/lib/tensor/publish.h"

#include <inttypes.h>
#include <stdlib.h>

/* This client's part of one queue. It lasts while any of its pushes does. */
struct producer {
    struct ordered_node node; /* in client->producers, by the hash of its name */
    size_t references;
    uint64_t unread;
    TAILQ_HEAD(, push) waiting;
    bool is_admitting;
};

struct push {
    tensord_op *op;
    struct producer *producer;
    uint32_t max_unread;
    int64_t deadline; /* 0: none */
    bool is_unread;
    struct bytes request; /* packed, while it waits */
    TAILQ_ENTRY(push) links;
};

static struct push *push_of(const tensord_op *op)
{
    return op_details(op);
}

static bool has_room(const struct push *push)
{
    return !push->max_unread || push->producer->unread < push->max_unread;
}

static bool send_item(struct push *push, Pb__Request *request, struct error *error)
{
    tensord_op *op = push->op;
    op->result.step = op->key.step = op->client->pushes;
    if (!request_send(op, request, error))
        return false;
    op->client->pushes++;
    push->is_unread = true;
    push->producer->unread++;
    return true;
}

/* The caller frees the request. */
static struct bytes stop_waiting(struct push *push)
{
    struct bytes request = push->request;
    if (request.data)
        TAILQ_REMOVE(&push->producer->waiting, push, links);
    push->request = (struct bytes){0};
    op_clear_timer(push->op);
    return request;
}

static void fail_unsent(tensord_op *op, const struct error *why)
{
    op_end_in(op_ref(op), OP_DRAINING, api_error_of(why));
    op_release(op, TENSORD_RELEASE_FAILED);
    op_unref(op);
}

static void send_after_waiting(struct push *push)
{
    struct bytes packed = stop_waiting(push);
    struct arena arena;
    struct error error;
    arena_init(&arena, SIZE_MAX);
    Pb__Request *request = pb__request__unpack(&arena.allocator, packed.size, packed.data);
    push->op->client->connection.must_flush = true;
    if (!(request ? send_item(push, request, &error) : error_no_memory(&error)))
        fail_unsent(push->op, &error);
    arena_release(&arena);
    free((void *)packed.data);
}

static void admit(struct producer *producer)
{
    if (producer->is_admitting)
        return;
    producer->is_admitting = true;
    for (struct push *push; (push = TAILQ_FIRST(&producer->waiting)) && has_room(push);) {
        /* One whose connection is lost is about to fail for that. */
        if (connection_is(&push->op->client->connection, op_epoch(push->op)))
            send_after_waiting(push);
        else
            free((void *)stop_waiting(push).data);
    }
    producer->is_admitting = false;
}

static void on_release(tensord_op *op)
{
    struct push *push = push_of(op);
    free((void *)stop_waiting(push).data);
    push->producer->unread -= push->is_unread;
    push->is_unread = false;
    admit(push->producer);
}

static void on_cancel(tensord_op *op, const struct error *why)
{
    if (push_of(op)->request.data)
        fail_unsent(op, why);
}

static void on_deadline(tensord_op *op)
{
    struct error why;
    error_set(&why, STATUS_DEADLINE_EXCEEDED,
              "timed out waiting for room: %" PRIu64 " items of \"%s\" are unread",
              push_of(op)->producer->unread, op->key.name);
    on_cancel(op, &why);
}

static bool submit(tensord_op *op, Pb__Request *request, struct error *error)
{
    struct push *push = push_of(op);
    if (TAILQ_EMPTY(&push->producer->waiting) && has_room(push))
        return send_item(push, request, error);
    if (!request_connect(op, error))
        return false;
    uint8_t *packed = malloc(pb__request__get_packed_size(request));
    if (!packed)
        return error_no_memory(error);
    push->request = (struct bytes){packed, pb__request__pack(request, packed)};
    TAILQ_INSERT_TAIL(&push->producer->waiting, push, links);
    op_begin(op, ++op->client->connection.last_id);
    if (push->deadline)
        op_set_timer(op, push->deadline, on_deadline);
    return true;
}

static struct producer *hold_producer(tensord_op *op)
{
    struct ordered_set *all = &op->client->producers;
    uint64_t hash = cache_hash_name(&op->key);
    struct producer *producer = ORDERED_OWNER(ordered_find(all, 0, hash), struct producer, node);
    if (!producer && (producer = calloc(1, sizeof(*producer)))) {
        TAILQ_INIT(&producer->waiting);
        ordered_insert(all, &producer->node, 0, hash);
    }
    if (producer)
        producer->references++;
    return producer;
}

static void free_push(tensord_op *op)
{
    struct producer *producer = push_of(op)->producer;
    if (producer && --producer->references == 0) {
        ordered_remove(&op->client->producers, &producer->node);
        free(producer);
    }
}

static bool start(tensord_op *op, const void *argument, struct error *error)
{
    const struct tensord_publish_options *options = argument;
    if (options->step || options->readers > 1 || options->keep_last || options->shard_ranks ||
        options->shards)
        return error_set(error, STATUS_INVALID_ARGUMENT,
                         "an item of a queue is for one reader, and has no step and no shards");
    int64_t timeout = (int64_t)api_duration(options->timeout_ns);
    *push_of(op) = (struct push){op, hold_producer(op), options->max_unread,
                                 .deadline = timeout ? monotonic_now() + timeout : 0};
    return (push_of(op)->producer || error_no_memory(error)) &&
           watch_require(op, "queues", error) && publish_type.start(op, options, error);
}

static void on_done(tensord_op *op, const Pb__Done *done)
{
    publish_type.on_done(op, done);
}

tensord_status tensord_push_at(const char *file, int line, const char *function,
                               tensord_client *client,
                               const struct tensord_publish_options *given_options, tensord_op **op,
                               tensord_error **error_out)
{
    static const struct op_type type = {
        .name = "push",
        .flags = TENSORD_CHECKSUM | TENSORD_LEND | TENSORD_HAND_OVER | TENSORD_DEAD |
                 TENSORD_GROUP | TENSORD_GPU,
        .details_size = sizeof(struct push),
        .is_awaited_by_close = true,
        .start = start,
        .free_details = free_push,
        .on_done = on_done,
        .submit = submit,
        .on_cancel = on_cancel,
        .on_release = on_release,
    };
    struct tensord_publish_options options;
    struct member_name member;
    struct error error;
    if (!op_read_options(&options, sizeof(options), given_options, op, &error) ||
        !member_name_of_producer(options.name, client ? client->producer : "", &member, &error))
        return api_fail(&error, error_out);
    return op_run(client, &type, (struct source_line){file, line, function}, &options,
                  &(struct op_key){.space = options.space, .name = member.text}, op, error_out);
}
