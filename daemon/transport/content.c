#include "daemon/transport/content.h"

#include "common/text.h"

#include <inttypes.h>

/* However low limits.bookkeeping is set, a few of the largest messages must fit. */
#define BACKLOG_MIN (4 * WIRE_FRAME_MAX)

/* A peer that cannot register its memory sends by TCP, whatever the buffer is. */
struct range_walk walk_of_inbound(const struct inbound *inbound)
{
    static uint8_t scrap[CONTENT_SMALL_MAX];
    static struct memory memory = {.base = scrap};
    static const struct range_list sink = {
        .count = 1,
        .bytes = INT64_MAX,
        .ranges = {{.memory = &memory,
                    .length = sizeof(scrap),
                    .count = INT64_MAX / sizeof(scrap)}},
    };
    return (struct range_walk){.layout = inbound->has_discarded_content ? &sink : inbound->ranges};
}

void content_gather(struct range_walk *from, uint64_t position, uint8_t *to, uint64_t size)
{
    for (uint64_t done = 0; done < size;) {
        struct piece piece = range_walk_at(from, position + done, size - done);
        memcpy(to + done, piece_data(piece), piece.length);
        done += piece.length;
    }
}

void content_scatter(struct range_walk *to, uint64_t position, const uint8_t *from, uint64_t size)
{
    for (uint64_t done = 0; done < size;) {
        struct piece piece = range_walk_at(to, position + done, size - done);
        /* On one host, a client may name overlapping parts of a region. */
        memmove(piece_data(piece), from + done, piece.length);
        done += piece.length;
    }
}

struct inbound *content_admit(struct channel *channel, uint32_t index, uint64_t position,
                              uint64_t size, struct error *error)
{
    struct inbound *inbound = channel->events->find_inbound(channel->owner, index);
    if (!inbound) {
        error_set(error, STATUS_INTERNAL,
                  "content came for request index %" PRIu32 ", which has no open buffer", index);
        return NULL;
    }
    if (position > inbound->bytes || size > inbound->bytes - position ||
        size > inbound->bytes - inbound->admitted) {
        error_set(error, STATUS_INTERNAL,
                  "%" PRIu64 " bytes of content at offset %" PRIu64
                  " do not fit a buffer of %" PRIu64 " that has %" PRIu64 " already",
                  size, position, inbound->bytes, inbound->admitted);
        return NULL;
    }
    inbound->admitted += size;
    inbound->has_discarded_content |= size && inbound->ranges->is_on_gpu;
    return inbound;
}

enum exposure content_expose(struct channel *channel, struct inbound *inbound, struct error *error)
{
    (void)channel;
    (void)error;
    inbound->target = (struct wire_target){0};
    return EXPOSURE_READY;
}

bool content_backlog_fits(const struct context *context, size_t queued, struct error *error)
{
    return queued <= MAX(context->settings->limits.bookkeeping, BACKLOG_MIN) ||
           error_set(error, STATUS_RESOURCE_EXHAUSTED,
                     "%s of messages are waiting to be taken, more than limits.bookkeeping allows",
                     text_of_size(queued).text);
}

void outbound_queue_push(struct outbound_queue *queue, struct outbound *outbound)
{
    outbound->transport_data = NULL;
    if (queue->first)
        queue->last->transport_data = outbound;
    else
        queue->first = outbound;
    queue->last = outbound;
}

struct outbound *outbound_queue_pop(struct outbound_queue *queue)
{
    struct outbound *outbound = queue->first;
    if (outbound) {
        queue->first = outbound->transport_data;
        outbound->transport_data = NULL;
    }
    return outbound;
}
