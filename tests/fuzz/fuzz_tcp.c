/* The ordered lane of a TCP channel, with a buffer open and a large write under way. */
#include "daemon/transport/memory.h"
#include "daemon/transport/tcp/tcp.h"

#include <event2/event.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define BUFFER_SIZE 512
#define INPUT_MAX 4096

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

struct owner {
    struct channel *channel;
    struct inbound inbound;
    uint64_t arrived;
    bool is_written;
};

static void on_messages(void *owner, struct bytes stream)
{
    (void)owner;
    uint8_t copy[INPUT_MAX];
    assert(stream.size > 0 && stream.size <= sizeof(copy));
    memcpy(copy, stream.data, stream.size);
}

static struct inbound *find_inbound(void *owner, uint32_t index)
{
    return index == 0 ? &((struct owner *)owner)->inbound : NULL;
}

static void on_content(void *argument, uint32_t index, uint64_t bytes)
{
    struct owner *owner = argument;
    owner->arrived += bytes;
    assert((index == 0 || bytes == 0) && owner->arrived <= owner->inbound.admitted &&
           owner->inbound.admitted <= BUFFER_SIZE);
}

static void on_written(void *argument, struct outbound *outbound, const struct error *error)
{
    struct owner *owner = argument;
    assert(!error && !owner->is_written && outbound->posted == outbound->bytes);
    owner->is_written = true;
}

static void on_failed(void *argument, const struct error *error)
{
    struct owner *owner = argument;
    assert(error->status != STATUS_OK);
    owner->channel->ops->close(owner->channel);
}

static void on_closed(void *owner)
{
    ((struct owner *)owner)->channel = NULL;
}

static void wants_lanes(void *owner)
{
    (void)owner;
}

static const struct channel_events events = {
    on_messages, find_inbound, on_content, NULL, on_written, on_failed, on_closed,
};

/* A lane on which `input` has come, and then, if `ends`, the end of the stream. */
static struct tcp_socket *make_lane(struct context *context, struct bytes input, bool ends,
                                    int *far)
{
    int fds[2];
    struct error error;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) < 0 ||
        write(fds[1], input.data, input.size) != (ssize_t)input.size)
        abort();
    if (ends)
        shutdown(fds[1], SHUT_WR);
    *far = fds[1];
    return tcp_socket_new(fds[0], context->settings, &error);
}

static struct range_list *repeat(struct memory *memory, uint64_t length, uint64_t count,
                                 uint64_t stride)
{
    struct error error;
    struct range_list *list = range_list_new(1, 0, &error);
    range_list_add(list, &(struct range){memory, 0, length, count, stride, NULL, 0, 0}, UINT64_MAX,
                   &error);
    return list;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct settings settings;
    static struct context context = {.settings = &settings};
    static uint8_t source_bytes[8 * KIB];
    static uint8_t buffer_bytes[2 * BUFFER_SIZE - 8];
    struct error error;
    if (!context.base) {
        context.base = event_base_new();
        context.workers = workers_new(context.base, 1, &error);
    }
    struct memory source = {.base = source_bytes};
    struct memory buffer = {.base = buffer_bytes};
    struct range_list *layout = repeat(&source, sizeof(source_bytes), 9, 0);
    struct range_list *ranges = repeat(&buffer, 8, BUFFER_SIZE / 8, 16);
    struct outbound outbound = {.layout = layout, .bytes = layout->bytes};
    struct owner owner = {.inbound = {.ranges = ranges, .bytes = BUFFER_SIZE}};

    int far[2];
    struct bytes input = {data, MIN(size, INPUT_MAX)};
    owner.channel = tcp_channel_new(&context, make_lane(&context, input, true, &far[0]), 2, &events,
                                    wants_lanes, &owner, &error);
    tcp_channel_add_lane(owner.channel, 1, make_lane(&context, input, false, &far[1]), &error);
    owner.channel->ops->write(owner.channel, &outbound, &error);
    owner.channel->ops->flush(owner.channel);
    while (owner.channel)
        event_base_loop(context.base, EVLOOP_ONCE);
    close(far[0]);
    close(far[1]);
    free(layout);
    free(ranges);
    return 0;
}
