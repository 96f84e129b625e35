#include "tests/unit/daemon/channel_rig.h"

#include "daemon/peer/tls.h"
#include "daemon/transport/loopback/loopback.h"

#include <check.h>
#include <event2/event.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MEMORY_SIZE (32 * MIB)

struct rig rig;
static struct error error;

static void on_messages(void *owner, struct bytes stream)
{
    ck_assert(byte_queue_append(&((struct rig_end *)owner)->messages, stream));
}

static struct inbound *find_inbound(void *owner, uint32_t index)
{
    (void)owner;
    bool is_open = index < RIG_TRANSFERS && rig.transfers[index].inbound.ranges;
    return is_open ? &rig.transfers[index].inbound : NULL;
}

static void on_content(void *owner, uint32_t index, uint64_t bytes)
{
    (void)owner;
    rig.transfers[index].arrived += bytes;
    rig.transfers[index].content_events++;
}

static void on_written(void *owner, struct outbound *outbound, const struct error *failure)
{
    (void)owner;
    ck_assert(!failure && !rig.transfers[outbound->index].is_written);
    rig.transfers[outbound->index].is_written = true;
}

static void on_failed(void *owner, const struct error *failure)
{
    struct rig_end *end = owner;
    ck_assert(!end->has_failed);
    end->has_failed = true;
    end->failure = *failure;
}

static void on_closed(void *owner)
{
    ((struct rig_end *)owner)->channel = NULL;
}

static const struct channel_events events = {
    on_messages, find_inbound, on_content, NULL, on_written, on_failed, on_closed,
};

static void wants_lanes(void *owner)
{
    (void)owner;
    ck_abort_msg("the lanes are there already");
}

static struct memory *make_memory(void)
{
    int fd = memfd_create("rig", MFD_CLOEXEC);
    ck_assert(fd >= 0 && ftruncate(fd, MEMORY_SIZE) == 0);
    struct memory *memory = memory_open(&rig.context, fd, MEMORY_SIZE, NULL, NULL, NULL, &error);
    ck_assert(memory);
    return memory;
}

void rig_set_up(void)
{
    rig.settings.timeouts.peer = 60 * SECOND;
    rig.context = (struct context){.base = event_base_new(), .settings = &rig.settings};
    rig.context.workers = workers_new(rig.context.base, 2, &error);
    ck_assert(rig.context.workers);
    rig.source = make_memory();
    rig.destination = make_memory();
}

void rig_tear_down(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(rig.ends); i++) {
        rig_close(&rig.ends[i]);
        byte_queue_release(&rig.ends[i].messages);
    }
    for (size_t i = 0; i < RIG_TRANSFERS; i++) {
        free((void *)rig.transfers[i].outbound.layout);
        free((void *)rig.transfers[i].outbound.selection);
        free((void *)rig.transfers[i].inbound.ranges);
    }
    memory_unref(rig.source);
    memory_unref(rig.destination);
    workers_free(rig.context.workers);
    event_base_free(rig.context.base);
}

static void connect_sockets(int fds[2])
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *generic = (struct sockaddr *)&address;
    int port = socket(AF_INET, SOCK_STREAM, 0);
    fds[0] = socket(AF_INET, SOCK_STREAM, 0);
    ck_assert(bind(port, generic, sizeof(address)) == 0 && listen(port, 1) == 0 &&
              getsockname(port, generic, &(socklen_t){sizeof(address)}) == 0 &&
              connect(fds[0], generic, sizeof(address)) == 0);
    fds[1] = accept4(port, NULL, NULL, SOCK_NONBLOCK);
    ck_assert(fds[1] >= 0 && fcntl(fds[0], F_SETFL, O_NONBLOCK) == 0 && close(port) == 0);
}

static void shake_hands(struct tls *tls, struct tcp_socket *sockets[2])
{
    ck_assert(tls_start(tls, sockets[0], true, &error) &&
              tls_start(tls, sockets[1], false, &error));
    for (enum handshake first = HANDSHAKE_WANTS_READ, second = first;
         first != HANDSHAKE_DONE || second != HANDSHAKE_DONE;) {
        first = tls_shake_hands(sockets[0], &error);
        second = tls_shake_hands(sockets[1], &error);
        ck_assert(first != HANDSHAKE_FAILED && second != HANDSHAKE_FAILED);
    }
    for (size_t i = 0; i < 2; i++)
        ck_assert(tcp_socket_become_lane(sockets[i], true, &(struct error){0}));
    /* So that every lane changes its keys in mid-transfer. */
    sockets[0]->records = TLS_RECORDS_PER_KEY - 20;
    sockets[1]->records = TLS_RECORDS_PER_KEY - 33;
}

static void give_lane(struct rig_end *end, unsigned lane, unsigned streams,
                      struct tcp_socket *socket)
{
    if (lane == 0)
        end->channel =
            tcp_channel_new(&rig.context, socket, streams, &events, wants_lanes, end, &error);
    ck_assert(end->channel &&
              (lane == 0 || tcp_channel_add_lane(end->channel, lane, socket, &error)));
}

struct rig_end *rig_connect(enum rig_kind kind, unsigned streams)
{
    if (kind == RIG_LOOPBACK) {
        rig.settings.workers = streams;
        rig.ends[0].channel = loopback_channel_new(&rig.context, &events, &rig.ends[0], &error);
        ck_assert(rig.ends[0].channel);
        return &rig.ends[0];
    }
    struct tls *tls = tls_new(&error);
    tls_set_keys(tls, &(struct cluster_keys){.count = 1});
    for (unsigned lane = 0; lane <= streams; lane++) {
        int fds[2];
        connect_sockets(fds);
        /* So that writes stop short at odd places. */
        setsockopt(fds[0], SOL_SOCKET, SO_SNDBUF, &(int){50000}, sizeof(int));
        struct tcp_socket *sockets[] = {tcp_socket_new(fds[0], &rig.settings, &error),
                                        tcp_socket_new(fds[1], &rig.settings, &error)};
        if (kind == RIG_TLS)
            shake_hands(tls, sockets);
        give_lane(&rig.ends[0], lane, streams, sockets[0]);
        give_lane(&rig.ends[1], lane, streams, sockets[1]);
    }
    tls_free(tls);
    return &rig.ends[1];
}

void rig_connect_to_test(int *ordered_fd, int *bulk_fd)
{
    for (unsigned lane = 0; lane <= 1; lane++) {
        int fds[2];
        connect_sockets(fds);
        give_lane(&rig.ends[0], lane, 1, tcp_socket_new(fds[0], &rig.settings, &error));
        *(lane ? bulk_fd : ordered_fd) = fds[1];
    }
}

/* Only as far as it is used, since touching all of it would take most of a test's time. */
static void fill_source(uint64_t end)
{
    static uint64_t filled_words;
    uint64_t *words = (uint64_t *)(void *)rig.source->base;
    for (; filled_words * sizeof(*words) < end; filled_words++)
        words[filled_words] = (filled_words + 1) * 0x9E3779B97F4A7C15;
}

struct rig_transfer *rig_prepare(uint32_t index, struct range_list *layout,
                                 struct range_list *selection, struct range_list *buffer)
{
    uint64_t bytes = selection ? selection->bytes : layout->bytes;
    fill_source(layout->end);
    rig.transfers[index] = (struct rig_transfer){
        .outbound = {.index = index, .layout = layout, .selection = selection, .bytes = bytes},
        .inbound = {.index = index, .ranges = buffer, .bytes = bytes},
    };
    return &rig.transfers[index];
}

static struct range_list *one_piece(struct memory *memory, uint64_t offset, uint64_t size)
{
    struct range_list *list = range_list_new(1, 0, &error);
    struct range range = {.memory = memory, .offset = offset, .length = size, .count = 1};
    ck_assert(list && range_list_add(list, &range, memory->size, &error));
    return list;
}

struct rig_transfer *rig_prepare_flat(uint32_t index, uint64_t offset, uint64_t size)
{
    return rig_prepare(index, one_piece(rig.source, offset, size), NULL,
                       one_piece(rig.destination, offset, size));
}

void rig_write(struct rig_end *end, struct rig_transfer *transfer)
{
    ck_assert(end->channel->ops->write(end->channel, &transfer->outbound, &error));
    end->channel->ops->flush(end->channel);
    ck_assert(!transfer->is_written);
}

void rig_close(struct rig_end *end)
{
    if (end->channel)
        end->channel->ops->close(end->channel);
    RIG_RUN_UNTIL(!end->channel);
}

static void do_nothing(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    (void)argument;
}

/* The timer is for conditions that no event announces. */
void rig_turn(void)
{
    struct event *timer = evtimer_new(rig.context.base, do_nothing, NULL);
    evtimer_add(timer, &(struct timeval){.tv_usec = 1000});
    event_base_loop(rig.context.base, EVLOOP_ONCE);
    event_free(timer);
}
