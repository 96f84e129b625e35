/* The connections of a TCP channel. The end that dialled the link dials them all, since the other
 * may have no way to: the ordered lane at once, and the bulk lanes when either end needs them.
 * The TCP path of an RDMA link gets them all when either end needs it. */
#include "daemon/peer/internal.h"
#include "daemon/report/log.h"
#include "daemon/transport/tcp/tcp.h"

#include <stdlib.h>

static void open_channel(struct link *link, struct tcp_socket *socket)
{
    struct error error;
    struct channel *channel =
        tcp_channel_new(link->peer->peers->context, socket, link->terms.streams,
                        &link_channel_events, link_wants_bulk_lanes, link, &error);
    if (!channel) {
        link_fail(link, &error);
    } else if (link->terms.uses_rdma) {
        link->tcp_path.channel = channel;
        link->has_asked_for_bulk = !link->is_dialler;
        link->wants_bulk_lanes = true;
        event_active(link->tcp_path.review, EV_TIMEOUT, 0);
    } else {
        link->channel = channel;
        link_come_up(link);
    }
    if (link->wants_bulk_lanes)
        link_wants_bulk_lanes(link);
}

static void add_lane(struct link *link, unsigned lane, struct control_connection *connection)
{
    struct error error;
    struct tcp_socket *socket = connection_into_lane(connection, link->terms.encrypt, &error);
    struct channel *channel = link->terms.uses_rdma ? link->tcp_path.channel : link->channel;
    if (socket && lane == 0)
        open_channel(link, socket);
    else if (!socket || !tcp_channel_add_lane(channel, lane, socket, &error))
        link_fail(link, &error);
}

static void on_lane_failed(void *owner, const struct error *cause, enum give_up who)
{
    (void)who;
    struct lane_dial *lane_dial = owner;
    lane_dial->dial = NULL;
    struct error error = *cause;
    error_prefix(&error, "TCP lane %u", lane_dial->lane);
    /* An RDMA link goes on without its TCP path, and the writes that wait for that time out. */
    if (lane_dial->link->terms.uses_rdma && lane_dial->lane == 0)
        log_warning("cannot add a TCP path to the link to %s: %s",
                    lane_dial->link->peer->hello.name, error.message);
    else
        link_on_channel_failed(lane_dial->link, &error);
}

static void on_lane_answered(void *owner, struct control_connection *connection,
                             const Pb__Control *answer)
{
    struct lane_dial *lane_dial = owner;
    lane_dial->dial = NULL;
    if (answer->kind_case == PB__CONTROL__KIND_JOIN) {
        add_lane(lane_dial->link, lane_dial->lane, connection);
        return;
    }
    struct error error;
    if (answer->kind_case == PB__CONTROL__KIND_GOODBYE)
        goodbye_to_error(answer->goodbye, &error);
    else
        error_set(&error, STATUS_INTERNAL, "the answer was not a join");
    connection_free(connection);
    on_lane_failed(lane_dial, &error, GIVE_UP_IMPATIENT);
}

static const struct dial_events lane_events = {on_lane_answered, on_lane_failed};

static void dial_lane(struct link *link, unsigned lane)
{
    struct peers *peers = link->peer->peers;
    struct sockaddr_storage far_end = {0};
    getpeername(connection_socket(link->control)->fd, (struct sockaddr *)&far_end,
                &(socklen_t){sizeof(far_end)});
    struct error error;
    if (far_end.ss_family == AF_UNSPEC) {
        error_set(&error, STATUS_UNAVAILABLE, "the connection was lost");
        link_fail(link, &error);
        return;
    }
    struct address address = address_of_socket((struct sockaddr *)&far_end);
    Pb__Join join = PB__JOIN__INIT;
    join.boot = peers->context->boot;
    join.link = link->their_token;
    join.lane = lane;
    struct lane_dial *lane_dial = &link->lane_dials[lane];
    *lane_dial = (struct lane_dial){.link = link, .lane = lane};
    lane_dial->dial = dial_start(peers->context, peers->tls, &address,
                                 &CONTROL_OF(JOIN, join, &join), &lane_events, lane_dial, &error);
    if (!lane_dial->dial)
        link_fail(link, &error);
}

void link_dial_ordered_lane(struct link *link)
{
    if (!link->lane_dials)
        link->lane_dials = calloc(link->terms.streams + 1, sizeof(*link->lane_dials));
    if (link->lane_dials) {
        dial_lane(link, 0);
        return;
    }
    struct error error;
    error_no_memory(&error);
    link_fail(link, &error);
}

void link_wants_bulk_lanes(void *owner)
{
    struct link *link = owner;
    /* The peer can ask for bulk lanes before the ordered lane is up here, so remember it. */
    link->wants_bulk_lanes = true;
    if (link->state != LINK_UP || link->has_asked_for_bulk)
        return;
    link->has_asked_for_bulk = true;
    if (!link->is_dialler)
        connection_send(link->control, &CONTROL_OF(WANTS_LANES, wants_lanes, true));
    for (unsigned lane = 1; link->lane_dials && lane <= link->terms.streams; lane++)
        dial_lane(link, lane);
}

void link_wants_tcp_path(struct link *link)
{
    if (!link->is_dialler)
        connection_send(link->control, &CONTROL_OF(WANTS_LANES, wants_lanes, true));
    else if (!link->tcp_path.channel && !(link->lane_dials && link->lane_dials[0].dial))
        link_dial_ordered_lane(link);
}

void link_cancel_lanes(struct link *link)
{
    for (unsigned lane = 0; link->lane_dials && lane <= link->terms.streams; lane++)
        dial_cancel(link->lane_dials[lane].dial);
    free(link->lane_dials);
    link->lane_dials = NULL;
    connection_free(link->early_lane);
    link->early_lane = NULL;
}

static void accept_lane(struct link *link, unsigned lane, struct control_connection *connection)
{
    Pb__Join join = PB__JOIN__INIT;
    join.boot = link->peer->hello.boot;
    join.link = link->token;
    join.lane = lane;
    connection_send(connection, &CONTROL_OF(JOIN, join, &join));
    add_lane(link, lane, connection);
}

void link_take_early_lane(struct link *link)
{
    struct control_connection *connection = link->early_lane;
    link->early_lane = NULL;
    if (connection)
        accept_lane(link, 0, connection);
}

static void on_early_lane_message(void *owner, const Pb__Control *message)
{
    (void)message;
    struct error error;
    error_set(&error, STATUS_INTERNAL, "it spoke on a lane whose join had no answer yet");
    link_fail(owner, &error);
}

static const struct connection_events early_lane_events = {on_early_lane_message,
                                                           link_on_channel_failed};

static bool awaits_lane(const struct link *link, unsigned lane)
{
    if (link->terms.uses_rdma)
        return link_may_have_tcp_path(link) && (lane == 0) == !link->tcp_path.channel;
    return link->state == (lane == 0 ? LINK_OPENING : LINK_UP);
}

bool link_on_join(struct peers *peers, struct control_connection *connection,
                  const Pb__Control *opening, struct error *error)
{
    const Pb__Join *join = opening->join;
    struct peer *peer = peer_find(peers, join->boot);
    struct link *link = peer ? peer->link : NULL;
    bool is_ours = link && link->token && link->token == join->link && !link->is_dialler;
    /* The dialler sends its Accept first, but on another connection, so the Join can overtake it.
     */
    if (is_ours && link->state == LINK_AGREEING && join->lane == 0 && !link->early_lane) {
        link->early_lane = connection;
        connection_hand_over(connection, &early_lane_events, link);
        return true;
    }
    if (!is_ours || !awaits_lane(link, join->lane))
        return error_set(error, STATUS_UNAVAILABLE, "no link waits for that lane");
    accept_lane(link, join->lane, connection);
    return true;
}
