/* A simulation of the start of a large job: 64 peers, of eight rails each, set up channels with one
 * host at once. The set-up code and the workers are real; the adapters only take real ones' time.
 */
#include "common/framing.h"
#include "daemon/config/config.h"
#include "daemon/report/log.h"
#include "daemon/transport/verbs/rdma.h"
#include "daemon/workers.h"
#include "tests/bench/costless/adapters.h"
#include "tests/unit/suite.h"

#include <event2/event.h>
#include <sys/resource.h>

#define PEERS 64
#define LANES_PER_CHANNEL (2 * COSTLESS_ADAPTERS + 1)

struct host {
    struct context context;
    struct rdma *rdma;
};

struct end {
    struct channel *channel;
    struct end *other;
    struct byte_queue setup; /* from the other end */
    bool is_ready;
};

static struct settings settings;
static struct event_base *base;
static struct host hosts[1 + PEERS];
static struct end ends[2 * PEERS];
static size_t open_channels;
static struct error error;

static void send_setup(void *owner, struct bytes message)
{
    uint8_t *room = framing_add(&((struct end *)owner)->other->setup, message.size);
    memcpy(room, message.data, message.size);
}

static void on_ready(void *owner)
{
    ((struct end *)owner)->is_ready = true;
}

static void on_failed(void *owner, const struct error *failure)
{
    ck_abort_msg("end %td would fall back to TCP: %s", (struct end *)owner - ends,
                 failure->message);
}

static void on_closed(void *owner)
{
    byte_queue_release(&((struct end *)owner)->setup);
    open_channels--;
}

static void start_host(struct host *host)
{
    host->context = (struct context){.base = base, .settings = &settings};
    host->context.workers = workers_new(base, (unsigned)settings.workers, &error);
    ck_assert_msg(host->context.workers, "%s", error.message);
    host->rdma = rdma_new(&host->context, &error);
}

static void dial(struct host *host, struct end *end, struct end *other, bool leads)
{
    static const struct channel_events events = {.failed = on_failed, .closed = on_closed};
    static const struct rdma_setup_events setup = {send_setup, on_ready};
    end->other = other;
    end->channel = rdma_channel_new(host->rdma, leads, &events, &setup, end, &error);
    ck_assert_msg(end->channel, "%s", error.message);
    open_channels++;
}

static void turn(void)
{
    for (struct end *end = ends; end < ends + ARRAY_SIZE(ends); end++)
        for (struct bytes message; framing_take(&end->setup, &message);)
            rdma_channel_on_setup(end->channel, message);
    event_base_loopexit(base, &(struct timeval){.tv_usec = 1000});
    event_base_dispatch(base);
}

static bool has_every_rail(const struct end *end)
{
    json_t *rails = end->is_ready ? rdma_channel_rails(end->channel) : NULL;
    size_t count = json_array_size(rails);
    json_decref(rails);
    return count == COSTLESS_ADAPTERS;
}

START_TEST(sixty_four_peers_at_once_all_get_every_rail)
{
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    /* Named, because the default is fewer of both under a low locked-memory limit. */
    const char *overrides[] = {"rdma.lanes_per_rail=2",
                               "rdma.device=costless0,costless1,costless2,costless3,"
                               "costless4,costless5,costless6,costless7"};
    const struct config_source source = {.overrides = overrides,
                                         .override_count = ARRAY_SIZE(overrides)};
    ck_assert_msg(config_load(&source, &settings, &error), "%s", error.message);
    log_configure(LEVEL_ERROR, FORMAT_TEXT);
    costless_command_time = MILLISECOND;
    base = event_base_new();
    for (size_t i = 0; i < ARRAY_SIZE(hosts); i++)
        start_host(&hosts[i]);

    for (size_t i = 0; i < PEERS; i++) {
        dial(&hosts[0], &ends[2 * i], &ends[2 * i + 1], i % 2);
        dial(&hosts[1 + i], &ends[2 * i + 1], &ends[2 * i], !(i % 2));
    }
    for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
        while (!has_every_rail(&ends[i]))
            turn();
    while (hosts[0].context.counters.queue_pairs != (uint64_t)PEERS * LANES_PER_CHANNEL)
        turn();

    for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
        ends[i].channel->ops->close(ends[i].channel);
    while (open_channels)
        event_base_loop(base, EVLOOP_ONCE);
    for (size_t i = 0; i < ARRAY_SIZE(hosts); i++) {
        rdma_free(hosts[i].rdma);
        workers_free(hosts[i].context.workers);
        ck_assert_uint_eq(hosts[i].context.counters.queue_pairs, 0);
    }
    event_base_free(base);
    config_free(&settings);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_set_timeout(tests, 120);
    tcase_add_test(tests, sixty_four_peers_at_once_all_get_every_rail);
}
