#include "client/lib/flow/relay.h"

#include "client/lib/op/control.h"
#include "client/lib/tensor/publish.h"

#include <inttypes.h>
#include <stdio.h>

#define ALL_RELAYS "tensord/relay/"

struct op_key relay_key(const struct op_key *source, size_t rank, const char *item,
                        struct relay_name *name)
{
    snprintf(name->text, sizeof(name->text), ALL_RELAYS "%" PRIx64 ".%" PRIu64 "/%zu/%s",
             source->boot, source->publication, rank, item);
    return (struct op_key){.space = source->space, .name = name->text, .step = source->step};
}

static void offer(tensord_op *op, struct relay *relay, const char *item,
                  struct tensord_publish_options *options)
{
    struct relay_name name;
    struct op_key key = relay_key(relay->source, relay->rank, item, &name);
    options->ttl_ns = relay->ttl;
    tensord_op *child = flow_start(op, &publish_type, options, &key);
    if (child &&
        !byte_queue_append(&relay->offers, (struct bytes){(uint8_t *)&child, sizeof(child)}))
        relay_stop(op, relay, "it is out of memory");
}

void relay_begin(tensord_op *op, struct relay *relay)
{
    struct relay_name name;
    struct op_key key = relay_key(relay->source, relay->rank, "", &name);
    relay->promise = flow_start(op, &promise_type, &(struct tensord_key_options){0}, &key);
    if (relay->promise)
        offer(op, relay, RELAY_JOINED, &(struct tensord_publish_options){.flags = TENSORD_DEAD});
}

void relay_offer(tensord_op *op, struct relay *relay, uint64_t start, const tensord_block *block)
{
    char item[24];
    snprintf(item, sizeof(item), "%" PRIu64, start);
    if (relay->promise)
        offer(op, relay, item,
              &(struct tensord_publish_options){
                  .flags = TENSORD_HAND_OVER | (op->flags & TENSORD_CHECKSUM),
                  .dtype = TENSORD_UINT8,
                  TENSORD_SHAPE(block->size),
                  .data = block->data,
              });
}

void relay_review(tensord_op *op, struct relay *relay)
{
    if (relay->promise && op_has_ended(relay->promise) && relay->promise->error)
        relay_stop(op, relay, "");
    while (byte_queue_size(&relay->offers)) {
        tensord_op *oldest;
        memcpy(&oldest, byte_queue_peek(&relay->offers).data, sizeof(oldest));
        if (!oldest->release)
            return;
        /* An earlier try of this reader may have left the same piece. */
        if (oldest->error && tensord_error_status(oldest->error) != TENSORD_ALREADY_EXISTS)
            relay_stop(op, relay, tensord_error_message(oldest->error));
        else if (!oldest->error && oldest->release != TENSORD_RELEASE_READ)
            relay_stop(op, relay, "its pieces were not taken in time");
        byte_queue_consume(&relay->offers, sizeof(oldest));
        flow_drop(oldest);
    }
}

static tensord_op *clear(tensord_op *op, const struct op_key *folder)
{
    return flow_start(op, &remove_type, &(struct tensord_key_options){.flags = TENSORD_PREFIX},
                      folder);
}

void relay_stop(tensord_op *op, struct relay *relay, const char *why)
{
    if (!relay->promise)
        return;
    /* In this order, since a clear also forgets a broken promise. */
    clear(op, &relay->promise->key);
    struct error error;
    error_set(&error, STATUS_ABORTED, "the relay has stopped: %s", why);
    op_settle(
        relay->promise,
        &(struct op_outcome){.code = error.status, .message = error.message, .site = op->site});
    relay->promise = NULL;
}

void relay_end(struct relay *relay, const tensord_error *error)
{
    if (relay->promise)
        op_settle(relay->promise,
                  &(struct op_outcome){.code = (enum status)tensord_error_status(error),
                                       .message = tensord_error_message(error),
                                       .site = relay->promise->site});
    relay->promise = NULL;
}

tensord_op *relay_clear(tensord_op *op, const struct op_key *source, size_t rank)
{
    struct relay_name name;
    struct op_key folder = relay_key(source, rank, "", &name);
    return clear(op, &folder);
}

tensord_op *relay_clear_all(tensord_op *op, const struct op_key *source)
{
    return clear(op, &(struct op_key){.space = source->space, .name = ALL_RELAYS});
}
