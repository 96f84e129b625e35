/* Which content takes the TCP path of an RDMA link: that whose memory cannot be registered at one
 * end or the other.
 *
 * TCP needs nothing prepared in the buffer. So a holder that cannot register just writes by TCP,
 * and a reader that cannot says so with an address that no buffer has. */
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"

#define TCP_ONLY_ADDRESS UINT64_MAX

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

static void tell(void *owner, const struct wire_message *notice)
{
    link_io.send(owner, notice, false);
}

static void on_changed(void *owner, const struct error *error)
{
    struct link *link = owner;
    if (!error) {
        show_cause(link, "the peer cannot register their memory, and its log says why");
        return;
    }
    link->peer->peers->context->counters.paths_lost++;
    log_warning("lost the TCP path to %s: %s", link->peer->hello.name, error->message);
}

void link_add_tcp_path(struct link *link)
{
    static const struct tcp_path_io io = {link_dial_lane, link_cancel_lanes, tell, on_changed};
    if (link->terms.may_fall_back && link->their_features & PEER_FEATURE_TCP_PATH)
        link->tcp_path = tcp_path_new(link->peer->peers->context, link->terms.streams,
                                      link->is_dialler, &link_channel_events, &io, link);
}

static bool falls_back(struct link *link, const struct error *error)
{
    if (error->status != STATUS_RESOURCE_EXHAUSTED || !link->tcp_path)
        return false;
    show_cause(link, error->message);
    return true;
}

bool link_expose_by_tcp(struct link *link, struct inbound *inbound, const struct error *why)
{
    if (inbound->ranges->is_on_gpu || !falls_back(link, why))
        return false;
    inbound->target = (struct wire_target){.remote_addr = TCP_ONLY_ADDRESS};
    return true;
}

static bool is_on_gpu(const struct outbound *outbound)
{
    return outbound->bytes && outbound->layout->is_on_gpu;
}

static bool write_by_tcp(struct link *link, struct outbound *outbound, struct error *error)
{
    if (is_on_gpu(outbound))
        return error_set(error, REFUSED_FOR_TCP,
                         "%s cannot register its buffer, and takes it by TCP",
                         link->peer->hello.name);
    outbound->channel = link->tcp_path;
    return link->tcp_path->ops->write(link->tcp_path, outbound, error);
}

bool link_write(struct link *link, struct outbound *outbound, struct error *error)
{
    if (outbound->target.remote_addr == TCP_ONLY_ADDRESS && link->tcp_path)
        return write_by_tcp(link, outbound, error);
    outbound->channel = link->channel;
    return link->channel->ops->write(link->channel, outbound, error) ||
           link_rewrite_by_tcp(link, outbound, error);
}

bool link_rewrite_by_tcp(struct link *link, struct outbound *outbound, struct error *error)
{
    return outbound->channel == link->channel && !outbound->posted && !is_on_gpu(outbound) &&
           falls_back(link, error) && write_by_tcp(link, outbound, error);
}
