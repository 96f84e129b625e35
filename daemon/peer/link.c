/* A link's life once its channel works: coming up, being watched, and closing. */
#include "common/text.h"
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"
#include "daemon/transport/loopback/loopback.h"

#include <stdlib.h>

/* Silence is counted in ticks, not read off the clock, so that a daemon that was itself frozen does
 * not blame its peers. The first tick of a silence is only partly silent. */
#define TICKS_PER_TIMEOUT 5
#define PARTING_WAIT_MAX (500 * MILLISECOND)

static const struct timeout_settings *timeouts_of(const struct link *link)
{
    return &settings_of(link->peer->peers)->timeouts;
}

static void link_free(struct link *link)
{
    struct event *events[] = {link->timer, link->flush_now, link->flush_later};
    for (size_t i = 0; i < ARRAY_SIZE(events); i++) {
        if (events[i])
            event_free(events[i]);
    }
    if (link->peer->link == link)
        link->peer->link = NULL;
    link->peer->link_count--;
    LIST_REMOVE(link, in_peers);
    byte_queue_release(&link->partial);
    free(link->our_obstacle);
    free(link->their_obstacle);
    free(link);
}

static void log_ending(const struct link *link)
{
    struct peer *peer = link->peer;
    const struct ending *ending = &link->ending;
    const char *why = ending->has_error ? ending->error.message : NULL;
    if (peer->link != link)
        return;
    bool is_news =
        ending->reason != PB__GOODBYE__REASON__DUPLICATE && remember_text(&peer->error, why);
    peer->has_stopped = ending->reason == PB__GOODBYE__REASON__STOPPING;
    peer->is_rdma_to_blame = why && link->is_rdma_to_blame;
    if (!why)
        log_debug("closed the link to %s", peer->hello.name);
    else if (link->up_at && ending->reason == PB__GOODBYE__REASON__STOPPING)
        log_info("closed the link to %s: %s", peer->hello.name, why);
    else if (link->up_at)
        log_warning("lost the link to %s: %s", peer->hello.name, why);
    else if (is_news)
        log_warning("cannot make a link to %s: %s", peer->hello.name, why);
}

void link_on_closed(void *owner)
{
    struct link *link = owner;
    if (--link->closing_channels)
        return;
    struct peer *peer = link->peer;
    struct ending ending = link->ending;
    int64_t lasted = link->up_at ? monotonic_now() - link->up_at : -1;
    link->channel = NULL;
    log_ending(link);
    if (link->up_at) {
        struct error why = ending.error;
        if (ending.has_error) {
            peer->peers->context->counters.links_lost++;
            why.status = STATUS_UNAVAILABLE;
        }
        rendezvous_link_down(peer->rv, ending.has_error ? &why : NULL);
    }
    link_free(link);
    peer_on_link_ended(peer, &ending, lasted);
}

void link_close(struct link *link, Pb__Goodbye__Reason reason, const struct error *why)
{
    if (link->state == LINK_CLOSING)
        return;
    link->state = LINK_CLOSING;
    link->ending.reason = reason;
    link->ending.has_error = why != NULL;
    if (why)
        link->ending.error = *why;
    if (link->control)
        connection_say_goodbye(link->control, reason, why);
    connection_free(link->control);
    link->control = NULL;
    survey_wait_cancel(&link->survey);
    link_cancel_lanes(link);
    event_del(link->timer);
    link->closing_channels = link->tcp_path ? 2 : 1;
    if (link->tcp_path)
        link->tcp_path->ops->close(link->tcp_path);
    link->tcp_path = NULL;
    if (link->channel)
        link->channel->ops->close(link->channel);
    else
        event_active(link->timer, EV_TIMEOUT, 0);
}

void link_fail(struct link *link, const struct error *why)
{
    /* A link that is being closed on purpose keeps that as its reason, also in the Goodbye. */
    if (link->is_parting)
        link_on_parted(link);
    else
        link_close(link, PB__GOODBYE__REASON__FAILED, why);
}

void link_part(struct link *link, Pb__Goodbye__Reason reason)
{
    if (link->state != LINK_UP) {
        link_close(link, reason, NULL);
        return;
    }
    link->is_parting = true;
    link->ending.reason = reason;
    link_ping(link, PING_PARTING);
    start_timer(link->timer, MIN(timeouts_of(link)->grace, PARTING_WAIT_MAX));
}

void link_on_parted(struct link *link)
{
    if (link->is_parting)
        link_close(link, link->ending.reason, NULL);
}

/* A link that fell back to TCP is retried by the daemon whose Accept ruled RDMA out, since only
 * that one can see its own device come back. */
static bool should_retry_rdma(struct link *link, int64_t now)
{
    struct peer *peer = link->peer;
    if (!link->our_obstacle || now < link->rdma_retry_at || rendezvous_peer_is_moving(peer->rv) ||
        link->our_hello.transport != TRANSPORT_AUTO || peer->hello.transport != TRANSPORT_AUTO)
        return false;
    link->rdma_retry_at = now + timeouts_of(link)->rdma_retry;
    struct error ignored;
    return rdma_is_usable(peer->peers->rdma, &ignored);
}

static void tick(struct link *link)
{
    const struct timeout_settings *timeouts = timeouts_of(link);
    int64_t now = monotonic_now();
    link->silent_ticks = link->was_heard ? 0 : link->silent_ticks + 1;
    if (link->was_used || rendezvous_peer_is_busy(link->peer->rv))
        link->used_at = now;
    link->was_heard = link->was_used = false;
    start_timer(link->timer, timeouts->peer / TICKS_PER_TIMEOUT);

    if (link->silent_ticks >= TICKS_PER_TIMEOUT - 1) {
        struct error error;
        error_set(&error, STATUS_UNAVAILABLE, "nothing came over %s within %s (timeouts.peer)",
                  link->channel->ops->name, text_of_duration(timeouts->peer).text);
        link_fail(link, &error);
    } else if (now - link->used_at >= timeouts->idle_link && link->used_at != now) {
        link_part(link, PB__GOODBYE__REASON__IDLE);
    } else if (should_retry_rdma(link, now)) {
        log_info("trying RDMA to %s again", link->peer->hello.name);
        remember_text(&link->peer->rdma_failure, NULL);
        link_part(link, PB__GOODBYE__REASON__RDMA_RETRY);
    } else if (link->silent_ticks == 1) {
        link_ping(link, PING_KEEP_ALIVE);
    }
}

static void on_timer(evutil_socket_t fd, short what, void *argument)
{
    (void)fd;
    (void)what;
    struct link *link = argument;
    struct error error;
    if (link->state == LINK_CLOSING) {
        link_on_closed(link);
    } else if (link->is_parting) {
        link_on_parted(link);
    } else if (link->state == LINK_UP) {
        tick(link);
    } else if (link->survey.rdma) {
        link_stop_awaiting_survey(link);
    } else {
        error_set(&error, STATUS_UNAVAILABLE, "the link was not set up in time (timeouts.peer)");
        link_fail(link, &error);
    }
}

struct link *link_new(struct peer *peer, struct error *error)
{
    struct link *link = calloc(1, sizeof(*link));
    if (!link) {
        error_no_memory(error);
        return NULL;
    }
    struct event_base *base = peer->peers->context->base;
    link->peer = peer;
    link->their_features = peer->hello.features;
    link->timer = evtimer_new(base, on_timer, link);
    link->flush_now = evtimer_new(base, link_flush, link);
    link->flush_later = evtimer_new(base, link_flush, link);
    LIST_INSERT_HEAD(&peer->peers->links, link, in_peers);
    peer->link_count++;
    if (link->timer && link->flush_now && link->flush_later)
        return link;
    link_free(link);
    error_no_memory(error);
    return NULL;
}

static void log_coming_up(const struct link *link)
{
    struct peer *peer = link->peer;
    const char *reason = link->terms.fallback_reason[0] ? link->terms.fallback_reason : NULL;
    log_info("the link to %s at %s is up over %s%s", peer->hello.name, peer->hello.address.text,
             link->channel->ops->name, link_is_encrypted(link) ? ", encrypted" : "");
    if (remember_text(&peer->fallback_reason, reason) && reason)
        log_warning("the link to %s falls back to TCP: %s", peer->hello.name, reason);
}

void link_come_up(struct link *link)
{
    struct peer *peer = link->peer;
    link->state = LINK_UP;
    link->up_at = link->used_at = monotonic_now();
    link->was_heard = true;
    peer->last_transport = link->channel->ops->name;
    remember_text(&peer->error, NULL);
    peer->is_rdma_to_blame = link->is_rdma_to_blame = false;
    peer->must_fall_back = false;
    if (link->terms.uses_rdma)
        peer->rdma_failures = 0;
    event_del(peer->lease);
    if (link->control) {
        peer->peers->context->counters.links_made++;
        start_timer(link->timer, timeouts_of(link)->peer / TICKS_PER_TIMEOUT);
        log_coming_up(link);
    }
    rendezvous_peer_set_features(peer->rv, link->their_features);
    rendezvous_link_up(peer->rv, &link_io, link, link->channel->ops->name, link->their_session);
    struct route *route;
    LIST_FOREACH (route, &peer->routes, in_peer) {
        remember_text(&route->error, NULL);
        route->is_watched = false;
        probes_on_link_up(route);
    }
}

bool link_to_self(struct peer *local, struct error *error)
{
    struct link *link = link_new(local, error);
    if (!link)
        return false;
    link->channel = loopback_channel_new(local->peers->context, &link_channel_events, link, error);
    if (!link->channel) {
        link_free(link);
        return false;
    }
    local->link = link;
    link->their_session = local->session;
    link_come_up(link);
    return true;
}
