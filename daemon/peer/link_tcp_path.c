/* The TCP path of an RDMA link, for content whose memory cannot be registered at one end or the
 * other. It is a TCP channel that carries no messages, and is connected when first needed.
 *
 * TCP needs nothing prepared in the buffer. So a holder that cannot register just writes by TCP,
 * and a reader that cannot says so with an address that no buffer has. */
#include "common/text.h"
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"

#define TCP_ONLY_ADDRESS UINT64_MAX

bool link_may_have_tcp_path(const struct link *link)
{
    return link->state == LINK_UP && link->terms.uses_rdma && link->terms.may_fall_back &&
           rdma_channel_has_paths(link->channel);
}

/* The first cause on a link stays, for the log and for status. */
static void show_cause(struct link *link, const char *cause)
{
    struct peer *peer = link->peer;
    if (peer->fallback_reason)
        return;
    struct error reason;
    error_set(&reason, STATUS_OK, "some tensors go by TCP: %s", cause);
    remember_text(&peer->fallback_reason, reason.message);
    log_warning("on the link to %s, %s", peer->hello.name, reason.message);
}

static bool falls_back(struct link *link, const struct error *error)
{
    if (error->status != STATUS_RESOURCE_EXHAUSTED || !link_may_have_tcp_path(link))
        return false;
    show_cause(link, error->message);
    return true;
}

bool link_expose_by_tcp(struct link *link, struct inbound *inbound, const struct error *why)
{
    if (!falls_back(link, why))
        return false;
    inbound->target = (struct wire_target){.remote_addr = TCP_ONLY_ADDRESS};
    return true;
}

static bool write_by_tcp(struct link *link, struct outbound *outbound, struct error *error)
{
    struct tcp_path *path = &link->tcp_path;
    outbound->channel = path->channel;
    if (path->channel)
        return path->channel->ops->write(path->channel, outbound, error);
    if (!path->waiting.first) {
        int64_t timeout = settings_of(link->peer->peers)->timeouts.peer;
        path->deadline = monotonic_now() + timeout;
        start_timer(path->review, timeout);
        link_wants_tcp_path(link);
    }
    outbound_queue_push(&path->waiting, outbound);
    return true;
}

bool link_write(struct link *link, struct outbound *outbound, struct error *error)
{
    if (outbound->target.remote_addr == TCP_ONLY_ADDRESS && link_may_have_tcp_path(link))
        return write_by_tcp(link, outbound, error);
    outbound->channel = link->channel;
    return link->channel->ops->write(link->channel, outbound, error) ||
           link_rewrite_by_tcp(link, outbound, error);
}

bool link_rewrite_by_tcp(struct link *link, struct outbound *outbound, struct error *error)
{
    return outbound->channel == link->channel && !outbound->posted && falls_back(link, error) &&
           write_by_tcp(link, outbound, error);
}

void link_stop_write(struct link *link, struct outbound *outbound)
{
    if (outbound->channel) {
        outbound->channel->ops->stop_write(outbound->channel, outbound);
        return;
    }
    /* Any channel on a waiting write marks it as stopped. */
    outbound->channel = link->channel;
    event_active(link->tcp_path.review, EV_TIMEOUT, 0);
}

/* Takes one write out of the wait, if it can go on or must end. */
static void review_write(struct link *link, struct outbound *outbound, bool is_late)
{
    struct tcp_path *path = &link->tcp_path;
    struct error error;
    if (outbound->channel) {
        rendezvous_on_written(link->peer->rv, outbound, NULL);
    } else if (path->channel) {
        if (!write_by_tcp(link, outbound, &error))
            rendezvous_on_written(link->peer->rv, outbound, &error);
    } else if (is_late) {
        error_set(&error, STATUS_UNAVAILABLE,
                  "the memory cannot be registered for RDMA at one end, and no TCP connection was "
                  "made within %s (timeouts.peer)",
                  text_of_duration(settings_of(link->peer->peers)->timeouts.peer).text);
        rendezvous_on_written(link->peer->rv, outbound, &error);
    } else {
        outbound_queue_push(&path->waiting, outbound);
    }
}

void link_review_tcp_path(evutil_socket_t fd, short what, void *argument)
{
    (void)fd, (void)what;
    struct link *link = argument;
    struct tcp_path *path = &link->tcp_path;
    struct outbound_queue waiting = path->waiting;
    path->waiting = (struct outbound_queue){0};
    int64_t left = path->deadline - monotonic_now();
    for (struct outbound *outbound;
         link->state == LINK_UP && (outbound = outbound_queue_pop(&waiting));)
        review_write(link, outbound, left <= 0);
    if (link->state != LINK_UP)
        return;
    if (path->waiting.first)
        start_timer(path->review, path->deadline - monotonic_now());
    if (path->channel) {
        show_cause(link, "the peer cannot register their memory, and its log says why");
        path->channel->ops->flush(path->channel);
    }
}
