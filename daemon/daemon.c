#include "common/text.h"
#include "daemon/checksum.h"
#include "daemon/local/local.h"
#include "daemon/parts.h"
#include "daemon/peer/peers.h"
#include "daemon/rendezvous/inspect.h"
#include "daemon/report/debug_store.h"
#include "daemon/report/log.h"
#include "daemon/report/reports.h"
#include "daemon/report/staged_notes.h"
#include "daemon/upgrade/upgrade.h"
#include "daemon/workers.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>

#define STOP_POLL_INTERVAL (5 * MILLISECOND)
#define UNREAD_KEYS_LOGGED 20

static int64_t read_clock(void *daemon)
{
    (void)daemon;
    return monotonic_now();
}

static void set_alarm(void *host, int64_t time)
{
    struct timeval delay = timeval_of(time - monotonic_now());
    event_add(((struct daemon *)host)->alarm, &delay);
}

static void on_alarm(evutil_socket_t fd, short what, void *daemon)
{
    (void)fd;
    (void)what;
    rendezvous_on_time(((struct daemon *)daemon)->rv);
}

static enum digest_start start_digest(void *daemon, struct digest *digest)
{
    return checksum_start(daemon_context(daemon), digest);
}

static void report(void *daemon, const struct failure *failure)
{
    reports_add(((struct daemon *)daemon)->reports, failure, NULL);
}

static void note_staged(void *daemon, enum staged_reason reason, const char *why)
{
    staged_note(daemon_context(daemon), reason, why, NULL);
}

static struct bytes answer_ask(void *daemon, struct account *account, struct bytes question,
                               struct error *error)
{
    return local_answer_ask(((struct daemon *)daemon)->local, account, question, error);
}

static const struct rendezvous_io io = {
    .now = read_clock,
    .wake_at = set_alarm,
    .digest = start_digest,
    .report = report,
    .describe = local_describe_site,
    .line = site_line,
    .trace = local_on_traced,
    .hint = local_on_hint,
    .ask = answer_ask,
    .free_ranges = local_free_ranges,
    .list = local_list_for_peer,
    .done = local_on_done,
    .need_buffer = local_on_need_buffer,
    .released = local_on_released,
    .fetch = local_on_fetch,
    .staged = note_staged,
};

struct unread {
    uint64_t count;
    uint64_t bytes;
};

static bool log_unread_key(void *argument, const struct listed_key *item)
{
    struct unread *unread = argument;
    unread->bytes += item->meta->bytes;
    if (++unread->count <= UNREAD_KEYS_LOGGED)
        log_warning("left %s: \"%.*s\" step %" PRId64 " in namespace %.*s, %s, from %s "
                    "(pid %" PRIu32 ")",
                    item->keep ? "kept" : "unread", BYTES_FORMAT(item->key.name), item->key.step,
                    BYTES_FORMAT(item->key.space), tensor_meta_text(item->meta).text,
                    item->site->caller->process, item->site->caller->pid);
    return true;
}

static void close_links(struct daemon *daemon)
{
    struct unread unread = {0};
    rendezvous_visit_unread(daemon->rv, log_unread_key, &unread);
    if (unread.count)
        log_warning("stopping with %" PRIu64 " unread or kept tensor%s (%s)", unread.count,
                    unread.count == 1 ? "" : "s", text_of_size(unread.bytes).text);
    daemon->state = DAEMON_CLOSING_LINKS;
    rendezvous_empty(daemon->rv);
    peers_stop(daemon->peers);
}

static void on_stop_poll(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct daemon *daemon = argument;
    if (daemon->state == DAEMON_DRAINING &&
        (monotonic_now() >= daemon->drain_end || !rendezvous_is_moving(daemon->rv)))
        close_links(daemon);
    else if (daemon->state == DAEMON_CLOSING_LINKS && peers_are_stopped(daemon->peers))
        event_base_loopexit(daemon->context.base, NULL);
}

void daemon_stop(struct daemon *daemon)
{
    if (daemon->state != DAEMON_RUNNING) {
        daemon->drain_end = 0;
        return;
    }
    daemon->state = DAEMON_DRAINING;
    daemon->drain_end = monotonic_now() + daemon->settings->timeouts.drain;
    local_stop_accepting(daemon->local);
    struct timeval interval = timeval_of(STOP_POLL_INTERVAL);
    event_add(daemon->stop_poll, &interval);
}

static bool start_upgrade(struct daemon *daemon, struct error *error)
{
    return daemon->upgrade
               ? upgrade_start(daemon->upgrade, error)
               : error_set(error, STATUS_UNIMPLEMENTED, "this daemon is not a process of its own");
}

void daemon_allow_upgrade(struct daemon *daemon, struct upgrade *upgrade)
{
    daemon->upgrade = upgrade;
}

/* `saved_peers` is empty unless this is an upgrade. */
static bool make_parts(struct daemon *daemon, int socket_fd, struct bytes saved_peers,
                       struct error *error)
{
    struct context *context = &daemon->context;
    while (context->boot == 0)
        if (getrandom(&context->boot, sizeof(context->boot), 0) < 0 && errno != EINTR)
            return error_set_errno(error, errno, "cannot get random numbers");

    daemon->alarm = evtimer_new(context->base, on_alarm, daemon);
    daemon->stop_poll = event_new(context->base, -1, EV_PERSIST, on_stop_poll, daemon);
    daemon->rv = rendezvous_new(&io, daemon, context->boot, daemon->settings, &context->counters);
    if (!daemon->alarm || !daemon->stop_poll || !daemon->rv)
        return error_no_memory(error);
    if (!(context->workers =
              workers_new(context->base, (unsigned)daemon->settings->workers, error)) ||
        !(daemon->reports = reports_new(context, error)) ||
        !(daemon->debug_store = debug_store_new(context, error)) ||
        !(daemon->peers = saved_peers.size
                              ? peers_take_over(context, daemon->rv, saved_peers, error)
                              : peers_new(context, daemon->rv, error)))
        return false;

    struct local_services services = {
        .context = context,
        .rv = daemon->rv,
        .peers = daemon->peers,
        .reports = daemon->reports,
        .debug_store = daemon->debug_store,
        .status = daemon_status,
        .start_upgrade = start_upgrade,
        .daemon = daemon,
    };
    daemon->local = local_new(&services, socket_fd, error);
    return daemon->local != NULL;
}

static struct daemon *allocate(struct event_base *base, struct settings *settings,
                               struct error *error)
{
    struct daemon *daemon = calloc(1, sizeof(*daemon));
    if (!daemon) {
        error_no_memory(error);
        return NULL;
    }
    daemon->context.base = base;
    daemon->context.settings = daemon->settings = settings;
    daemon->start_time = monotonic_now();
    return daemon;
}

struct daemon *daemon_new(struct event_base *base, struct settings *settings, int socket_fd,
                          struct error *error)
{
    struct daemon *daemon = allocate(base, settings, error);
    if (daemon && make_parts(daemon, socket_fd, (struct bytes){0}, error))
        return daemon;
    daemon_free(daemon);
    return NULL;
}

struct daemon *daemon_inherit(struct event_base *base, struct settings *settings, int socket_fd,
                              const struct inheritance *inheritance, struct error *error)
{
    struct daemon *daemon = allocate(base, settings, error);
    if (!daemon)
        return NULL;
    daemon->context.boot = inheritance->boot;
    daemon->start_time = inheritance->start_time;
    return make_parts(daemon, socket_fd, inheritance->peers, error) ? daemon : NULL;
}

struct context *daemon_context(struct daemon *daemon)
{
    return &daemon->context;
}

void daemon_reload(struct daemon *daemon, struct settings *next, const struct cluster_keys *keys)
{
    peers_set_keys(daemon->peers, keys);
    struct settings previous = *daemon->settings;
    *daemon->settings = *next;
    *next = previous;
    peers_reload(daemon->peers);
}

static void run_until_quiet(struct daemon *daemon)
{
    for (bool is_quiet = false; !is_quiet;) {
        rendezvous_finish_sweeps(daemon->rv);
        is_quiet = peers_are_stopped(daemon->peers) && workers_are_idle(daemon->context.workers);
        event_base_loop(daemon->context.base, is_quiet ? EVLOOP_NONBLOCK : EVLOOP_ONCE);
    }
}

/* In this order no buffer is handed back, and no memory let go, while a link can still reach it. */
static void end_all_work(struct daemon *daemon)
{
    if (daemon->local)
        local_stop_accepting(daemon->local);
    if (daemon->state != DAEMON_CLOSING_LINKS)
        close_links(daemon);
    event_del(daemon->stop_poll);
    run_until_quiet(daemon);
    rendezvous_drop_claims(daemon->rv);
    run_until_quiet(daemon);
    if (daemon->local)
        local_close_all(daemon->local);
    rendezvous_empty(daemon->rv);
    run_until_quiet(daemon);
}

void daemon_free(struct daemon *daemon)
{
    if (!daemon)
        return;
    if (daemon->peers)
        end_all_work(daemon);
    peers_free(daemon->peers);
    rendezvous_free(daemon->rv);
    workers_free(daemon->context.workers);
    local_free(daemon->local);
    debug_store_free(daemon->debug_store);
    reports_free(daemon->reports);
    if (daemon->alarm)
        event_free(daemon->alarm);
    if (daemon->stop_poll)
        event_free(daemon->stop_poll);
    free(daemon);
}
