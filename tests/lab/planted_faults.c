/* Uses verbs between two queue pairs of one port, with one mistake that Soft-RoCE forgives:
 *
 *     planted-faults DEVICE FAULT|none
 *
 * Every exercise runs each time, and all but the named one are done right. The status is 0 if every
 * byte and completion was as expected. tests/integration/test_strict.py runs it. */
#include <err.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEPTH 16
/* The layer holds work back at random, so a race gets this many chances. */
#define ROUNDS 200
#define PATIENCE_MILLISECONDS 2000
#define REQUIRE(condition) ((condition) ? (void)0 : errx(EXIT_FAILURE, "failed: %s", #condition))

static const char *fault;
static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_comp_channel *channel;
static struct ibv_mr *registration;
static volatile struct {
    uint64_t source[2], target[2];
} memory;

struct connection {
    struct ibv_qp *sender, *receiver;
    struct ibv_cq *sent, *received;
};

static bool planted(const char *name)
{
    if (strcmp(fault, name) != 0)
        return false;
    static bool told;
    if (!told)
        told = printf("planted %s\n", name) > 0;
    return true;
}

static struct ibv_ah_attr route_to_self(void)
{
    struct ibv_port_attr port;
    REQUIRE(ibv_query_port(context, 1, &port) == 0);
    struct ibv_gid_entry gids[16];
    ssize_t count = ibv_query_gid_table(context, gids, 16, 0);
    REQUIRE(count > 0);
    struct ibv_gid_entry *last = &gids[count - 1];
    return (struct ibv_ah_attr){
        .grh = {.dgid = last->gid, .sgid_index = last->gid_index, .hop_limit = 1},
        .dlid = planted("route-without-lid") ? 0 : port.lid,
        .is_global = 1,
        .port_num = 1,
    };
}

static struct ibv_qp *make_pair(struct ibv_cq *completions)
{
    struct ibv_qp_init_attr wanted = {
        .send_cq = completions,
        .recv_cq = completions,
        .cap = {.max_send_wr = planted("deepest-queue") ? 16384 : DEPTH,
                .max_recv_wr = DEPTH,
                .max_send_sge = 1,
                .max_inline_data = planted("large-inline") ? 220 : 8},
        .qp_type = IBV_QPT_RC,
    };
    struct ibv_qp *pair = ibv_create_qp(domain, &wanted);
    if (!pair)
        err(EXIT_FAILURE, "cannot make a queue pair");
    return pair;
}

static void connect_pair(struct ibv_qp *pair, const struct ibv_qp *peer)
{
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .ah_attr = route_to_self(),
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num,
        .timeout = 14,
        .retry_cnt = 7,
    };
    REQUIRE(!ibv_modify_qp(pair, &attributes,
                           IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attributes.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(pair, &attributes,
                           IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                               IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attributes.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(pair, &attributes,
                           IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                               IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static struct connection open_connection(int completions)
{
    struct connection made = {.sent = ibv_create_cq(context, completions, NULL, channel, 0),
                              .received = ibv_create_cq(context, DEPTH, NULL, NULL, 0)};
    REQUIRE(made.sent && made.received);
    made.sender = make_pair(made.sent);
    made.receiver = make_pair(made.received);
    connect_pair(made.sender, made.receiver);
    connect_pair(made.receiver, made.sender);
    return made;
}

/* A write from source[slot] to target[slot]. */
static struct ibv_send_wr write_of(int slot, unsigned flags)
{
    static struct ibv_sge pieces[2];
    pieces[slot] = (struct ibv_sge){(uintptr_t)&memory.source[slot], 8, registration->lkey};
    return (struct ibv_send_wr){
        .sg_list = &pieces[slot],
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = flags,
        .wr.rdma = {(uintptr_t)&memory.target[slot], registration->rkey},
    };
}

static void post(const struct connection *connection, struct ibv_send_wr request)
{
    struct ibv_send_wr *refused;
    REQUIRE(ibv_post_send(connection->sender, &request, &refused) == 0);
}

static struct ibv_wc next_completion(struct ibv_cq *queue)
{
    struct ibv_wc completion;
    while (ibv_poll_cq(queue, 1, &completion) == 0)
        sched_yield();
    return completion;
}

static void await_write(const struct connection *connection)
{
    REQUIRE(next_completion(connection->sent).status == IBV_WC_SUCCESS);
}

/* Watching memory is how this program learns what the adapter did; no product may. */
static void await_target(uint64_t value)
{
    while (memory.target[0] != value)
        sched_yield();
}

static void stream_writes(void)
{
    struct connection connection = open_connection(planted("small-completion-queue") ? 1 : DEPTH);
    for (int i = 1; i <= ROUNDS; i++) {
        bool signalled = i == ROUNDS || (i % (DEPTH / 2) == 0 && !planted("never-signalled"));
        memory.source[0] = i;
        post(&connection, write_of(0, IBV_SEND_INLINE | (signalled ? IBV_SEND_SIGNALED : 0)));
        await_target(i);
        if (signalled)
            await_write(&connection);
    }
}

static void reuse_a_source(void)
{
    struct connection connection = open_connection(DEPTH);
    for (uint64_t i = 1; i <= ROUNDS; i++) {
        memory.source[0] = i;
        post(&connection, write_of(0, IBV_SEND_SIGNALED));
        if (planted("source-reused-early"))
            memory.source[0] = 0;
        await_write(&connection);
        REQUIRE(memory.target[0] == i);
    }
}

static void announce_a_write(void)
{
    struct connection data = open_connection(DEPTH), other = open_connection(DEPTH);
    struct connection *notices = planted("order-across-pairs") ? &other : &data;
    for (uint64_t i = 1; i <= ROUNDS; i++) {
        struct ibv_recv_wr receive = {0}, *refused;
        REQUIRE(ibv_post_recv(notices->receiver, &receive, &refused) == 0);
        memory.source[0] = i;
        post(&data, write_of(0, IBV_SEND_SIGNALED));
        struct ibv_send_wr notice = write_of(1, IBV_SEND_SIGNALED);
        notice.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        post(notices, notice);
        REQUIRE(next_completion(notices->received).status == IBV_WC_SUCCESS);
        bool announced_bytes_are_there = memory.target[0] == i;
        REQUIRE(announced_bytes_are_there);
        await_write(&data);
        await_write(notices);
    }
}

static void overwrite_relaxed_memory(void)
{
    struct connection connection = open_connection(DEPTH);
    memory.source[0] = 1;
    memory.source[1] = 2;
    struct ibv_send_wr first = write_of(0, 0), second = write_of(1, 0);
    second.wr = first.wr;
    if (planted("order-in-relaxed-memory")) {
        first.next = &second;
        post(&connection, first);
    } else {
        post(&connection, write_of(0, IBV_SEND_SIGNALED));
        await_write(&connection);
        post(&connection, second);
    }
    post(&connection, write_of(1, IBV_SEND_SIGNALED));
    await_write(&connection);
    bool later_write_won = memory.target[0] == 2;
    REQUIRE(later_write_won);
}

static void read_failed_completions(void)
{
    for (int i = 0; i < DEPTH; i++) {
        struct connection connection = open_connection(DEPTH);
        struct ibv_send_wr request = write_of(0, IBV_SEND_SIGNALED);
        request.wr_id = IBV_WC_RDMA_WRITE;
        request.wr.rdma.remote_addr += sizeof(memory);
        post(&connection, request);
        struct ibv_wc failed = next_completion(connection.sent);
        REQUIRE(failed.status == IBV_WC_REM_ACCESS_ERR);
        uint64_t kind = planted("opcode-of-a-failure") ? failed.opcode : failed.wr_id;
        bool failure_is_of_a_write = !(kind & IBV_WC_RECV);
        REQUIRE(failure_is_of_a_write);
    }
}

static void sleep_until_completions(void)
{
    struct connection connection = open_connection(DEPTH);
    for (int i = 0; i < 3; i++) {
        struct ibv_wc completion;
        REQUIRE(ibv_req_notify_cq(connection.sent, 0) == 0);
        if (!planted("no-poll-after-arming"))
            REQUIRE(ibv_poll_cq(connection.sent, 1, &completion) == 0);
        post(&connection, write_of(0, IBV_SEND_SIGNALED));
        struct pollfd readable = {.fd = channel->fd, .events = POLLIN};
        /* Only a wake-up that never comes needs a limit. */
        int limit = planted("no-poll-after-arming") ? PATIENCE_MILLISECONDS : -1;
        bool was_woken = poll(&readable, 1, limit) == 1;
        REQUIRE(was_woken);
        struct ibv_cq *queue;
        void *owner;
        REQUIRE(ibv_get_cq_event(channel, &queue, &owner) == 0);
        ibv_ack_cq_events(queue, 1);
        await_write(&connection);
        /* A write that is polled for may raise an event all the same. */
        post(&connection, write_of(0, IBV_SEND_SIGNALED));
        await_write(&connection);
        while (poll(&readable, 1, 10) == 1 && ibv_get_cq_event(channel, &queue, &owner) == 0)
            ibv_ack_cq_events(queue, 1);
    }
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(2, "usage: planted-faults DEVICE FAULT|none");
    fault = argv[2];
    for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++)
        if (strcmp((*device)->name, argv[1]) == 0)
            context = ibv_open_device(*device);
    REQUIRE(context);
    REQUIRE(domain = ibv_alloc_pd(context));
    REQUIRE(channel = ibv_create_comp_channel(context));
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING;
    REQUIRE(registration = ibv_reg_mr(domain, (void *)&memory, sizeof(memory), access));

    stream_writes();
    reuse_a_source();
    announce_a_write();
    overwrite_relaxed_memory();
    read_failed_completions();
    sleep_until_completions();
    return 0;
}
